"""The cases that look for faults of value, timing and history, which a steady ladder of plain data never provokes.

All but the first few counts are powers of two, since hand-written kernels often take nothing else.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations, pairwise
from math import log

from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import Trial
from rankproof.collectives.options import Options
from rankproof.collectives.plan.profiles import (
    SECOND_DTYPES,
    Series,
    all_series,
    in_offered_form,
    is_narrow,
    largest_size,
    roots_of,
    why_unsupported,
)
from rankproof.collectives.plan.skew import skew_cycle
from rankproof.model.cases import DTYPES, PACES, Case, Partner
from rankproof.model.meaning import round_bytes
from rankproof.units import KIB, MIB

BURST_BYTES = 64 * MIB
"""The most that the larger buffers of a burst's calls take together, unless the user asks for that size and pace."""

_BURST_SIZES = (16, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB)
_MIXED_SIZES = (16, KIB, 16 * KIB, 128 * KIB, MIB, 8 * MIB)
_SKEWED_SIZES = (256, 8 * KIB, 256 * KIB)
_PATTERN_SIZES = (16, 140, 4 * KIB, 32 * KIB + 16, 256 * KIB, MIB + 16, 8 * MIB)
# What `quick` takes of each ladder, and `standard` for the further dtypes: one size each side of any eager limit.
_SAMPLE_SIZES = (KIB, 128 * KIB)
# The dtypes that hand-written kernels are for.
_KERNEL_DTYPES = ("int32", "float32", "bfloat16", "float16")
# A window shows a small part of its table, so a small case needs more calls to meet every pattern in it.
_PATTERN_CALLS, _PATTERN_BYTES = 8, 512 * KIB
# A narrow race may strike one call in thousands. A user's own function gets about this much work for each burst case.
_MOST_OWN_ROUNDS, _OWN_BYTES = 64, 64 * MIB


def hazard_trials(options: Options, capabilities: Capabilities) -> list[Trial]:
    """The values first, and the mixed bursts last, so that a hang is met in the case that says most about it."""
    planner = _Planner(options, capabilities)
    supported = [
        series for series in all_series(options) if not why_unsupported(planner.case(series, 16), capabilities)
    ]
    chosen = supported if options.reductions else _first_of_each(supported, lambda series: (series.op, series.dtype))
    if options.calls:  # A function may have a kernel of its own for each reduction.
        chosen = [series for series in supported if series in chosen or series.dtype in _KERNEL_DTYPES]
    main = planner.main_series(chosen)
    patterns: list[Case] = []
    paces: list[Case] = []
    for series in chosen:
        is_main, is_common = series in main, series.dtype in SECOND_DTYPES
        if is_main or is_common or options.profile != "quick":
            patterns += planner.patterns(series, in_full=is_main)
        # A race seldom cares for the dtype, and a burst takes many calls.
        if is_main or planner.is_narrow or (is_common and options.profile != "quick"):
            paces += planner.paces(series, in_full=is_main)
    cases = dict.fromkeys(map(planner.fitted, (*patterns, *paces, *planner.mixed(main))))
    return [Trial(case, planner.rounds(case)) for case in cases if planner.wants(case)]


def _first_of_each(many: list[Series], key: Callable[[Series], object]) -> list[Series]:
    firsts: dict[object, Series] = {}
    for series in many:
        firsts.setdefault(key(series), series)
    return list(firsts.values())


