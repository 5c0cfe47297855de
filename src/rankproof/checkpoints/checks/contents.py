"""Checks of the stored bytes: records that fail their CRC or cannot be unpacked, and values that are not finite."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from zlib_ng.zlib_ng import crc32

from rankproof.checkpoints.casts import as_numbers, has_numbers
from rankproof.checkpoints.description import Checkpoint, Record, Shard, Tensor, row_major
from rankproof.checkpoints.results import DamageError, finding
from rankproof.checkpoints.stream.blocks import BLOCK, BlockReader, reach
from rankproof.checkpoints.stream.scan import Scan
from rankproof.model.audit import ShardFinding, ShardKind
from rankproof.text import some
from rankproof.units import MIB

MOST_EXPLAINED = 16
"""How many damaged records are searched for the cause. Each search may read the record again."""
_LONGEST_SEARCHED = 16 * MIB
"""The longest record in which a flipped bit is looked for.

Any damage looks like some single flipped bit by chance: once in 32 at this length, and less in shorter records.
"""
_SHORTEST_ZEROS = 16
"""The shortest run of zero bytes that is taken for an unfinished write."""
_STRIDE = 2048
"""The long step of the search for a flipped bit, in bytes."""


@dataclass(frozen=True)
class CrcMismatch:
    """Where a record differs from what was written, and how, as far as its CRC can tell."""

    tensor: str
    box: str
    kind: ShardKind | None = None
    """None if the difference is neither one flipped bit nor a run of zeros."""
    evidence: tuple[str, ...] = ()


def check_records(checkpoint: Checkpoint, scan: Scan) -> Iterator[ShardFinding]:
    """A finding for each record that could not be read or that fails its CRC."""
    for record, damage in sorted(scan.unreadable.items(), key=lambda item: (item[0].file, item[0].label)):
        name, box = locate(scan, record)
        yield damage.found_in(record.file, tensor=name, box=box)
    wrong = [record for record in scan.holds if record in scan.crcs and not scan.is_sound(record)]
    for number, record in enumerate(wrong):
        expected = record.crc or 0
        cause = explain(checkpoint, scan, record, expected, closely=number < MOST_EXPLAINED)
        summary = (
            f"{cause.tensor}{cause.box} in {record.file} has the CRC {scan.crcs[record]:08x}, "
            f"but was written with {expected:08x}"
        )
        yield finding(
            cause.kind or "corrupt", summary, *cause.evidence, file=record.file, tensor=cause.tensor, box=cause.box
        )


def explain(checkpoint: Checkpoint, scan: Scan, record: Record, expected: int, *, closely: bool) -> CrcMismatch:
    """Say why a record does not have the `expected` CRC. Only `closely` searches for the cause, which takes time."""
    if not closely:
        return CrcMismatch(*locate(scan, record))
    if flip := _find_flip(scan.crcs[record] ^ expected, record.length):
        at, bit = flip
        evidence = f"flipping bit {bit} of {_place(scan, record, at)} would restore the CRC"
        return CrcMismatch(*locate(scan, record, at), "bit-flip", (evidence,))
    at, length = _longest_zeros(checkpoint, record)
    if length >= min(_SHORTEST_ZEROS, record.length):
        evidence = f"{length:,} bytes from {_place(scan, record, at)} are zero, as after an unfinished write"
        return CrcMismatch(*locate(scan, record, at + length // 2), "zeroed", (evidence,))
    return CrcMismatch(*locate(scan, record))


def locate(scan: Scan, record: Record, at: int | None = None) -> tuple[str, str]:
    """The tensor and box that lie at a byte of the record, or failing that the record's first."""
    held = _holder(scan, record, at) or next(iter(scan.holds[record]), None)
    return (held[0].name, held[1].box) if held else (record.label, "")


