"""The sharded safetensors of DCP's Hugging Face writer. Its loader joins every safetensors file in the folder."""

import re
from collections import Counter, defaultdict
from itertools import accumulate
from math import prod

from rankproof.aggregate.cover import check_cover
from rankproof.checkpoints.containers import values
from rankproof.checkpoints.containers.safetensors import SHARDING_KEY, StoredTensor, read_header
from rankproof.checkpoints.description import Checkpoint, Format, Shard, Tensor
from rankproof.checkpoints.folder import Folder, missing_numbers
from rankproof.checkpoints.results import DamageError, finding
from rankproof.text import some

_NAME = re.compile(r"shard-([0-9]{1,9})-model-([0-9]{1,9})-of-([0-9]{1,9})\.safetensors")


def is_shard(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def recognise(folder: Folder) -> bool:
    return any(map(is_shard, folder.names()))


def read(checkpoint: Checkpoint) -> None:
    """Join the shards of all files by the offsets in their headers. There is no other metadata."""
    checkpoint.format_name = "DCP safetensors"
    files = [name for name in checkpoint.folder.names() if name.endswith(".safetensors")]
    checkpoint.members |= set(files)
    held: dict[str, list[tuple[StoredTensor, Shard]]] = defaultdict(list)
    for file in filter(_NAME.fullmatch, files):
        with checkpoint.reading(file):
            header = read_header(checkpoint.folder, file)
            checkpoint.findings += header.findings
            for name, offsets in header.saved_offsets().items():
                stored = header.tensors[name]
                held[name].append(
                    (stored, Shard(offsets, stored.shape, file) if header.findings else stored.at(offsets))
                )
    complete = not checkpoint.findings
    for name, parts in held.items():
        with checkpoint.reading(parts[0][1].file, tensor=name):
            checkpoint.tensors.append(_join(name, parts, complete))
    checkpoint.model = checkpoint.tensors
    _find_earlier_save(checkpoint)
    _check_numbers(checkpoint, [match for file in files if (match := _NAME.fullmatch(file))])
    for file in files:
        if not _NAME.fullmatch(file):
            with checkpoint.reading(file):
                _check_other_file(checkpoint, file, set(held))
    checkpoint.blind_spots += [
        "changed values (no checksum)",
        "a file from another step",
        "the loss of the last ranks, which only makes tensors shorter (no full shapes are stored)",
    ]


def _join(name: str, parts: list[tuple[StoredTensor, Shard]], complete: bool) -> Tensor:
    """One tensor from its shards. No full shape is stored, so it is taken to end where the last shard does."""
    first = parts[0][0]
    for stored, shard in parts:
        if stored.dtype != first.dtype or len(stored.shape) != len(first.shape):
            mine, theirs = (f"{entry.dtype.name} {list(entry.shape)}" for entry in (stored, first))
            raise DamageError(
                f"holds {mine} of {name}, but {first.record.file} holds {theirs}", "disagreement", shard.file
            )
    ends = [[at + size for at, size in zip(shard.offsets, shard.sizes, strict=True)] for _, shard in parts]
    shape = values.shape([max(axis) for axis in zip(*ends, strict=True)])
    shards = tuple(shard for _, shard in parts if shard.count)
    return Tensor(name, first.dtype, shape, shards, has_holes=not complete)


def _find_earlier_save(checkpoint: Checkpoint) -> None:
    """Report the files of an earlier save from more ranks.

    A save from fewer ranks overwrites the first files and leaves the others, which then overlap them.
    """
    last = ""
    for tensor in checkpoint.tensors:
        counts = accumulate(shard.count for shard in tensor.shards)
        whole = next((number for number, count in enumerate(counts, 1) if count == prod(tensor.shape)), None)
        last = max(last, _rank(tensor.shards[whole - 1].file) if whole else "")
    extra = sorted(
        {shard.file for tensor in checkpoint.tensors for shard in tensor.shards if last and _rank(shard.file) > last}
    )
    if not extra:
        return
    for tensor in checkpoint.tensors:
        kept = [shard for shard in tensor.shards if _rank(shard.file) <= last]
        if (
            kept
            and not check_cover(
                tensor.shape, [shard.offsets for shard in kept], [shard.sizes for shard in kept], limit=1
            ).exact
        ):
            return
    summary = f"{some(extra)}: left from an earlier save from more ranks, and the loader mixes them with the rest"
    detail = f"the files up to shard-{last} cover their tensors exactly, and these overlap them"
    checkpoint.findings.append(finding("leftover", summary, detail, file=extra[0]))


def _rank(file: str) -> str:
    return file.split("-")[1]


def _check_numbers(checkpoint: Checkpoint, names: list[re.Match[str]]) -> None:
    """Check the numbers in the files' names for holes, and for files from another series."""
    ((count, _),) = Counter(name[3] for name in names).most_common(1)
    for name in names:
        if name[3] != count:
            summary = f"{name[0]} is from another save than the -of-{count} files, and the loader mixes it with them"
            checkpoint.findings.append(finding("leftover", summary, file=name[0]))
    # A rank that holds only replicas writes nothing, so a hole in the numbers proves nothing by itself.
    ranks = {int(name[1]) for name in names}
    if holes := missing_numbers(ranks, range(1, max(ranks))):
        checkpoint.notes.append(f"there is no file for {some([f'shard-{rank:05}' for rank in holes])}")
    for part in missing_numbers({int(name[2]) for name in names}, range(1, int(count) + 1)):
        file = f"shard-*-model-{part:05}-of-{count}.safetensors"
        checkpoint.findings.append(DamageError("is missing for every rank", "missing").found_in(file))


def _check_other_file(checkpoint: Checkpoint, file: str, names: set[str]) -> None:
    """Check a safetensors file that is not named as a shard, since the loader opens it too."""
    try:
        header = read_header(checkpoint.folder, file)
    except DamageError as damage:
        checkpoint.findings.append(damage.found_in(file, "DCP's loader opens every safetensors file in the folder"))
        return
    if shared := sorted(names & header.tensors.keys()):
        what = "shards" if SHARDING_KEY in header.metadata else "whole copies"
        summary = f"{file} holds {what} of {some(shared)}, which DCP's loader mixes with the shards"
        checkpoint.findings.append(finding("leftover", summary, file=file, tensor=shared[0]))
    else:
        checkpoint.other_sets.append(file)


FORMAT = Format(
    looks_for="shard-*.safetensors (DCP safetensors)",
    recognise=recognise,
    read=read,
    is_part=lambda name: name.endswith(".safetensors"),
    infers_shapes=True,
    loads_every_part=True,
)
