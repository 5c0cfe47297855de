"""Groups failed cases by cause, so that each fault is one finding. Nothing else in the package does.

The problem. One fault fails thousands of cases, and does not look the same in all of them. A rank that is left out of
a sum looks like lost precision in one element, and like cleared memory in a product. Two faults, though, must be two
findings, even if the second shows in a few cases only.

The rule. Choose the causes that explain the most bits of wrong data, with a charge for each cause, and another for each
change of cause between neighbouring cases of an op. This is minimum description length: `selection.py` does the search.

- A candidate is a kind of explanation, with what is known of its signature and its ranks (`_Candidate`).
- A failure offers each candidate the score of its explanation of that kind, less what chance gives, and up to a cap
  (`ExaminedCall.bits`). Without the cap, one huge buffer would outvote every other case.
- A failure offers next to nothing where a clearer case like it failed too (`_Clearest`). The two are not independent
  evidence: the same fault struck both, and the clearer one shows it better.

Invariants.

1. Each failure belongs to exactly one cause, and each cause has a failure. Grouping never changes a verdict.
2. A cause's kind is that of an explanation which reproduced one of its calls, or else "unexplained".
3. What was observed and not inferred (an exception, a write outside the output) is worth more than any charge.
4. The result depends on the failures alone, never on a clock, so every rank comes to the same causes.
5. No step compares each failure with each other one, since a sweep may have tens of thousands.

The limits. A failure has one cause, so two faults that only ever strike the same cases are one finding. And a fault
whose evidence is all weak or all covered is taken for part of another, until that one is mended.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from rankproof.collectives.diagnose.selection import choose_labels
from rankproof.collectives.evidence import CERTAIN, Explanation, Failure, Observation, Trial
from rankproof.model.cases import DTYPES, OPS, PACES, PATTERN_VALUES, REDUCTIONS, ROOTED_OPS, Case
from rankproof.model.sweep import Blame, Particulars
from rankproof.units import Spans, members, merge_spans

UNEXPLAINED = "unexplained"
AXES = ("group", "input_layout", "output_layout", "mode", "api", "in_place", "uneven", "values")
"""The fields in which a case may depart from the plain call, besides its pace."""
PLAIN = Case("", "", 0)
"""Has the usual value of each axis."""
ENOUGH_SUPPORT = 3
"""This many calls with evidence beyond chance settle a cause's kind."""
TINY_COUNT = 16
"""Up to this count, a buffer has no room for a fault's pattern."""

# Hundreds of hypotheses are tried on each buffer, so the best of them scores about this much by chance.
_CHANCE_BITS = 10
_MOST_BITS = 64
# "Unexplained" is offered this share of the wrong bits. It must lose to a kind that reproduces the same calls.
_UNEXPLAINED_SHARE = 0.5
# The weight of evidence that may choose between kinds, and must never add up to a further cause.
_TIE_BREAK = 1e-5
# Elements of this width seldom agree by chance.
_WIDE_BYTES = 4
# An explanation this far behind the best, and with under half its score, is no rival to it.
_FAR_BEHIND_BITS = 32
# A replay starts this many calls early, and goes on this many past the first that was wrong.
_REPLAY_LEAD_IN, _REPLAY_MARGIN = 3, 16


def varied_axes(case: Case) -> list[str]:
    """The axes on which a case departs from the plain call."""
    return [axis for axis in AXES if getattr(case, axis) != getattr(PLAIN, axis)]


def pace_order(case: Case) -> int:
    """A sort key for the pace: 0 for a steady case, and the most for a mixed burst."""
    return len(PACES) if case.partner else list(PACES).index(case.pace)


def needs_own_code(case: Case) -> bool:
    """Whether it is a form of call for which each op has its own code. Pace and bit patterns are the transport's."""
    return bool(varied_axes(replace(case, values="whole") if _has_odd_bits(case) else case))


def _has_odd_bits(case: Case) -> bool:
    return case.values in (*PATTERN_VALUES, "subnormal")


def simplicity(case: Case) -> tuple[int, ...]:
    """A sort key that puts first the case that is easiest to read."""
    return (*_series_order(case), OPS.index(case.op), case.count, case.root)


def _series_order(case: Case) -> tuple[int, int, int]:
    reduction = REDUCTIONS.index(case.reduce) if case.reduce else 0
    return len(varied_axes(case)) + pace_order(case), reduction, list(DTYPES).index(case.dtype)


