"""GGUF, as llama.cpp loads it: one file, or a series of splits of which only the first has the model's keys."""

import re
from dataclasses import replace

from rankproof.checkpoints.containers.gguf import GgufHeader, read_header
from rankproof.checkpoints.description import Checkpoint, Format, Tensor
from rankproof.checkpoints.folder import Folder, missing_numbers
from rankproof.checkpoints.results import DamageError, finding
from rankproof.text import some

_SPLIT = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


def _is_part(name: str) -> bool:
    return name.lower().endswith(".gguf") and "/" not in name


def recognise(folder: Folder) -> bool:
    return any(_is_part(name) and not folder.is_folder(name) for name in folder.names())


def read(checkpoint: Checkpoint) -> None:
    """Read every model in the folder. Where there are several, each tensor is named after its file."""
    folder = checkpoint.folder
    firsts = dict.fromkeys(_split_name(name, 0) for name in folder.names() if _is_part(name))
    for first in firsts:
        read_file(checkpoint, first, prefix=f"{first}/" if len(firsts) > 1 else "")
    if len(firsts) > 1:
        checkpoint.unmergeable = f"it holds several models ({some(list(firsts))}); give the file of one"


def read_file(checkpoint: Checkpoint, name: str, prefix: str = "") -> None:
    """Read a file, and with a split all the others of its series."""
    checkpoint.format_name = "GGUF"
    checkpoint.blind_spots += ["changed values (no checksum)", "a file from another save"]
    count = int(split[3]) if (split := _SPLIT.fullmatch(name)) else 1
    present = {number for number in range(count) if checkpoint.folder.has(_split_name(name, number))}
    before, headers = len(checkpoint.findings), {}
    for number in sorted({*present, *missing_numbers(present, range(count))} or {0}):
        file = _split_name(name, number)
        checkpoint.members.add(file)
        with checkpoint.reading(file):
            header = read_header(checkpoint.folder, file)
            _check_place(header, number, count)
            checkpoint.findings += header.findings
            if not header.findings:
                headers[file] = header
    tensors = _join(checkpoint, headers)
    if len(checkpoint.findings) == before:
        _check_declared(checkpoint, _split_name(name, 0), headers, tensors)
    checkpoint.tensors += [replace(tensor, name=prefix + tensor.name) for tensor in tensors.values()]
    if any(tensor.dtype.is_packed for tensor in tensors.values()):
        checkpoint.blind_spots.append("NaN in quantized tensors")


def _split_name(name: str, number: int) -> str:
    split = _SPLIT.fullmatch(name)
    return f"{split[1]}-{number + 1:05}-of-{split[3]}{split[4]}" if split else name


def _check_place(header: GgufHeader, number: int, count: int) -> None:
    """Check that a file is the split that its name says. llama.cpp finds the others by that name."""
    own, total = header.keys.get("split.no", 0), header.keys.get("split.count") or 1
    if (own, total) != (number, count):
        if not isinstance(own, int) or not isinstance(total, int):
            raise DamageError("has no valid split.no or split.count")
        raise DamageError(f"was written as split {own + 1} of {total}, and has been copied or renamed", "misplaced")


def _join(checkpoint: Checkpoint, headers: dict[str, GgufHeader]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file, header in headers.items():
        for stored in header.tensors:
            if (other := tensors.setdefault(stored.name, stored.whole()).shards[0].file) != file:
                summary = f"{stored.name} is in both {other} and {file}"
                checkpoint.findings.append(finding("duplicate", summary, file=file, tensor=stored.name))
    return tensors


def _check_declared(
    checkpoint: Checkpoint, first: str, headers: dict[str, GgufHeader], tensors: dict[str, Tensor]
) -> None:
    """Hold a whole model's tensors against the numbers of tensors and of layers that its keys declare."""
    for file, header in headers.items():
        if (total := header.keys.get("split.tensors.count", len(tensors))) != len(tensors):
            summary = f"{file} declares {total!s:.30} tensors, but the splits hold {len(tensors):,}"
            checkpoint.findings.append(finding("gap", summary, "the splits may be from different saves", file=file))
            return
    keys = headers[first].keys
    architecture = keys.get("general.architecture")
    declared, unused = (keys.get(f"{architecture}.{key}", 0) for key in ("block_count", "nextn_predict_layers"))
    layers = {int(layer[1]) for name in tensors if (layer := _LAYER.match(name))}
    # An adapter or an importance matrix need not have every layer.
    is_model = keys.get("general.type", "model") == "model"
    if not (layers and is_model and isinstance(declared, int) and isinstance(unused, int)):
        return
    if lost := [f"blk.{number}" for number in missing_numbers(layers, range(declared - unused))]:
        summary = f"no tensor of the layer {some(lost)} is there, but {first} declares {declared:,} layers"
        advice = "convert the model again"
        checkpoint.findings.append(finding("missing", summary, file=first, tensor=lost[0], advice=advice))


FORMAT = Format(looks_for="*.gguf", recognise=recognise, read=read, is_part=_is_part)
