"""Hugging Face folders: one file of weights or an index of several, in safetensors or torch's own format."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from rankproof.checkpoints.containers import values
from rankproof.checkpoints.containers.safetensors import read_header
from rankproof.checkpoints.description import Checkpoint, Format, Tensor
from rankproof.checkpoints.folder import Folder, check_name, missing_numbers
from rankproof.checkpoints.formats import torch_save
from rankproof.checkpoints.results import BeyondLimit, DamageError, finding
from rankproof.errors import UsageError
from rankproof.text import some

_NAME = "Hugging Face"
_WEIGHTS = re.compile(r".*\.safetensors|(adapter_model|(diffusion_)?pytorch_model).*\.bin", re.IGNORECASE)
_INDEX = re.compile(r"(.*\.(?:safetensors|bin))((?:\.\w+)?)\.index((?:\.\w+)?)\.json")
_NUMBERED = re.compile(r"(.*)-([0-9]{1,9})-of-([0-9]{1,9})(\..*)")
_MLX_READS = re.compile(r"model.*\.safetensors")
_PREFERRED = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
"""The names of whole models, in the order in which loaders look for them."""
_PREFERRED_LAST = ("diffusion_pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_WHOLE_MODEL = re.compile(r"(model|(diffusion_)?pytorch_model)(\.\w+)?\.(safetensors|bin)")
"""With or without a variant, such as `fp16`."""


@dataclass(frozen=True)
class _Weights:
    """One set of weights, known by the name that it would have as a single file, and its files on disk."""

    name: str
    single: bool
    index: str | None
    numbered: tuple[str, ...]


def is_weights_file(name: str) -> bool:
    """Whether the name is that of a file of weights, or of their index."""
    index = _INDEX.fullmatch(name)
    return bool(_WEIGHTS.fullmatch(index[1] if index else name))


def recognise(folder: Folder) -> bool:
    return any(is_weights_file(name) and not folder.is_folder(name) for name in folder.names())


def has_model(folder: Folder) -> bool:
    """Whether the folder holds a whole model that from_pretrained would load."""
    return any(name in _PREFERRED for name in _find_sets(folder))


def is_default_name(name: str) -> bool:
    """Whether from_pretrained looks for a file of this name without being told to."""
    return name in (*_PREFERRED, *_PREFERRED_LAST)


def is_numbered(name: str) -> bool:
    """Whether the name is that of one shard of a series, such as `model-00001-of-00004.safetensors`."""
    return bool(_NUMBERED.fullmatch(name))


def indexed_files(folder: Folder) -> set[str]:
    """Every index in the folder, and every file that a readable one names."""
    files = set(filter(_INDEX.fullmatch, folder.names()))
    for index in list(files):
        with suppress(DamageError, BeyondLimit, UsageError):
            files.update(_weight_map(values.read_json(folder, index)).values())
    return files


def _weight_map(index: dict[str, object]) -> dict[str, str]:
    listed = values.take(index, "weight_map", dict)
    return {name: check_name(values.expect(file, str, "weight_map")) for name, file in listed.items()}


def read(checkpoint: Checkpoint) -> None:
    """Read the set of weights that a loader would take, or every set if none has a usual name."""
    checkpoint.format_name = _NAME
    sets = _find_sets(checkpoint.folder)
    checkpoint.members |= {name for name in checkpoint.folder.names() if is_weights_file(name)}
    chosen = [name for name in (*_PREFERRED, *_PREFERRED_LAST) if name in sets][:1]
    if not chosen or chosen[0].startswith("adapter"):
        chosen = list(sets)
    used: set[str] = set()
    for name in chosen:
        used |= _read_set(checkpoint, sets[name])
    if len(chosen) > 1:
        checkpoint.unmergeable = f"it holds several sets of weights ({some(chosen)}); give the file or index of one"
    elif _WHOLE_MODEL.fullmatch(chosen[0]):
        checkpoint.model = checkpoint.tensors
    others = [weights for weights in sets.values() if weights.name not in chosen]
    others = [weights for weights in others if not used >= ({weights.name} if weights.single else {*weights.numbered})]
    for weights in others:
        entry = weights.name if weights.single else weights.index
        checkpoint.other_sets += [entry] if entry else weights.numbered
    if _is_for_mlx(checkpoint):
        _check_for_mlx(checkpoint, used)


def _is_for_mlx(checkpoint: Checkpoint) -> bool:
    return (checkpoint.header_metadata or {}).get("format") == "mlx"


def _check_for_mlx(checkpoint: Checkpoint, used: set[str]) -> None:
    """mlx_lm reads no index. It takes every `model*.safetensors`, in whatever order the file system lists them."""
    strays = [name for name in checkpoint.folder.names() if _MLX_READS.fullmatch(name) and name not in used]
    # Shards beside a single file are compared with it by their values.
    if strays and not checkpoint.shadowed and any(map(_MLX_READS.fullmatch, used)):
        checkpoint.warnings = [found for found in checkpoint.warnings if found.kind != "leftover"]
        summary = f"{some(strays)}: no part of this save, but mlx_lm reads every model*.safetensors, and mixes them"
        checkpoint.findings.append(finding("leftover", summary, file=strays[0]))


def read_file(checkpoint: Checkpoint, name: str) -> None:
    """Read one file of weights or one index, whatever lies beside it."""
    checkpoint.format_name = _NAME
    checkpoint.members.add(name)
    if _INDEX.fullmatch(name):
        tensors, files = _read_indexed(checkpoint, name, ())
    else:
        tensors, files = _read_tensors(checkpoint, name) or [], {name}
    checkpoint.tensors += tensors
    checkpoint.members |= files
    _note_format(checkpoint, files)


def set_name(name: str) -> str:
    """The name that the weights of an index would have as a single file. Any other name stays."""
    if index := _INDEX.fullmatch(name):
        stem, _, ending = index[1].rpartition(".")
        return f"{stem}{index[2]}{index[3]}.{ending}"
    return name


def _find_sets(folder: Folder) -> dict[str, _Weights]:
    singles, indexes, numbered = set(), {}, defaultdict(list)
    for name in folder.names():
        if not is_weights_file(name) or folder.is_folder(name):
            continue
        if _INDEX.fullmatch(name):
            indexes[set_name(name)] = name
        elif part := _NUMBERED.fullmatch(name):
            numbered[part[1] + part[4]].append(name)
        else:
            singles.add(name)
    names = sorted({*singles, *indexes, *numbered})
    return {name: _Weights(name, name in singles, indexes.get(name), tuple(numbered[name])) for name in names}


def _read_set(checkpoint: Checkpoint, weights: _Weights) -> set[str]:
    """Add one set's tensors to the checkpoint, and return the files that hold them."""
    tensors: list[Tensor] = []
    if weights.single:
        tensors, files = _read_tensors(checkpoint, weights.name) or [], {weights.name}
        _read_shadowed(checkpoint, weights)
    elif weights.index:
        tensors, files = _read_indexed(checkpoint, weights.index, weights.numbered)
    else:
        files = set(weights.numbered)
        _check_series(checkpoint, files, ())
        for file in weights.numbered:
            tensors += _read_tensors(checkpoint, file) or []
        index = f"{weights.name}.index.json"
        lost = DamageError("is missing, and from_pretrained finds the numbered files by it", "missing").found_in(index)
        alone = len(files) == 1 and re.search(r"-of-0*1\.", weights.numbered[0])
        (checkpoint.warnings if alone or _is_for_mlx(checkpoint) else checkpoint.findings).append(lost)
    checkpoint.tensors += tensors
    checkpoint.members |= files
    _note_format(checkpoint, files)
    return files


