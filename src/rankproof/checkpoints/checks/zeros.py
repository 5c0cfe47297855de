"""Finds a file without CRCs whose end was never written, as when a copy reserves its space first and then dies.

Zeros alone prove nothing, since whole tensors start as zeros. But zeros that begin in the middle of a matrix's
row and run through a further matrix to the end of the file keep to no bounds that a model has.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile

from zlib_ng.zlib_ng import crc32, crc32_combine

from rankproof.checkpoints.description import Checkpoint, Record
from rankproof.checkpoints.results import COPY_AGAIN, finding
from rankproof.checkpoints.stream.scan import Scan
from rankproof.model.audit import ShardFinding
from rankproof.units import plural

_PROBE = 8
"""The bytes at each end of a row that are read to see whether it is zero there."""


def check_zero_tails(checkpoint: Checkpoint, scan: Scan) -> Iterator[ShardFinding]:
    by_file: dict[str, list[Record]] = defaultdict(list)
    for record in scan.crcs:
        if record.crc is None and record.wrapping is None and scan.holds[record]:
            by_file[record.file].append(record)
    for file, records in sorted(by_file.items()):
        records.sort(key=lambda record: -record.start)
        zeros = list(takewhile(lambda record: scan.crcs[record] == _crc_of_zeros(record.length), records))
        has_matrix = any(len(tensor.shape) > 1 for record in zeros for tensor, _ in scan.holds[record])
        if not has_matrix or len(zeros) == len(records):
            continue
        cut = records[len(zeros)]
        if _stops_within_a_row(checkpoint, scan, cut):
            name = scan.holds[cut][0][0].name
            summary = f"{file} holds only zeros from inside {name} to its end, {plural(len(zeros), 'tensor')} later"
            cause = "a save or a copy that reserved the file's space may not have finished"
            yield finding("unfinished", summary, cause, file=file, tensor=name, advice=COPY_AGAIN)


def _stops_within_a_row(checkpoint: Checkpoint, scan: Scan, record: Record) -> bool:
    """Whether a matrix has values up to the middle of a row, and only zeros after that. Padding fills whole rows."""
    _, shard = scan.holds[record][0]
    if len(shard.sizes) < 2:
        return False
    rows = shard.sizes[0]
    width = record.length // rows
    probe = min(_PROBE, width // 2)
    with checkpoint.reading(record.file), checkpoint.folder.open(record.file) as (read, _):

        def starts_with_zeros(row: int) -> bool:
            return not any(read(record.start + row * width, probe))

        def ends_in_zeros(row: int) -> bool:
            return not any(read(record.start + (row + 1) * width - probe, probe))

        first = bisect_left(range(rows), True, key=ends_in_zeros)
        return first < rows and starts_with_zeros(rows - 1) and not starts_with_zeros(first)
    return False


@lru_cache(maxsize=1024)
def _crc_of_zeros(length: int) -> int:
    """The CRC of so many zero bytes. The scan has each record's, so none need be read again."""
    if length <= 1:
        return crc32(bytes(length))
    half = _crc_of_zeros(length // 2)
    return crc32(bytes(length % 2), crc32_combine(half, half, length // 2))