def _holder(scan: Scan, record: Record, at: int | None) -> tuple[Tensor, Shard] | None:
    """The first shard, with its tensor, whose span includes a byte of the record."""
    if at is None:
        return None
    for tensor, shard in scan.holds[record]:
        if shard.first <= at // tensor.dtype.size < reach(shard):
            return tensor, shard
    return None


def _place(scan: Scan, record: Record, at: int) -> str:
    """A byte of a record in words, with the element that it belongs to if the shard is dense."""
    place = f"byte {record.start + at:,}" + (" of the unpacked chunk" if record.wrapping else "")
    if (held := _holder(scan, record, at)) and held[1].strides is None and held[1].sizes:
        tensor, shard = held
        number = at // tensor.dtype.size - shard.first
        axes = zip(shard.offsets, row_major(shard.sizes), shard.sizes, strict=True)
        place += f" (element {[offset + number // stride % size for offset, stride, size in axes]})"
    return place


def _find_flip(difference: int, length: int) -> tuple[int, int] | None:
    """The byte and bit whose flip changes a CRC by `difference`, which depends only on the bytes that follow it.

    Meets in the middle: the difference is carried on by single bytes, and each of the eight bits by strides.
    """
    if length > _LONGEST_SEARCHED:
        return None
    carried, byte, stride = {}, bytes(1), bytes(_STRIDE)
    for steps in range(_STRIDE):
        carried[difference] = steps
        difference = crc32(byte, difference) ^ crc32(byte)
    constant = crc32(stride)
    for bit in range(8):
        change = crc32(bytes([1 << bit])) ^ crc32(byte)
        for following in range(0, length + _STRIDE, _STRIDE):
            if change in carried and 0 <= following - carried[change] < length:
                return length - 1 - following + carried[change], bit
            change = crc32(stride, change) ^ constant
    return None


def _longest_zeros(checkpoint: Checkpoint, record: Record) -> tuple[int, int]:
    """The start and length of the longest run of zero bytes in a record, which is read again."""
    best, last, at = (0, 0), -1, 0
    with suppress(DamageError), checkpoint.folder.stream(record.file) as file:
        for block in BlockReader(file).blocks(record, memoryview(bytearray(BLOCK // 4))):
            marks = np.concatenate([[last], at + np.flatnonzero(np.frombuffer(block, np.uint8)), [at + len(block)]])
            widest = int(np.diff(marks).argmax())
            if (length := int(marks[widest + 1] - marks[widest]) - 1) > best[1]:
                best = (int(marks[widest]) + 1, length)
            last, at = int(marks[-2]), at + len(block)
    return best


def check_finite(checkpoint: Checkpoint, scan: Scan) -> None:
    """Warn of each tensor with NaNs or infinities in shards that pass their CRC."""
    extremes = []
    for tensor in (*checkpoint.tensors, *checkpoint.beside) if scan.non_finite else ():
        shards = [
            shard for shard in tensor.shards if (tensor, shard) in scan.non_finite and scan.is_sound(shard.record)
        ]
        if shards and _is_running_extreme(scan, tensor):
            extremes.append(tensor.name)
        elif shards:
            count, first = sum(scan.non_finite[tensor, shard] for shard in shards), shards[0]
            summary = f"{tensor.name} has NaN or infinite values: {count:,} in {len(shards):,} of its shards"
            found = finding("non-finite", summary, file=first.file, tensor=tensor.name, box=first.box)
            checkpoint.warnings.append(found)
    if extremes:
        checkpoint.notes.append(f"{some(extremes)}: one infinite number, which is taken for a best score or a bound")


def _is_running_extreme(scan: Scan, tensor: Tensor) -> bool:
    """Whether a tensor is one infinite number, as a best score or an observer's minimum starts out."""
    content = scan.scalars.get(record) if (record := tensor.shards[0].record) and not tensor.shape else None
    if not content or len(content) != tensor.dtype.size or not has_numbers(tensor.dtype):
        return False
    return bool(np.isinf(as_numbers(tensor.dtype, np.frombuffer(content, f"V{tensor.dtype.size}"))).all())