def _note_format(checkpoint: Checkpoint, files: set[str]) -> None:
    """Name the variant, and what it cannot show: torch's files have CRCs, and safetensors has none."""
    if files and all(file.endswith(".bin") for file in files):
        checkpoint.format_name = f"{_NAME}, torch files"
    else:
        checkpoint.format_name = _NAME
        checkpoint.blind_spots.append("changed values (no checksum)")
    checkpoint.blind_spots.append("a file from another step")


def _read_shadowed(checkpoint: Checkpoint, weights: _Weights) -> None:
    """Read the index and shards that lie beside a single file, which loaders take in their place."""
    aside = Checkpoint(checkpoint.folder)
    if weights.index:
        tensors, files = _read_indexed(aside, weights.index, ())
        if files == {weights.name}:
            checkpoint.findings += [found for found in aside.findings if found not in checkpoint.findings]
            return
        checkpoint.shadowed += [tensor for tensor in tensors if tensor.shards[0].file != weights.name]
    if not checkpoint.shadowed and (unread := [*filter(None, [weights.index]), *weights.numbered]):
        summary = f"{some(unread)}: left from another save, and passed over by loaders for {weights.name}"
        checkpoint.warnings.append(finding("leftover", summary, file=unread[0]))


def _read_tensors(checkpoint: Checkpoint, file: str) -> list[Tensor] | None:
    """The tensors of one file. None if it is damaged, which has then been reported."""
    with checkpoint.reading(file):
        if file.lower().endswith(".bin"):
            return _read_torch_file(checkpoint, file)
        header = read_header(checkpoint.folder, file)
        checkpoint.findings += header.findings
        shared = header.metadata if checkpoint.header_metadata is None else checkpoint.header_metadata
        checkpoint.header_metadata = {key: text for key, text in shared.items() if header.metadata.get(key) == text}
        return None if header.findings else [stored.whole() for stored in header.tensors.values()]
    return None


def _read_torch_file(checkpoint: Checkpoint, file: str) -> list[Tensor]:
    state = torch_save.read_state(checkpoint, file)
    torch_save.note_exotic(checkpoint, [*state.exotic, *state.parts], are_merged=True)
    return list(state.tensors.values())


