"""Which rows `perf`'s table has."""

from collections.abc import Iterator
from itertools import product

from rankproof.collectives.options import Options
from rankproof.model.cases import DTYPES, PIECED_OPS, REDUCING_OPS, ROOTED_OPS, Case
from rankproof.model.perf import PerfSeries, PerfSettings

# nccl-tests rounds a rank's piece down to a multiple of this many bytes, and parsers look rows up by their size.
PIECE_ALIGNMENT = 16


def sizes_of(settings: PerfSettings) -> Iterator[int]:
    size = settings.minbytes
    while size <= settings.maxbytes:
        yield size
        size = size * settings.stepfactor if settings.stepfactor > 1 else size + settings.stepbytes


def plan_rows(options: Options, ranks: int) -> list[Case]:
    """The plain case of each row of one cycle, in the table's order."""
    settings = options.perf
    assert settings is not None and options.dtypes and options.reductions
    op = settings.op
    reductions = options.reductions if op in REDUCING_OPS else (None,)
    roots = [0] if op not in ROOTED_OPS else range(ranks) if settings.root is None else [settings.root]
    return [
        Case(op, dtype, count_for(op, dtype, size, ranks), reduction, root)
        for dtype, reduction, root, size in product(options.dtypes, reductions, roots, sizes_of(settings))
    ]


def largest_sizes(options: Options, ranks: int) -> dict[PerfSeries, int]:
    """The size of each series' last row."""
    return {series_of(case): row_size(case, ranks) for case in plan_rows(options, ranks)}


def count_for(op: str, dtype: str, size: int, ranks: int) -> int:
    """The count of the row for a size that the flags ask for."""
    if op in PIECED_OPS:
        size = size // ranks // PIECE_ALIGNMENT * PIECE_ALIGNMENT
    return size // DTYPES[dtype].size


def row_size(case: Case, ranks: int) -> int:
    return case.size * (ranks if case.op in PIECED_OPS else 1)


def series_of(case: Case) -> PerfSeries:
    return PerfSeries(case.dtype, case.reduce, case.root if case.op in ROOTED_OPS else None)
