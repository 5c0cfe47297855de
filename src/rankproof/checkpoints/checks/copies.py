"""Values that must be equal and are not, and values that cannot be equal by chance and are."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from rankproof.checkpoints.description import Checkpoint, Shard, Tensor
from rankproof.checkpoints.results import DamageError, finding
from rankproof.checkpoints.stream.blocks import BlockReader
from rankproof.checkpoints.stream.scan import Scan
from rankproof.model.audit import ShardFinding
from rankproof.text import some

_OPENING = 128
"""How many of a shard's first bytes are looked at."""
_VARIED = 8
"""Distinct values at the start of a shard, from which on it counts as learned rather than constant."""


def _fingerprint(scan: Scan, shard: Shard) -> tuple[object, ...] | None:
    """A shard's layout and, last, its CRC, which are equal for equal shards. None if it is damaged or unread."""
    if shard.record is None or not scan.is_sound(shard.record):
        return None
    return shard.sizes, shard.first, shard.strides, shard.record.length, scan.crcs.get(shard.record, shard.record.crc)


def check_replicas(checkpoint: Checkpoint, scan: Scan) -> Iterator[ShardFinding]:
    """A finding for each shard whose replicas differ, which blames those in the minority."""
    for tensor in checkpoint.tensors:
        copies: dict[Shard, list[Shard]] = defaultdict(list)
        for shard, copy in tensor.replicas:
            copies[shard].append(copy)
        for shard, others in copies.items():
            prints = {copy.file: mark for copy in (shard, *others) if (mark := _fingerprint(scan, copy))}
            # Copies that lie differently in their storage cannot be compared by their CRCs.
            if len(set(prints.values())) > 1 and len({mark[:-1] for mark in prints.values()}) == 1:
                ((usual, _),) = Counter(prints.values()).most_common(1)
                odd = [file for file, mark in prints.items() if mark != usual]
                rest = [file for file, mark in prints.items() if mark == usual]
                summary = f"the replica of {tensor.name}{shard.box} in {some(odd)} differs from that in {some(rest)}"
                yield finding("disagreement", summary, file=odd[0], tensor=tensor.name, box=shard.box)


def check_shadowed(checkpoint: Checkpoint, scan: Scan) -> None:
    """Compare the weights that loaders pass over with those that they take: a warning if equal, else a finding."""
    if not checkpoint.shadowed or not (checkpoint.tensors or checkpoint.beside):
        return
    taken = {tensor.name: tensor for tensor in (*checkpoint.tensors, *checkpoint.beside)}
    differing = [
        tensor
        for tensor in checkpoint.shadowed
        if (other := taken.get(tensor.name)) is None
        or other.dtype != tensor.dtype
        or (tensor.shards[0].count and _fingerprint(scan, other.shards[0]) != _fingerprint(scan, tensor.shards[0]))
    ]
    single = (checkpoint.beside or checkpoint.tensors)[0].shards[0].file
    shards = some(sorted({tensor.shards[0].file for tensor in checkpoint.shadowed}), 1)
    if not differing:
        summary = f"loaders read {single} and pass over the index and {shards}, which hold the same values"
        checkpoint.warnings.append(finding("leftover", summary, file=single))
        return
    summary = f"loaders read {single} in place of the index and {shards}, which hold other values"
    names = some([tensor.name for tensor in differing], 2)
    detail = f"{len(differing):,} of {len(checkpoint.shadowed):,} tensors differ: {names}"
    advice = f"a sharded save does not remove an older {single}: if the shards are the newer, delete it"
    first = differing[0]
    found = finding("leftover", summary, detail, file=single, tensor=first.name, box=first.shards[0].box, advice=advice)
    checkpoint.findings.append(found)


def check_twins(checkpoint: Checkpoint, scan: Scan) -> None:
    """Report files that hold the same values for different boxes of the same tensors: one may be a copy."""
    # A running hash for each file finds the candidates, and only their shards are listed and compared.
    hashes: dict[str, int | None] = {}
    for tensor, shard in _all_shards(checkpoint):
        mark, before = _fingerprint(scan, shard), hashes.get(shard.file, 0)
        hashes[shard.file] = None if mark is None or before is None else hash((before, tensor.name, mark))
    repeats = Counter(hashes.values())
    held: dict[str, list[tuple[Tensor, Shard]]] = defaultdict(list)
    for tensor, shard in _all_shards(checkpoint):
        if hashes[shard.file] is not None and repeats[hashes[shard.file]] > 1:
            held[shard.file].append((tensor, shard))
    alike: dict[object, list[str]] = defaultdict(list)
    for file, shards in held.items():
        alike[tuple((tensor.name, _fingerprint(scan, shard)) for tensor, shard in shards)].append(file)
    has_unique: dict[Tensor, bool] = {}
    for first, *others in alike.values():
        if not others:
            continue
        varied = (
            (tensor, shard)
            for (tensor, shard), (_, original) in zip(held[others[0]], held[first], strict=False)
            if shard.offsets != original.offsets and _is_varied(checkpoint, tensor, shard)
        )
        if not (moved := list(islice(varied, 2))):
            continue
        (tensor, shard), file = moved[0], others[0]
        if tensor not in has_unique:
            has_unique[tensor] = _has_unique_shard(checkpoint, scan, tensor)
        summary = f"{some([first, *others])} hold the same values, but for different parts of {tensor.name}"
        detail = "one is a copy of the other, unless the ranks were started from one seed or the tensor is tiled"
        found = finding("copied", summary, detail, file=file, tensor=tensor.name, box=shard.box)
        # A tiled tensor repeats all of its shards. One repeat among distinct shards, or in several tensors, is a copy.
        certain = has_unique[tensor] or (len(others) == 1 and len(moved) > 1 and len(hashes) == 2)
        (checkpoint.findings if certain else checkpoint.warnings).append(found)


def _all_shards(checkpoint: Checkpoint) -> Iterator[tuple[Tensor, Shard]]:
    for tensor in checkpoint.tensors:
        for shard in (*tensor.shards, *(copy for _, copy in tensor.replicas)):
            yield tensor, shard


def _is_varied(checkpoint: Checkpoint, tensor: Tensor, shard: Shard) -> bool:
    """Whether a shard starts with enough distinct floats that no other shard equals it by chance."""
    opening, size = b"", tensor.dtype.size
    if shard.record is not None and tensor.dtype.is_float:
        with suppress(DamageError), checkpoint.folder.stream(shard.record.file) as file:
            opening = bytes(next(BlockReader(file).blocks(shard.record, memoryview(bytearray(_OPENING))), b""))
    return len({opening[at : at + size] for at in range(0, len(opening), size)}) >= _VARIED


def _has_unique_shard(checkpoint: Checkpoint, scan: Scan, tensor: Tensor) -> bool:
    """Whether some varied shard of the tensor equals no other, which shows that the tensor is not tiled."""
    repeats = Counter(_fingerprint(scan, shard) for shard in tensor.shards)
    unique = (shard for shard in tensor.shards if repeats[_fingerprint(scan, shard)] == 1)
    return any(_is_varied(checkpoint, tensor, shard) for shard in unique)
