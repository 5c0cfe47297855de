"""Groups failed cases by cause, and settles each cause's kind from all the calls that were examined."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankproof.collectives.evidence import Explanation, Failure, Observation, Trial
from rankproof.model.cases import DTYPES, OPS, REDUCING_OPS, REDUCTIONS, ROOTED_OPS, Case
from rankproof.model.sweep import Blame, Particulars
from rankproof.units import members, merge_spans

UNEXPLAINED = "unexplained"
AXES = ("group", "input_layout", "output_layout", "mode", "api", "in_place", "uneven", "values")
"""The fields of a case that only `deep` varies."""

# A reading this far above chance, or this much wrong data with no reading, is evidence by itself.
_DECISIVE_BITS = 20
# Where no reading at all would count, one this far above chance counts too.
_PLAUSIBLE_BITS = 8
_CERTAIN = 1000
_SEARCHED = ("misplaced", "stale")
_TINY_COUNT = 16
_PLAIN = Case("", "", 0)


@dataclass(frozen=True)
class Shape:
    """What shrinking learned about when a fault shows."""

    lines: tuple[str, ...] = ()
    facts: Particulars = field(default_factory=dict)
    calls: int = 0
    """How many calls a replay needs to see it again."""


@dataclass(frozen=True)
class Witness:
    failure: Failure
    observation: Observation

    def reading(self, kind: str) -> Explanation | None:
        """Its reading of this kind, unless another is far better."""
        explanations = self.observation.explanations
        close = (
            each for each in explanations if each.score >= min(explanations[0].score - 32, explanations[0].score / 2)
        )
        return next((each for each in close if each.kind == kind), None)

    @property
    def kinds(self) -> list[str]:
        return [each.kind for each in self.observation.explanations if self.reading(each.kind) is each] or [UNEXPLAINED]

    @property
    def is_decisive(self) -> bool:
        observation, case = self.observation, self.failure.case
        score = observation.explanations[0].score if observation.explanations else None
        if case.dtype == "bool":
            return score is not None and score >= _CERTAIN
        plenty = observation.wrong_bits >= _DECISIVE_BITS or (observation.total > _TINY_COUNT and case.itemsize > 1)
        if score is None:
            # Only a sum can be taken apart, so a wrong maximum with no reading says little against a known cause.
            return plenty and case.reduce in (None, "sum")
        return score >= (_PLAUSIBLE_BITS if plenty else _DECISIVE_BITS)

    def shows(self, kind: str, signature: str) -> bool:
        """Whether it is fit to stand for such a cause. A tiny case may fit the kind and get the particulars wrong."""
        if not self.observation.explanations:
            return kind == UNEXPLAINED
        best = self.observation.explanations[0]
        return (best.kind, best.signature) == (kind, signature) and (best.score >= 10 or kind not in _SEARCHED)


@dataclass
class Cause:
    kind: str
    failures: list[Failure]
    witnesses: list[Witness]
    """The examined calls that bear the kind out."""
    shape: Shape | None = None
    blame: Blame | None = None
    shown: Witness | None = None
    """The call that shrinking found to show it best."""

    @property
    def exhibit(self) -> Witness:
        if self.shown is not None:
            return self.shown
        if self.witnesses:
            signature = self.signature
            fit = [each for each in self.witnesses if each.shows(self.kind, signature)] or self.witnesses
            return min(fit, key=lambda each: (not each.is_decisive, simplicity(each.failure.case)))
        failure = min(self.failures, key=lambda each: simplicity(each.case))
        return Witness(failure, Observation(failure.ranks[0][0], failure.seed, failure.serial))

    @property
    def signature(self) -> str:
        """That of the strongest evidence in the plainest series."""

        def strength(witness: Witness) -> tuple[object, ...]:
            reading = witness.reading(self.kind)
            return (not witness.is_decisive, simplicity(witness.failure.case)[:3], -reading.score if reading else 0)

        reading = min(self.witnesses, key=strength).reading(self.kind) if self.witnesses else None
        return reading.signature if reading else ""

    @property
    def reading(self) -> Explanation | None:
        return self.exhibit.reading(self.kind)

    @property
    def ranks(self) -> tuple[int, ...]:
        return members(merge_spans(span for failure in self.failures for span in failure.ranks))

    @property
    def support(self) -> int:
        return sum(each.is_decisive for each in self.witnesses)

    def absorb(self, other: "Cause") -> None:
        self.failures += other.failures
        self.witnesses += other.witnesses * (other.kind == self.kind)

    def replay(self) -> tuple[Trial, ...]:
        """The exhibit's case, after the earlier call that its stale data came from."""
        failure, observation, reading = self.exhibit.failure, self.exhibit.observation, self.reading
        case, earlier = failure.case, reading.earlier if reading else None
        # It may have been the number of calls before it, and not the case, that brought it about.
        before = min(each.serial for each in self.failures) + 16
        calls = max(self.shape.calls if self.shape else 0, 2 * failure.calls // failure.wrong_calls, before)
        if earlier is not None and earlier.case != case:
            return earlier, Trial(case, calls, observation.seed, observation.serial)
        return (
            Trial(
                case,
                calls,
                observation.seed,
                observation.serial - min(observation.serial // case.depth, 3) * case.depth,
            ),
        )


def varied_axes(case: Case) -> list[str]:
    return [axis for axis in AXES if getattr(case, axis) != getattr(_PLAIN, axis)]


def simplicity(case: Case) -> tuple[int, ...]:
    """The one sort key for which case is easier to read."""
    reduction = REDUCTIONS.index(case.reduce) if case.reduce else 0
    return (
        len(varied_axes(case)),
        reduction,
        list(DTYPES).index(case.dtype),
        OPS.index(case.op),
        case.count,
        case.root,
    )


def find_causes(failures: Iterable[Failure]) -> list[Cause]:
    """The best supported first."""
    by_op = defaultdict(list)
    for failure in failures:
        by_op[failure.case.op].append(failure)
    found = [cause for each in by_op.values() for cause in _causes_in_op(each)]
    causes: list[Cause] = []
    for cause in sorted(found, key=_best_first):
        if twin := next((each for each in causes if is_same_fault(each, cause)), None):
            twin.absorb(cause)
        else:
            causes.append(cause)
    return sorted(causes, key=_best_first)


def resettle(cause: Cause, further: list[Failure]) -> None:
    """Hear the calls that were made to settle its kind, with those that were heard before."""
    witnesses = [each for failure in (*cause.failures, *further) for each in _witnesses(failure)]
    if witnesses:
        kind = _likeliest_kind([each for each in witnesses if each.is_decisive] or witnesses)
        cause.kind, cause.witnesses = kind, [each for each in witnesses if kind in each.kinds]


def _best_first(cause: Cause) -> tuple[object, ...]:
    return (not cause.support, cause.kind == UNEXPLAINED, -cause.support, -len(cause.failures))


def _witnesses(failure: Failure) -> list[Witness]:
    """Where one rank's memory was trampled, what the others received is a consequence."""
    everyone = [Witness(failure, observation) for observation in failure.observations]
    return [each for each in everyone if each.kinds[0] in ("overrun", "input-changed", "error")] or everyone


def _causes_in_op(failures: list[Failure]) -> list[Cause]:
    witnesses = [each for failure in failures for each in _witnesses(failure)]
    open_ = [each for each in witnesses if each.is_decisive] or witnesses
    causes: list[Cause] = []
    while open_:
        kind = _likeliest_kind(open_)
        cause = Cause(kind, [], [each for each in open_ if kind in each.kinds])
        open_ = [each for each in open_ if kind not in each.kinds]
        if not any(_is_side_effect(cause, known) for known in causes):
            causes.append(cause)
    causes = [cause for cause in causes if not any(_outweighs_unexplained(other, cause) for other in causes)]
    causes = causes or [Cause(UNEXPLAINED, [], [])]
    for failure in failures:
        _nearest(causes, failure).failures.append(failure)
    return [cause for cause in causes if cause.failures]


def _likeliest_kind(witnesses: list[Witness]) -> str:
    """The kind that fits the most calls, with sums and moves heard before the other reductions."""
    clear = [each for each in witnesses if each.failure.case.reduce in (None, "sum")] or witnesses
    votes: Counter[str] = Counter(kind for each in clear for kind in each.kinds)
    firsts: Counter[str] = Counter(each.kinds[0] for each in clear if each.failure.case.count > _TINY_COUNT)
    small_firsts: Counter[str] = Counter(each.kinds[0] for each in clear)
    return max(votes, key=lambda kind: (votes[kind], firsts[kind], small_firsts[kind]))


def _is_side_effect(cause: Cause, known: Cause) -> bool:
    """Whether this is only how a better supported cause looks in some cases."""
    if not cause.support:
        return True
    if "error" in (cause.kind, known.kind):
        return False
    mine = [each.failure.case for each in cause.witnesses]
    theirs = [each.failure.case for each in known.witnesses]
    if {frozenset(varied_axes(case)) for case in mine}.isdisjoint(frozenset(varied_axes(case)) for case in theirs):
        return False
    parts = {piece.kind for each in known.witnesses for piece in getattr(each.reading(known.kind), "pieces", ())}
    overlaps = min(case.size for case in theirs) <= 4 * max(case.size for case in mine) + 256
    other_reductions = {case.reduce for case in mine}.isdisjoint({"sum", None}) and "sum" in {c.reduce for c in theirs}
    tiny = all(case.count <= _TINY_COUNT for case in mine) and any(case.count > _TINY_COUNT for case in theirs)
    by_chance = 6 * cause.support < known.support and all(each.observation.wrong_bits <= 32 for each in cause.witnesses)
    by_chance &= min(each.observation.wrong_bits for each in known.witnesses) <= 32
    # A few elements of a narrow sum hold so little that almost any error there is one bit, or one small input.
    by_chance |= all(
        each.failure.case.reduce and each.failure.case.itemsize <= 2 and each.observation.wrong <= 8
        for each in cause.witnesses
    )
    same_calls = {id(each.failure) for each in cause.witnesses} <= {id(each.failure) for each in known.witnesses}
    slight = tiny and all(
        max((r.score for r in each.observation.explanations), default=0) < 64 for each in cause.witnesses
    )
    return (
        same_calls
        or slight
        or (overlaps and (cause.kind in parts or other_reductions or tiny or by_chance or cause.kind == UNEXPLAINED))
    )


def _outweighs_unexplained(explained: Cause, cause: Cause) -> bool:
    """Rounding can hide a cause in float sums that int32 shows plainly, so the plain cases speak for them."""
    if cause.kind != UNEXPLAINED or explained.kind in (UNEXPLAINED, "error") or explained.support < 3:
        return False
    plain = explained.exhibit.failure.case
    alike = sum(each.failure.case.dtype == plain.dtype for each in cause.witnesses)
    return plain.op in REDUCING_OPS and alike < sum(
        each.failure.case.dtype == plain.dtype for each in explained.witnesses
    )


def _nearest(causes: list[Cause], failure: Failure) -> Cause:
    """A case that was not examined, or too small to tell, goes with the cause whose cases are most like it."""
    if len(causes) == 1:
        return causes[0]
    case, axes = failure.case, set(varied_axes(failure.case))

    def distance(witness: Witness) -> tuple[object, ...]:
        other = witness.failure.case
        series = (other.dtype != case.dtype) + (other.reduce != case.reduce)
        unlike = len(axes.symmetric_difference(varied_axes(other)))
        return (witness.failure is not failure, unlike, series, abs(other.size.bit_length() - case.size.bit_length()))

    return min(causes, key=lambda cause: min(map(distance, cause.witnesses[:: 1 + len(cause.witnesses) // 200])))


def is_same_fault(known: Cause, cause: Cause) -> bool:
    """One fault beneath the ops, as on a wire, shows in several of them in the same way."""
    if any(varied_axes(each.exhibit.failure.case) for each in (known, cause)):
        return False
    ops, op = {failure.case.op for failure in known.failures}, cause.failures[0].case.op
    sometimes = any(failure.wrong_calls < failure.calls for failure in cause.failures)
    everyone_receives = op not in ROOTED_OPS and op != "send_recv" and not ops <= {*ROOTED_OPS, "send_recv"}
    if everyone_receives and not sometimes and set(known.ranks).isdisjoint(cause.ranks):
        return False
    if cause.kind == UNEXPLAINED and known.kind != UNEXPLAINED:
        return op not in ops and len(ops) > 1 and (op in REDUCING_OPS or not cause.support)
    return cause.kind == known.kind and (known.signature == cause.signature or sometimes or not cause.support)
