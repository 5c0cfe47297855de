"""Cases whose largest buffer is just past 2^31 or 2^32 bytes, where a length kept in 32 bits wraps round."""

from collections.abc import Iterator

from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import Trial
from rankproof.collectives.options import Options
from rankproof.collectives.plan.profiles import all_series, in_offered_form, why_unsupported
from rankproof.model.cases import DTYPES, OPS, Case
from rankproof.model.meaning import buffer_counts, round_bytes

_LIMITS = (1 << 31, 1 << 32)
# Enough elements past the limit to tell where misplaced ones came from.
_PAST = 67


def huge_trials(options: Options, capabilities: Capabilities) -> Iterator[Trial]:
    """One call for each limit and op, in the narrowest dtype, so that the count of elements is the largest too."""
    if options.sizes is not None or options.forced:
        return
    series = sorted(all_series(options), key=lambda one: DTYPES[one.dtype].size)
    for limit in _LIMITS:
        for op in options.ops or OPS:
            pieces = max(buffer_counts(Case(op, "uint8", 1), capabilities.size))
            cases = (
                Case(op, one.dtype, limit // (pieces * DTYPES[one.dtype].size) + _PAST, one.reduce)
                for one in series
                if one.op == op
            )
            offered = (in_offered_form(case, capabilities) for case in cases)
            case = next((case for case in offered if not why_unsupported(case, capabilities)), None)
            if case and (options.max_size is None or limit < options.max_size):
                yield Trial(case, 1)


def is_huge(case: Case, options: Options, ranks: int) -> bool:
    """Whether the case is one of these, which are skipped where memory is short."""
    is_deep = options.profile == "deep" and options.sizes is None
    return is_deep and round_bytes(case, ranks) > _LIMITS[0] and case.depth == 1