@dataclass(frozen=True)
class Shape:
    """What shrinking learned about when a fault shows."""

    lines: tuple[str, ...] = ()
    facts: Particulars = field(default_factory=dict)
    calls: int = 0
    """How many calls a replay needs to see it again."""


@dataclass(frozen=True)
class ExaminedCall:
    """One rank's observation of a wrong call, with the failed case that it belongs to."""

    failure: Failure
    observation: Observation

    def explanation(self, kind: str) -> Explanation | None:
        """Its explanation of this kind, unless another is far better."""
        return next((explanation for explanation in self._rivals if explanation.kind == kind), None)

    @property
    def _rivals(self) -> list[Explanation]:
        explanations = self.observation.explanations
        best = explanations[0].score if explanations else 0
        return [rival for rival in explanations if rival.score >= min(best - _FAR_BEHIND_BITS, best / 2)]

    @property
    def kinds(self) -> list[str]:
        """The kinds that it bears out, the best first."""
        return list(dict.fromkeys(explanation.kind for explanation in self._rivals)) or [UNEXPLAINED]

    @property
    def is_certain(self) -> bool:
        return self.kinds[0] in ("overrun", "input-changed", "error")

    @property
    def bits(self) -> float:
        """How much evidence it gives for its best kind: 0, if chance could have given as much."""
        if self.is_certain:
            return CERTAIN
        if explanations := self.observation.explanations:
            return max(0, min(explanations[0].score - _CHANCE_BITS, _MOST_BITS))
        bits = min(self.observation.wrong_bits, _MOST_BITS) * _UNEXPLAINED_SHARE
        # In a few elements even the true explanation may fail to beat chance, so having none says less.
        return bits if _is_roomy(self.failure.case) else max(0, bits - _CHANCE_BITS)

    def shares(self) -> dict[str, float]:
        """How well each kind explains it, as a share of how well the best does."""
        if not (rivals := self._rivals):
            return {UNEXPLAINED: 1.0}
        return {rival.kind: rival.score / rivals[0].score if rivals[0].score > 0 else 1.0 for rival in rivals[::-1]}

    def shows(self, kind: str, signature: str) -> bool:
        """Whether it can stand for such a cause. A tiny case may fit the kind and get the particulars wrong."""
        if not self.observation.explanations:
            return kind == UNEXPLAINED
        best = self.observation.explanations[0]
        found_by_chance = kind in ("misplaced", "stale", "overtaken") and best.score < _CHANCE_BITS
        return (best.kind, best.signature) == (kind, signature) and not found_by_chance