class _Planner:
    def __init__(self, options: Options, capabilities: Capabilities) -> None:
        self._options, self._capabilities, self._ranks = options, capabilities, capabilities.size
        self._is_quick = options.profile == "quick"
        self.is_narrow = not self._is_quick and (is_narrow(options) or bool(options.calls))

    def main_series(self, chosen: list[Series]) -> list[Series]:
        """The series that get whole ladders: each op's first; and for a user's function, any that it may be for."""
        firsts = _first_of_each(chosen, lambda series: series.op)
        kernel_dtypes = _KERNEL_DTYPES if self._options.calls else ()
        return [series for series in chosen if series in firsts or (series.dtype in kernel_dtypes and series.leads)]

    def case(self, series: Series, size: int, turn: int = 0) -> Case:
        """A plain case. The root goes round with `turn`."""
        roots = roots_of(series, self._capabilities)
        count = size // DTYPES[series.dtype].size
        case = Case(series.op, series.dtype, count, series.reduce, roots[turn % len(roots)])
        return in_offered_form(case, self._capabilities)

    def patterns(self, series: Series, *, in_full: bool) -> Iterator[Case]:
        sizes = self._sizes(series, _PATTERN_SIZES, in_full=in_full or self.is_narrow)
        wanted = ["special", "runs"] if series.dtype != "bool" else ["runs"]
        if in_full or self.is_narrow:
            wanted.append("zeros")
        # A GPU may flush subnormals in a sum by design, as its atomic adds do. Only `deep` holds that against it.
        if series.reduce == "sum" and not self._options.traits.is_on_gpu(self._options.device):
            wanted.append("subnormal")
        possible = DTYPES[series.dtype].value_sets(series.reduce)
        for values in (values for values in wanted if values in possible):
            for turn, size in enumerate(sizes):
                yield replace(self.case(series, size, turn), values=values)

    def paces(self, series: Series, *, in_full: bool) -> Iterator[Case]:
        bursts, skewed = (self._sizes(series, sizes, in_full=in_full) for sizes in (_BURST_SIZES, _SKEWED_SIZES))
        ladders = {"burst": bursts, "burst-overwrite": bursts}
        options = self._options
        if in_full and not self._is_quick:
            # A function may have a kernel of its own for each range of sizes.
            ladders |= dict.fromkeys(("skewed", "burst-skewed"), bursts if options.calls else skewed)
        elif in_full or options.calls or options.dtypes or options.paces == ("skewed",):
            ladders |= {"skewed": skewed[-1:]}
        for number, (pace, sizes) in enumerate(ladders.items()):
            for turn, size in enumerate(sizes, number):
                yield replace(self.case(series, size, turn), pace=pace)

    def mixed(self, main: list[Series]) -> Iterator[Case]:
        """Bursts of each two sizes of one op, and of each two ops with each as the larger."""
        for series in main:
            for small, large in combinations(self._sizes(series, _MIXED_SIZES, in_full=True), 2):
                yield self._mix(series, small, series, large)
        pairs = pairwise(main) if self._is_quick else combinations(main, 2)
        for first, second in (pair for pair in pairs if pair[0].dtype == pair[1].dtype):
            for smaller, larger in ((first, second), (second, first)):
                if (low := self._samples(smaller)) and (high := self._samples(larger)):
                    yield self._mix(smaller, low[0], larger, high[-1])

    def _samples(self, series: Series) -> list[int]:
        return _nearest_samples(self._sizes(series, _SAMPLE_SIZES, in_full=False))

    def _mix(self, series: Series, size: int, other: Series, other_size: int) -> Case:
        partner = Partner(other.op, other_size // DTYPES[other.dtype].size, other.reduce)
        return replace(self.case(series, size), pace="burst", partner=partner)

    def _sizes(self, series: Series, ladder: tuple[int, ...], *, in_full: bool) -> list[int]:
        """A ladder's sizes, cut down to the largest that is allowed; or the user's, of which `quick` takes two."""
        item, options = DTYPES[series.dtype].size, self._options
        if options.sizes is None:
            most = largest_size(options, series.op, self._ranks)
            sizes = ladder if in_full and not self._is_quick else _SAMPLE_SIZES
            return sorted({min(size, most) // item * item for size in sizes} - {0})
        named = sorted(size for size in options.sizes if size and size % item == 0)
        return _nearest_samples(named) if self._is_quick else named

    def fitted(self, case: Case) -> Case:
        """The case, halved until its burst fits `BURST_BYTES`, unless the user has named the sizes."""
        while case.is_burst and self._options.sizes is None and round_bytes(case, self._ranks) > BURST_BYTES:
            partner = case.partner and replace(case.partner, count=-(-case.partner.count // 2))
            case, before = replace(case, count=-(-case.count // 2), partner=partner), case
            if case == before:
                break
        return case

    def wants(self, case: Case) -> bool:
        options = self._options
        if not set(PACES[case.pace]) <= set(options.chosen_paces):
            return False
        was_asked_for = options.sizes is not None and options.paces is not None
        return not case.is_burst or was_asked_for or round_bytes(case, self._ranks) <= BURST_BYTES

    def rounds(self, case: Case) -> int:
        options = self._options
        if case.pace == "steady":
            most = 2 if self._is_quick or case.values == "zeros" else _PATTERN_CALLS
            return options.repeat or max(2, min(most, _PATTERN_BYTES // case.size))
        calls = max(options.repeat or 1, skew_cycle(self._ranks) if case.is_skewed else 1)
        rounds = -(-calls // case.depth)
        if options.calls and options.repeat is None and not case.is_skewed:
            return max(rounds, min(_MOST_OWN_ROUNDS, _OWN_BYTES // round_bytes(case, self._ranks)))
        return rounds


def _nearest_samples(sizes: list[int]) -> list[int]:
    if not sizes:
        return []
    return sorted({min(sizes, key=lambda size: abs(log(size / sample))) for sample in _SAMPLE_SIZES})
