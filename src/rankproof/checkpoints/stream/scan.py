"""Reads every record once, on a few threads, and keeps only what the checks need to know about its values."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from zlib_ng.zlib_ng import crc32

from rankproof.checkpoints.description import Checkpoint, Record, Shard, Tensor
from rankproof.checkpoints.dtypes import count_non_finite
from rankproof.checkpoints.results import DamageError
from rankproof.checkpoints.stream.blocks import BLOCK, BlockReader, pieces, reach
from rankproof.checkpoints.stream.output import SafetensorsWriter
from rankproof.checkpoints.stream.threads import count_threads, run_threads
from rankproof.units import KIB, MIB, rough_size

_MOST_THREADS = 8
_SMALL_RECORD = 64 * KIB
_BATCH = 16 * MIB
"""How much of one file a thread takes at a time. A file whose digest is wanted is not split."""
_STRIDED_BLOCK = 4 * MIB
"""The block for transposed shards, which are written in runs that grow with the block."""
_SCALAR = 8
"""A record of up to this many bytes is kept, for the check of step counters."""


class Holdings:
    """Every record that is read, with the shards that lie in it.

    Nearly all hold one shard, and there may be millions, so such a record costs one pair and no list.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self._first: dict[Record, tuple[Tensor, Shard] | None] = dict.fromkeys(records)
        self._further: dict[Record, list[tuple[Tensor, Shard]]] = defaultdict(list)

    def add_record(self, record: Record) -> None:
        self._first.setdefault(record)

    def add_shard(self, record: Record, tensor: Tensor, shard: Shard) -> None:
        if self._first.get(record) is None:
            self._first[record] = (tensor, shard)
        else:
            self._further[record].append((tensor, shard))

    def __getitem__(self, record: Record) -> list[tuple[Tensor, Shard]]:
        first = self._first[record]
        return [first, *self._further.get(record, ())] if first else []

    def __iter__(self) -> Iterator[Record]:
        return iter(self._first)

    def __contains__(self, record: Record) -> bool:
        return record in self._first

    def __len__(self) -> int:
        return len(self._first)


@dataclass
class Scan:
    """What one pass over the data has learned."""

    holds: Holdings
    crcs: dict[Record, int] = field(default_factory=dict)
    """The CRC of each record that has none of its own, or another. Those that are right need no memory."""
    scalars: dict[Record, bytes] = field(default_factory=dict)
    """The bytes of each record that is no longer than one number."""
    unreadable: dict[Record, DamageError] = field(default_factory=dict)
    non_finite: dict[tuple[Tensor, Shard], int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)

    def is_sound(self, record: Record | None) -> bool:
        """Whether a record was read in full and has the CRC that it was written with, if any."""
        if record is None or record not in self.holds or record in self.unreadable:
            return False
        return record.crc is None or record not in self.crcs


def scan(checkpoint: Checkpoint, digested: dict[str, int], output: SafetensorsWriter | None = None) -> Scan:
    """Read every record, and write the shards to `output` if there is one.

    `digested` gives the sizes of the files whose SHA-256 is wanted.
    """
    holds = Holdings(checkpoint.records)
    for tensor in (*checkpoint.tensors, *checkpoint.beside, *checkpoint.shadowed):
        for _, copy in tensor.replicas:
            if copy.record is not None:
                holds.add_record(copy.record)
        for shard in tensor.shards:
            if shard.record is not None and shard.count:
                holds.add_shard(shard.record, tensor, shard)
    batches = list(_batches(holds, digested))
    total = sum(digested.values())
    total += sum(_stored_length(record) for record in holds if record.file not in digested)
    work = _Scanner(checkpoint, Scan(holds), digested, output)
    is_small_work = total <= _SMALL_RECORD * len(holds)
    threads = count_threads(_MOST_THREADS, is_remote=checkpoint.folder.store.is_remote, is_small_work=is_small_work)

    def show_progress() -> None:
        checkpoint.folder.progress.update(f"reading {rough_size(total)}", min(work.done, total), total)

    run_threads(threads, partial(work.run, iter(batches)), show_progress, work.stopped.set)
    return work.result