def _read_indexed(checkpoint: Checkpoint, index: str, on_disk: tuple[str, ...]) -> tuple[list[Tensor], set[str]]:
    """The tensors that an index lists, and their files. `on_disk` has the set's numbered files that exist."""
    with checkpoint.reading(index):
        content = values.read_json(checkpoint.folder, index)
        homes = _weight_map(content)
        if not homes:
            raise DamageError("lists no tensors", "gap")
        before = len(checkpoint.findings)
        tensors = _match_index(checkpoint, index, homes)
        _check_series(checkpoint, set(homes.values()), on_disk)
        if len(checkpoint.findings) == before and isinstance(totals := content.get("metadata"), dict):
            _check_total(checkpoint, index, totals.get("total_size"), "total_parameters" in totals, tensors)
        return tensors, set(homes.values())
    return [], set()


def _match_index(checkpoint: Checkpoint, index: str, homes: dict[str, str]) -> list[Tensor]:
    """Read each file, and report every tensor that is not exactly where the index places it."""
    expected: dict[str, set[str]] = defaultdict(set)
    for name, file in homes.items():
        expected[file].add(name)
    read = {}
    for file in sorted(expected):
        before = len(checkpoint.findings)
        if (held := _read_tensors(checkpoint, file)) is not None:
            read[file] = {tensor.name: tensor for tensor in held}
        elif not checkpoint.findings[before].tensor:
            checkpoint.findings[before] = checkpoint.findings[before].costing(sorted(expected[file]))
    tensors = []
    for file, found in read.items():
        owner = homes.get(next(iter(found), ""), file)
        if owner != file and found.keys() == expected[owner]:
            summary = f"{file} holds the tensors that {index} places in {owner}"
            checkpoint.findings.append(finding("misplaced", summary, file=file).costing(sorted(expected[file])))
            continue
        for name in sorted(expected[file] - found.keys()):
            summary = f"{file} lacks {name}, which {index} places there"
            checkpoint.findings.append(finding("missing", summary, file=file, tensor=name))
        for name, tensor in found.items():
            home, box = homes.get(name), tensor.shards[0].box
            if home == file:
                tensors.append(tensor)
            elif home is None:
                summary = f"{file} holds {name}, which {index} does not list"
                checkpoint.findings.append(finding("gap", summary, file=file, tensor=name, box=box))
            elif name in read.get(home, ()):
                summary = f"{name} is in both {home} and {file}, and a loader keeps whichever it reads last"
                checkpoint.findings.append(finding("duplicate", summary, file=file, tensor=name, box=box))
            else:
                summary = f"{file} holds {name}, which {index} places in {home}"
                checkpoint.findings.append(finding("misplaced", summary, file=file, tensor=name, box=box))
    return tensors


def _check_series(checkpoint: Checkpoint, files: set[str], on_disk: tuple[str, ...]) -> None:
    """Report the files of a numbered series that the index lacks, and warn of those outside it."""
    series: dict[tuple[str, str, str], set[int]] = defaultdict(set)
    for file in sorted(files):
        if part := _NUMBERED.fullmatch(file):
            series[part[1], part[3], part[4]].add(int(part[2]))
    lacking = set()
    for (stem, count, ending), numbers in series.items():
        start = 0 if 0 in numbers else 1
        for number in missing_numbers(numbers, range(start, start + int(count))):
            file = f"{stem}-{number:0{len(count)}}-of-{count}{ending}"
            lacking.add(file)
            if not checkpoint.folder.has(file):
                damage = DamageError(f"is missing from a series of {int(count):,} files", "missing")
                checkpoint.findings.append(damage.found_in(file))
            elif held := _read_tensors(checkpoint, file):
                summary = f"{file} belongs to the series, but the index lists none of its tensors"
                checkpoint.findings.append(finding("gap", summary, file=file).costing([tensor.name for tensor in held]))
    for file in on_disk:
        if file not in files and file not in lacking:
            summary = f"{file} is not in the index: from_pretrained does not read it, and mlx_lm would mix it in"
            checkpoint.warnings.append(finding("leftover", summary, file=file))


def _check_total(checkpoint: Checkpoint, index: str, total: object, is_exact: bool, tensors: list[Tensor]) -> None:
    """Compare an index's `total_size` with the tensors.

    Many tools count loosely. Those that also write `total_parameters` are known to count the stored bytes, and only for
    them is a difference a finding.
    """
    records = {tensor.shards[0].record: tensor.dtype for tensor in tensors}
    stored = sum(record.length for record in records if record)
    flags = sum(record.length for record, dtype in records.items() if record and dtype.name == "bool")
    on_disk = sum(checkpoint.folder.size(file) for file in {record.file for record in records if record})
    if not isinstance(total, int | float) or total in (0, stored, stored - flags * 7 / 8, on_disk):
        return
    summary = f"{index} gives a total_size of {total!s:.30}, but the tensors have {stored:,} bytes"
    found = finding("metadata", summary, "a file may be from a save with other shapes or dtypes", file=index)
    (checkpoint.findings if is_exact else checkpoint.warnings).append(found)


FORMAT = Format(
    looks_for="*.safetensors, their index or pytorch_model.bin (Hugging Face)",
    recognise=recognise,
    read=read,
    is_part=lambda name: "/" not in name and is_weights_file(name),
    holds_only_weights=True,
)