@dataclass(eq=False)
class Cause:
    """One fault: its kind, the cases that it failed, and what shrinking and the search for blame have added."""

    kind: str
    failures: list[Failure]
    examined: list[ExaminedCall]
    """The examined calls that bear the kind out."""
    shape: Shape | None = None
    blame: Blame | None = None
    shown: ExaminedCall | None = None
    """The call that shrinking found to show it best."""

    @property
    def example(self) -> ExaminedCall:
        """The call that the finding describes: the simplest of those that show the fault plainly."""
        if self.shown is not None:
            return self.shown
        if self.examined:
            signature = self.signature
            plain = [call for call in self.examined if call.shows(self.kind, signature)] or self.examined
            return min(plain, key=lambda call: (not call.bits, simplicity(call.failure.case)))
        failure = min(self.failures, key=lambda failure: simplicity(failure.case))
        return ExaminedCall(failure, Observation(failure.ranks[0][0], failure.seed, failure.serial))

    @property
    def signature(self) -> str:
        """What tells this fault from others of its kind, such as which bit flips.

        It can differ by dtype and reduction, so it is taken from the best explained call of the simplest series.
        """

        def order(call: ExaminedCall) -> tuple[object, ...]:
            explanation = call.explanation(self.kind)
            return (not call.bits, _series_order(call.failure.case), -explanation.score if explanation else 0)

        explanation = min(self.examined, key=order).explanation(self.kind) if self.examined else None
        return explanation.signature if explanation else ""

    @property
    def explanation(self) -> Explanation | None:
        """The explanation that the finding gives."""
        return self.example.explanation(self.kind)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that saw it."""
        return members(_ranks_of(self.failures))

    @property
    def support(self) -> int:
        """How many calls bear it out beyond chance."""
        return sum(1 for call in self.examined if call.bits)

    def replay(self) -> tuple[Trial, ...]:
        """The trials that show it again: the example's case, after the call that any stale data came from."""
        example, explanation = self.example, self.explanation
        failure, observation, case = example.failure, example.observation, example.failure.case
        # It may have been the number of calls before it, and not the case, that brought it about.
        before = min(failed.serial for failed in self.failures) // case.depth + _REPLAY_MARGIN
        calls = max(self.shape.calls if self.shape else 0, 2 * failure.calls // failure.wrong_calls, before)
        # From the start of its round, so that the wrong call has the same neighbours.
        start = max(0, observation.serial - (observation.serial - failure.serial) % case.depth)
        if explanation and explanation.earlier and explanation.earlier.case not in (case, case.swapped()):
            return explanation.earlier, Trial(case, calls, observation.seed, start)
        lead_in = min(start // case.depth, _REPLAY_LEAD_IN) * case.depth
        return (Trial(case, calls, observation.seed, start - lead_in),)


@dataclass(frozen=True)
class _Candidate:
    """What a cause may be. None stands for a trait that the evidence leaves open.

    A fault beneath the ops, as on a wire, shows alike in several of them. So each op proposes its own candidates, and
    its evidence counts for every candidate that fits them.
    """

    kind: str
    signature: str | None = None
    ranks: Spans | None = None
    op: str | None = None
    """Set if it needs an unusual form of call. Each op has its own code for those."""

    @classmethod
    def of(cls, cause: Cause) -> "_Candidate":
        # The few calls that an intermittent fault strikes are too small a sample of its bits, ranks and forms.
        if not cause.support or any(failure.wrong_calls < failure.calls for failure in cause.failures):
            return cls(cause.kind)
        case = cause.example.failure.case
        op = case.op if needs_own_code(case) else None
        # Where only some ranks receive, who saw it depends on the root.
        telling = [failure for failure in cause.failures if failure.case.op not in (*ROOTED_OPS, "send_recv")]
        return cls(cause.kind, cause.signature, _ranks_of(telling) or None, op)

    def fits(self, seen: "_Candidate") -> bool:
        """Whether this candidate has every trait that the other states."""
        if (self.kind, self.op) != (seen.kind, seen.op) or seen.signature not in (None, self.signature):
            return False
        return seen.ranks is None or not set(members(seen.ranks)).isdisjoint(members(self.ranks or ()))


class _Clearest:
    """The failed cases that show a fault best, indexed so as to find one that is like a less clear case."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        self._sums = _failing_bands(failure for failure in failures if failure.case.reduce == "sum")
        self._roomy = _failing_bands(failure for failure in failures if _is_roomy(failure.case))
        self._plain = _failing_bands(failure for failure in failures if not _is_provoked(failure.case))
        # By how many the explained cases outnumber the unexplained, where they do. Fits by chance are a minority.
        margins: Counter[tuple[str, tuple[bool, ...], int]] = Counter()
        for failure in failures:
            for call in _examined_calls(failure)[:1]:
                if call.bits:
                    key = (failure.case.op, _opacity(failure.case), _size_band(failure.case))
                    margins[key] += 1 if call.observation.explanations else -1
        self._explained = +margins

    def cover(self, call: ExaminedCall) -> bool:
        """Whether a clearer case like this call's failed too."""
        case = call.failure.case
        near = {_size_band(case) + step for step in (-1, 0, 1)}
        # Runs and repeated words hide where data came from, and in a burst one wrong call may spoil the next.
        if _is_provoked(case) and near & self._plain[case.op, _is_float(case), case.reduce]:
            return True
        # A sum can be taken apart. Under max or a logical or, one fault passes for several others.
        if case.reduce not in (None, "sum") and near & self._sums[case.op, _is_float(case), "sum"]:
            return True
        # A few elements, or narrow ones, hold so little that they fit many explanations.
        if not _is_roomy(case) and near & self._roomy[case.op, _is_float(case), case.reduce]:
            return True
        return not call.observation.explanations and self._is_explained_elsewhere(case)

    def _is_explained_elsewhere(self, case: Case) -> bool:
        """Whether cases no larger and no more opaque are explained: in this op, or for a reduction in several.

        A large buffer can exhaust the search for an explanation, and arithmetic can hide a fault beneath the ops.
        """
        by_op: Counter[str] = Counter()
        for (op, opacity, band), count in self._explained.items():
            if opacity <= _opacity(case) and band <= _size_band(case) + 1:
                by_op[op] += count
        return by_op[case.op] >= ENOUGH_SUPPORT or (case.reduce is not None and len(by_op) > 1)


def _failing_bands(failures: Iterable[Failure]) -> defaultdict[tuple[str, bool, str | None], set[int]]:
    """The size bands that failed, by op, floatness and reduction. A series that nobody examined can cover nothing."""
    series = defaultdict(list)
    for failure in failures:
        series[failure.case.op, _is_float(failure.case), failure.case.reduce].append(failure)
    examined = {key: failed for key, failed in series.items() if any(failure.observations for failure in failed)}
    return defaultdict(set, {key: {_size_band(failure.case) for failure in examined[key]} for key in examined})


def _is_float(case: Case) -> bool:
    return DTYPES[case.dtype].family in ("float", "complex")


def _is_provoked(case: Case) -> bool:
    return case.pace != "steady" or _has_odd_bits(case)


def _is_roomy(case: Case) -> bool:
    return case.count > TINY_COUNT and case.itemsize >= _WIDE_BYTES


def _opacity(case: Case) -> tuple[bool, bool, bool]:
    """A sort key for how well an op hides what it was given: moves, integer sums, float sums, other reductions."""
    reduces = case.reduce is not None
    return reduces, reduces and case.reduce != "sum", reduces and _is_float(case)


def _size_band(case: Case) -> int:
    """Sizes in one band differ by less than a factor of 4. All tiny ones share a band."""
    return max(case.size, TINY_COUNT * _WIDE_BYTES).bit_length() // 2


def find_causes(failures: Iterable[Failure]) -> list[Cause]:
    """The causes of these failures, the best supported first."""
    failures = list(failures)
    offers = _offers_to_candidates(failures)
    chains: defaultdict[str, list[dict[_Candidate, float]]] = defaultdict(list)
    for failure, offer in sorted(zip(failures, offers, strict=True), key=lambda pair: _chain_order(pair[0].case)):
        if offer:
            chains[failure.case.op].append(offer)
    chosen = {candidate: Cause(candidate.kind, [], []) for candidate in choose_labels(chains.values())}
    if not chosen:
        return [Cause(UNEXPLAINED, failures, [])] if failures else []

    # A failure goes to the cause that explains it best. If none does, it goes with the cases that are most like it.
    owners: dict[int, Cause] = {}
    for index, (failure, offer) in enumerate(zip(failures, offers, strict=True)):
        if able := [candidate for candidate in chosen if candidate in offer]:
            owners[index] = owner = chosen[max(able, key=offer.__getitem__)]
            owner.examined += [call for call in _examined_calls(failure) if owner.kind in call.kinds]
    causes = [cause for cause in chosen.values() if cause.examined]
    nearest = _nearest_among(causes)
    for index, failure in enumerate(failures):
        owner = owners[index] if index in owners else nearest(_CaseFeatures.of(failure.case))
        owner.failures.append(failure)
    return sorted(causes, key=lambda cause: (cause.kind == UNEXPLAINED, -cause.support, -len(cause.failures)))


def resettle(cause: Cause, further: list[Failure]) -> None:
    """Choose a cause's kind again, with the further calls that were made to settle it."""
    failures = [*cause.failures, *further]
    totals: defaultdict[str, float] = defaultdict(float)
    for by_kind in _offers_to_kinds(failures):
        for kind, bits in by_kind.items():
            totals[kind] += bits
    if totals:
        cause.kind = max(totals, key=lambda kind: totals[kind])
        examined = (call for failure in failures for call in _examined_calls(failure))
        cause.examined = [call for call in examined if cause.kind in call.kinds]


def show_in(cause: Cause, failure: Failure) -> None:
    """Take a call of this further failure as the cause's example, and its kind if that is the first explanation."""
    examined = _examined_calls(failure)
    fitting = [call for call in examined if cause.kind in call.kinds]
    if cause.kind == UNEXPLAINED and (explained := [call for call in examined if call.observation.explanations]):
        fitting = [max(explained, key=lambda call: call.bits)]
        cause.kind, cause.examined = fitting[0].kinds[0], fitting
    if fitting:
        cause.shown = max(fitting, key=lambda call: call.bits)


def merge_if_known(causes: list[Cause], cause: Cause) -> None:
    """Fold a cause into one that was shrunk before it, if further calls have shown them to be the same."""
    new = _Candidate.of(cause)
    for known in (other for other in causes if other.shape and other is not cause):
        old = _Candidate.of(known)
        if old.fits(new) or new.fits(old):
            known.failures += cause.failures
            known.examined += cause.examined
            causes.remove(cause)
            return


def confine(causes: list[Cause], cause: Cause, meets: Callable[[Case], bool]) -> None:
    """Give a cause exactly the failures that meet the conditions which shrinking found, and group the rest anew.

    Conditions were measured, so they overrule the score. Causes that have been shrunk already keep their failures.
    """
    unsettled = [other for other in causes if other.shape is None and other.kind != "error"]
    unsettled = [other for other in unsettled if any(meets(failure.case) for failure in other.failures)]
    failures = [failure for other in (cause, *unsettled) for failure in other.failures]
    if own := [failure for failure in failures if meets(failure.case)]:
        cause.shown, cause.failures = cause.example, own
        cause.examined = [call for call in cause.examined if meets(call.failure.case)]
        rest = find_causes(failure for failure in failures if not meets(failure.case))
        causes[:] = [other for other in causes if other not in unsettled] + rest


def _examined_calls(failure: Failure) -> list[ExaminedCall]:
    """A failure's examined calls. Where one rank's memory was trampled, what the others got is only a consequence."""
    examined = [ExaminedCall(failure, observation) for observation in failure.observations]
    return [call for call in examined if call.is_certain] or examined


def _offers_to_kinds(failures: Sequence[Failure]) -> list[dict[str, float]]:
    """The bits that each failure offers to each kind: the mean over its examined calls."""
    clearest, offers = _Clearest(failures), []
    for examined in map(_examined_calls, failures):
        by_kind: defaultdict[str, float] = defaultdict(float)
        for call in examined:
            bits = call.bits
            if not call.is_certain and clearest.cover(call):
                bits *= _TIE_BREAK
            # Even what chance could have given chooses a kind, where there is nothing better.
            bits += _TIE_BREAK * (1 if call.observation.explanations else _UNEXPLAINED_SHARE)
            for kind, share in call.shares().items():
                by_kind[kind] += share * bits / len(examined)
        offers.append(dict(by_kind))
    return offers


def _offers_to_candidates(failures: Sequence[Failure]) -> list[dict[_Candidate, float]]:
    """The bits that each failure offers to each candidate. The calls of each op and kind propose one."""
    groups: dict[tuple[str, str], Cause] = {}
    for failure in failures:
        examined = _examined_calls(failure)
        for kind in dict.fromkeys(kind for call in examined for kind in call.kinds):
            group = groups.setdefault((failure.case.op, kind), Cause(kind, [], []))
            group.failures.append(failure)
            group.examined += [call for call in examined if kind in call.kinds]
    proposed = {key: _Candidate.of(group) for key, group in groups.items()}
    candidates = dict.fromkeys(proposed.values())
    fitting = {key: [candidate for candidate in candidates if candidate.fits(seen)] for key, seen in proposed.items()}
    return [
        {candidate: bits for kind, bits in by_kind.items() for candidate in fitting[failure.case.op, kind]}
        for failure, by_kind in zip(failures, _offers_to_kinds(failures), strict=True)
    ]


def _chain_order(case: Case) -> tuple[object, ...]:
    """A sort key that puts side by side the cases that one fault is likely to strike together."""
    return varied_axes(case), _series_order(case), case.count, case.root


class _CaseFeatures(NamedTuple):
    """What makes two cases alike."""

    op: str
    axes: frozenset[str]
    dtype: str
    reduce: str | None
    log_size: int

    @classmethod
    def of(cls, case: Case) -> "_CaseFeatures":
        return cls(case.op, frozenset([*varied_axes(case), case.pace]), case.dtype, case.reduce, case.size.bit_length())

    def distance(self, other: "_CaseFeatures") -> tuple[int, int, int]:
        differences = [self.dtype != other.dtype, self.reduce != other.reduce].count(True)
        return len(self.axes ^ other.axes), differences, abs(self.log_size - other.log_size)


def _nearest_among(causes: list[Cause]) -> Callable[[_CaseFeatures], Cause]:
    """A function that gives the cause with the most similar examined case: of the same op, if there is one."""
    by_op: defaultdict[str, dict[_CaseFeatures, Cause]] = defaultdict(dict)
    for cause in causes:
        for call in cause.examined:
            by_op[call.failure.case.op].setdefault(_CaseFeatures.of(call.failure.case), cause)

    @cache
    def nearest(traits: _CaseFeatures) -> Cause:
        known = by_op[traits.op]
        if len(causes) == 1 or not known:
            return max(causes, key=lambda cause: len(cause.examined))
        return known[min(known, key=traits.distance)]

    return nearest


def _ranks_of(failures: Iterable[Failure]) -> Spans:
    return merge_spans(span for failure in failures for span in failure.ranks)