def _stored_length(record: Record) -> int:
    return record.length if record.wrapping is None else record.wrapping.length


def _stored_end(record: Record) -> int:
    return (record.wrapping or record).start + _stored_length(record)


def _batches(records: Iterable[Record], digested: Collection[str]) -> Iterator[tuple[str, list[Record]]]:
    """Split the records into units of work, each a stretch of one file in its order."""
    by_file: dict[str, list[Record]] = defaultdict(list, {file: [] for file in digested})
    for record in records:
        by_file[record.file].append(record)
    for file, held in by_file.items():
        held.sort(key=lambda record: (record.wrapping or record).start)
        batch: list[Record] = []
        size = 0
        for record in held:
            if size >= _BATCH and file not in digested:
                yield file, batch
                batch, size = [], 0
            batch.append(record)
            size += record.length
        yield file, batch


class _Stopped(Exception):
    """Another thread has failed, or the user has interrupted."""


@dataclass
class _Scanner:
    """The state that the reading threads share."""

    checkpoint: Checkpoint
    result: Scan
    digested: dict[str, int]
    output: SafetensorsWriter | None
    done: int = 0
    stopped: threading.Event = field(default_factory=threading.Event)

    def run(self, queue: Iterator[tuple[str, list[Record]]]) -> None:
        """Take batches from the shared queue until it is empty."""
        buffer = np.empty(_STRIDED_BLOCK, np.uint8).data
        for file, records in queue:
            upto = self.digested.get(file) or max(map(_stored_end, records), default=0)
            with self.checkpoint.folder.stream(file, upto) as opened:
                reader = BlockReader(opened, digest=file in self.digested, tick=self._tick)
                for record in records:
                    try:
                        self._read(reader, record, buffer)
                    except DamageError as damage:
                        self.result.unreadable[record] = damage
                if file in self.digested:
                    with self.checkpoint.reading(file):
                        self.result.digests[file] = reader.digest()

    def _tick(self, count: int) -> None:
        self.done += count
        if self.stopped.is_set():
            raise _Stopped

    def _read(self, reader: BlockReader, record: Record, buffer: memoryview) -> None:
        """Checksum one record, and pass each block to the shards that it touches."""
        waiting = sorted(self.result.holds[record], key=lambda held: -held[1].first * held[0].dtype.size)
        strided = any(shard.strides for _, shard in waiting)
        active: list[tuple[Tensor, Shard]] = []
        crc = at = 0
        for block in reader.blocks(record, buffer if strided else buffer[:BLOCK]):
            crc = crc32(block, crc)
            if record.length <= _SCALAR:
                self.result.scalars[record] = bytes(block)
            while waiting and waiting[-1][1].first * waiting[-1][0].dtype.size < at + len(block):
                active.append(waiting.pop())
            for tensor, shard in active:
                self._take(tensor, shard, block, at)
            at += len(block)
            active = [(tensor, shard) for tensor, shard in active if reach(shard) * tensor.dtype.size > at]
        if record.crc != crc:
            self.result.crcs[record] = crc
        if record.crc not in (None, crc):
            self.output = None  # The audit will fail, so there is no use in writing on.

    def _take(self, tensor: Tensor, shard: Shard, block: memoryview, at: int) -> None:
        """Count the values that are not finite in a shard's part of a block, and write that part out."""
        dtype, output = tensor.dtype, self.output
        low = at // dtype.size
        elements = np.frombuffer(block, f"V{dtype.size}", len(block) // dtype.size)
        run = elements[max(shard.first - low, 0) : reach(shard) - low]
        if dtype.is_float:
            parts = [run] if shard.strides is None else [part for _, part in pieces(shard, elements, low)]
            if count := sum(count_non_finite(dtype, part) for part in parts):
                self.result.non_finite[tensor, shard] = self.result.non_finite.get((tensor, shard), 0) + count
        if output is not None and output.wants(tensor):
            if output.is_one_run(tensor, shard):
                output.write_run(tensor, shard, max(low - shard.first, 0), run)
            else:
                for corner, part in pieces(shard, elements, low):
                    output.write_box(tensor, corner, part)
