"""The cases of the `quick` and `standard` profiles, and of `--sizes`: plain blocking calls on all ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import Trial
from rankproof.collectives.options import Options
from rankproof.collectives.payload.messages import tables_for
from rankproof.collectives.payload.values import why_inexact
from rankproof.collectives.plan import sizes
from rankproof.model.cases import DTYPES, OPS, REDUCING_OPS, REDUCTIONS, ROOTED_OPS, Case
from rankproof.model.meaning import buffer_counts
from rankproof.units import KIB, MIB

DEFAULT_MAX_SIZE = {"quick": MIB, "standard": 32 * MIB, "deep": 4 * MIB}
# Unless the user sets a size, ops with one piece per rank shrink their pieces to keep a buffer under this.
_LARGEST_DEFAULT_BUFFER = 128 * MIB
# With this few series, as when the user names the dtypes, each gets the ladder that only int32 gets otherwise.
_NARROW = 36
SECOND_DTYPES = ("float32", "uint8", "bfloat16")
_MOST_ROOTS = 8


@dataclass(frozen=True)
class Series:
    """Cases that differ only in size and root."""

    op: str
    dtype: str
    reduce: str | None
    leads: bool
    """Whether it is the first series of its op and dtype."""


def plain_trials(options: Options, capabilities: Capabilities) -> Iterator[Trial]:
    """Every series at its sizes, with the roots taken in turn."""
    everything = list(all_series(options))
    narrow = is_narrow(options)
    for number, series in enumerate(everything):
        counts = sorted(_counts(series, options, capabilities.size, narrow=narrow))
        roots = roots_of(series, capabilities)
        for turn, count in enumerate(counts):
            # Over many sizes the root goes round by itself; with few, each root is a case.
            few = len(counts) < len(roots) or (options.sizes is not None and narrow)
            for root in roots[:_MOST_ROOTS] if few else [roots[(turn + number) % len(roots)]]:
                case = in_offered_form(Case(series.op, series.dtype, count, series.reduce, root), capabilities)
                yield Trial(case, calls_for(case, options, capabilities.size))


def is_narrow(options: Options) -> bool:
    """Whether the options leave so few series that each can have what otherwise only the first dtype gets."""
    return sum(series.leads or options.reductions is not None for series in all_series(options)) <= _NARROW


def all_series(options: Options) -> Iterator[Series]:
    """The series that the options ask for, by dtype and then reduction, so that neighbours share their tables."""
    ops = options.ops or OPS
    for dtype in options.dtypes or DTYPES:
        reductions = [name for name in options.reductions or REDUCTIONS if name in DTYPES[dtype].reductions]
        if options.reductions and options.dtypes:
            reductions = list(options.reductions)  # Asked for by name, so a senseless pair is counted and said.
        for op in ops:
            if op not in REDUCING_OPS:
                yield Series(op, dtype, None, True)
            elif reductions:
                yield Series(op, dtype, reductions[0], True)
        yield from (Series(op, dtype, name, False) for name in reductions[1:] for op in ops if op in REDUCING_OPS)


def why_unsupported(case: Case, capabilities: Capabilities) -> str | None:
    """Why a case cannot be run or cannot be checked exactly, or None if it can."""
    reason = _why_call_unsupported(case, capabilities)
    return reason if reason or case.partner is None else _why_call_unsupported(case.swapped(), capabilities)


def _why_call_unsupported(case: Case, capabilities: Capabilities) -> str | None:
    if case.reduce is not None and case.reduce not in DTYPES[case.dtype].reductions:
        return f"{case.dtype} has no exact {case.reduce}"
    return capabilities.why_unsupported(case) or why_inexact(
        case.dtype, case.reduce, case.group_size(capabilities.size)
    )


def in_offered_form(case: Case, capabilities: Capabilities) -> Case:
    """The case itself; or a send_recv as a batch, where the back end reaches that peer only so."""
    if case.op != "send_recv" or "batch" not in capabilities.apis(case.op) or not capabilities.why_unsupported(case):
        return case
    batch = replace(case, api="batch")
    return case if capabilities.why_unsupported(batch) else batch


def largest_size(options: Options, op: str, ranks: int) -> int:
    """The bytes of an op's largest case."""
    if options.sizes is not None:
        return max(options.sizes)
    if options.max_size is not None:
        return options.max_size
    pieces = max(buffer_counts(Case(op, "uint8", 1), ranks))
    return min(DEFAULT_MAX_SIZE[options.profile], _LARGEST_DEFAULT_BUFFER >> (pieces - 1).bit_length())


def calls_for(case: Case, options: Options, ranks: int) -> int:
    """How many calls a case gets."""
    if options.repeat is not None:
        return options.repeat
    # A third call exposes a pair of buffers that are used in turn.
    calls = 3 if options.profile != "quick" and case.size <= MIB + case.itemsize else 2
    if options.sizes is not None and case.count and case.reduce in DTYPES[case.dtype].reductions:
        # No larger case will come to show the ranks that a narrow type leaves out at each position.
        recipe = tables_for(options.seed, case.dtype, case.reduce, case.values, case.group_size(ranks)).recipe
        calls = max(calls, -(-recipe.positions_to_see_all // case.count) if recipe else 0)
    return calls


def _counts(series: Series, options: Options, ranks: int, *, narrow: bool) -> set[int]:
    """A series' element counts: the full ladder for the first dtype, and fewer for each further one."""
    item = DTYPES[series.dtype].size
    if options.sizes is not None:
        return {size // item for size in options.sizes if size % item == 0}
    most = largest_size(options, series.op, ranks) // item
    if not most:
        return set()
    first = series.leads and series.dtype == (options.dtypes or ("int32",))[0]
    second = series.leads and series.dtype in SECOND_DTYPES
    if options.profile == "quick":
        if first:
            return sizes.main_counts(series.op, ranks, item, most)
        few = sizes.sample_counts((140, 4 * KIB, 64 * KIB, MIB) if second else (140, 4 * KIB), item, most)
        return few | ({count for count in sizes.tails(100, ranks) if count <= most} if second else set())
    if first or (narrow and (series.leads or options.reductions)):
        return sizes.every_count(ranks, item, most)
    if second:
        return sizes.every_count(ranks, item, min(most, 2 * MIB // item)) | sizes.sample_counts([8 * MIB], item, most)
    if series.leads or narrow:
        return sizes.main_counts(series.op, ranks, item, min(most, 128 * KIB // item)) | sizes.sample_counts(
            (512 * KIB, MIB), item, most
        )
    return sizes.sample_counts((8, 140, 2 * KIB, 8 * KIB, 32 * KIB, 64 * KIB, MIB), item, most)


def roots_of(series: Series, capabilities: Capabilities) -> list[int]:
    """The roots to try, or for send_recv the distances."""
    if series.op == "send_recv":
        # Both neighbours first: a ring reaches no others.
        steps = dict.fromkeys([0, capabilities.size - 2, *range(capabilities.size - 1)])
        cases = (in_offered_form(Case(series.op, series.dtype, 1, root=root), capabilities) for root in steps)
        return [case.root for case in cases if not capabilities.why_unsupported(case)] or [0]
    return list(range(capabilities.size)) if series.op in ROOTED_OPS else [0]
