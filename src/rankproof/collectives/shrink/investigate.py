"""Shrinks each cause in turn, and writes down what it learns as it goes, so that running out of time loses nothing."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from math import ceil

from rankproof.collectives.diagnose.causes import (
    ENOUGH_SUPPORT,
    Cause,
    Shape,
    Witness,
    confine,
    find_causes,
    merge_if_known,
    resettle,
    varied_axes,
)
from rankproof.collectives.evidence import Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.switches import switches
from rankproof.collectives.run.runner import Runner
from rankproof.collectives.shrink.axes import Condition, simplify
from rankproof.collectives.shrink.prober import OutOfTimeError, Prober
from rankproof.collectives.shrink.sizes import Pattern, find_end, find_pattern, find_smallest
from rankproof.model.cases import DTYPES, OPS, ROOTED_OPS, Case
from rankproof.model.sweep import Particulars
from rankproof.units import KIB, exact_size, name_ranks, plural

# The rest is left for finding the rank or link at fault.
_SHARE_OF_TIME = 0.7
_MOST_CAUSES = 40
_MOST_ROOTS = 8
# A probe makes this many times the calls that one fault needs, so that it misses one about once in 3,000.
_SURE = 8
_CALLS_A_PROBE = 3


def investigate(runner: Runner, options: Options, ledger: Ledger, publish: Callable[[], None]) -> None:
    """Sets the ledger's causes."""
    ledger.causes = causes = find_causes(ledger.failures.values())
    prober = Prober(runner, ledger, options.seed)
    budget = _SHARE_OF_TIME * options.explain_time - ledger.explain_seconds
    while (waiting := [cause for cause in causes[:_MOST_CAUSES] if cause.shape is None]) and not prober.interrupted:
        cause = waiting[0]
        ledger.activity = f"shrinking the failure in {cause.exhibit.failure.case.op}"
        publish()
        prober.seconds_left = (budget - prober.spent) / min(len(waiting), 4)
        shrinker = _Shrinker(cause, prober, ledger)
        with suppress(OutOfTimeError):
            shrinker.run()
        cause.shape = shrinker.shape()
        if shrinker.conditions:
            confine(causes, cause, shrinker.meets_conditions)
        else:
            merge_if_known(causes, cause)
    ledger.explain_seconds += prober.spent


class _Shrinker:
    def __init__(self, cause: Cause, prober: Prober, ledger: Ledger) -> None:
        self.conditions: list[Condition] | None = None
        self._cause, self._prober, self._ledger = cause, prober, ledger
        self._case = cause.exhibit.failure.case
        self._ranks = prober.runner.capabilities.size
        self._lines: list[str] = []
        self._facts: Particulars = {}
        self._calls = _CALLS_A_PROBE
        self._known: dict[Case, bool] = {}

    def shape(self) -> Shape:
        return Shape(tuple(self._lines), self._facts, 2 * self._calls)

    def meets_conditions(self, case: Case) -> bool:
        return case.op == self._case.op and all(condition.holds(case) for condition in self.conditions or ())

    def run(self) -> None:
        if not self._measure_rate():
            return
        if self._cause.support < ENOUGH_SUPPORT:
            self._settle_kind()
        if varied_axes(self._case):
            self._find_conditions()
        if self._case.count:
            self._find_sizes()
        self._find_dtypes()
        self._find_roots()

    def _fails(self, cases: Iterable[Case]) -> dict[Case, bool]:
        cases = list(cases)
        results = self._prober.run((case for case in cases if case not in self._known), self._calls)
        self._known |= {case: failure is not None for case, failure in results.items()}
        return {case: self._known[case] for case in cases if case in self._known}

    def _fails_at(self, counts: Iterable[int]) -> dict[int, bool]:
        tried = self._fails(replace(self._case, count=count) for count in counts)
        return {case.count: failed for case, failed in tried.items()}

    def _measure_rate(self) -> bool:
        """Whether the fault comes often enough to be shrunk."""
        case, prober = self._case, self._prober
        if self._cause.kind == "error":
            return bool(self._fails([case]).get(case))
        wrong = calls = 0
        batch = max(2, min(12, prober.affordable(case, 0.05)))
        while batch and (not calls or 0 <= wrong < min(calls, 8)) and calls < 50_000:
            failure = prober.run([case], batch).get(case)
            wrong, calls = wrong + (failure.wrong_calls if failure else 0), calls + batch
            batch = min(3 * calls, prober.affordable(case, 0.15))
            batch = batch if batch > calls // 4 else 0
        self._facts |= {"calls": calls, "wrong_calls": wrong}
        if wrong == calls:
            return True
        self._calls = ceil(_SURE * calls / max(wrong, 1))
        rate = f"wrong in {wrong:,} of {calls:,} further calls of this case"
        if 5 * wrong > 4 * calls:
            self._lines.append(rate)
        elif self._follows_the_data():
            self._lines.append(f"depends on the values: the same data fails every time, and fresh data was {rate}")
        elif wrong:
            self._lines.append(f"intermittent: {rate}" + (f", about 1 in {calls / wrong:,.0f}" * (calls >= 2 * wrong)))
        else:
            seen = sum(failure.wrong_calls for failure in self._cause.failures)
            sweep = f"the sweep's {plural(self._ledger.calls, 'call')}"
            self._lines.append(f"intermittent: seen in {seen:,} of {sweep}, and in none of {calls:,} more of this case")
        return wrong > 0 and prober.affordable(case, 1 / 80) >= self._calls

    def _follows_the_data(self) -> bool:
        observation = self._cause.exhibit.observation
        again = Trial(self._case, 1, observation.seed, observation.serial, explain=False)
        # Enough repeats that a fault which strikes at random, however often, is unlikely to strike them all.
        rounds = [[again] * 4, [again] * (8 if self._calls > 2 * _SURE else 100)]
        return all(failure for trials in rounds for _, failure in self._prober.run_trials(trials))

    def _settle_kind(self) -> None:
        """A tiny case fits many explanations. Larger ones of the same series, and more calls, tell them apart."""
        case = self._case
        counts = [case.count, *(count for count in (67, 1031) if count > case.count)]
        found = self._prober.run((replace(case, count=count) for count in counts), self._calls, explain=True)
        resettle(self._cause, [failure for failure in found.values() if failure])

    def _find_conditions(self) -> None:
        relatives = [failure.case for failure in self._cause.failures]
        self._case, self.conditions = simplify(self._fails, self._case, relatives)
        if self.conditions:
            self._lines.append(f"only {' and '.join(condition.words() for condition in self.conditions)}")
            self._facts["axes"] = ",".join(condition.axis for condition in self.conditions)
        self._show([self._case.count])

    def _find_sizes(self) -> None:
        case, item = self._case, self._case.itemsize
        alike = [
            each.case.count
            for each in self._cause.failures
            if replace(each.case, count=case.count, root=case.root) == case
        ]
        width = min(64, self._prober.affordable(case, 0.3) // self._calls)
        # Past the first few counts, at which many faults have no room to show.
        start = case.count if case.count > 16 else min((count for count in alike if count > 16), default=case.count)
        pattern = find_pattern(self._fails_at, start, width, alike) if width >= 4 else Pattern()
        anchor = case.count if case.count % pattern.modulus in pattern.remainders else start
        smallest = min(case.count, find_smallest(self._fails_at, anchor, pattern))
        self._facts["smallest_failing_bytes"] = smallest * item
        if smallest > pattern.modulus:
            self._facts["right_up_to_bytes"] = (smallest - 1) * item
            boundary = f"right up to {(smallest - 1) * item} bytes, wrong from {smallest * item}"
            self._lines.append(boundary + self._name_switch(smallest - pattern.modulus, smallest))
        else:
            self._lines.append(f"wrong from the smallest size, {plural(smallest * item, 'byte')}")
        if words := pattern.words(item, case.group_size(self._ranks)):
            self._lines.append(words)
            self._facts |= {"modulus": pattern.modulus, "remainders": sorted(pattern.remainders)}
        near = (smallest + steps * pattern.modulus for steps in (0, 1, 3, 15))
        self._show([count for count in near if count < case.count])
        most = max(self._ledger.ops[case.op].sizes, default=0) // item
        if (last := find_end(self._fails_at, max([anchor, *alike]), most, pattern)) is not None:
            self._facts["largest_failing_bytes"] = last * item
            self._lines.append(
                f"right again above {last * item} bytes{self._name_switch(last, last + pattern.modulus)}"
            )

    def _name_switch(self, low: int, high: int) -> str:
        """The library's own switch if one lies between these counts. Another's is only a hint."""
        case, library = self._case, self._prober.runner.library.name
        there = [
            each
            for each in switches()
            if case.op in each.ops
            and case.dtype in each.dtypes
            and any(low <= count <= high for count in each.counts(case.group_size(self._ranks), case.itemsize))
        ]
        if high > 2 and (own := [each for each in there if each.belongs_to(library, case.op)]):
            self._facts.setdefault("switch", own[0].name)
            return f": {own[0].name} lies there ({own[0].source})"
        there = [each for each in there if each.ops != OPS and each.unit == "bytes"]
        if there and low * case.itemsize >= 16 * KIB:
            owner, size = there[0].library.strip("*"), exact_size(low * case.itemsize)
            return f": no switch of {library} is on record at {size}, but {owner} has {there[0].name} there"
        return ""

    def _show(self, counts: list[int]) -> None:
        """Make the exhibit the first of these counts that shows the cause's kind plainly."""
        cause = self._cause
        for case in (replace(self._case, count=count) for count in counts):
            if case == cause.exhibit.failure.case:
                return
            failure = self._prober.run([case], self._calls, explain=True).get(case)
            witnesses = [Witness(failure, observation) for observation in failure.observations] if failure else []
            if plain := [each for each in witnesses if each.shows(cause.kind, cause.signature)]:
                cause.shown = plain[0]
                return

    def _find_dtypes(self) -> None:
        """Tries the dtypes that the sweep spared at a size that fails, since they may only have run before it began."""
        case, failures = self._case, self._cause.failures
        struck = [name for name in DTYPES if any(each.case.dtype == name for each in failures)]
        spared = [name for name in DTYPES if name in self._ledger.ops[case.op].dtypes and name not in struck]
        sizes = {name: (case.count, -(-case.size // DTYPES[name].size)) for name in spared}
        tried = self._fails(replace(case, dtype=name, count=count) for name in spared for count in sizes[name])
        now = {each.dtype for each, failed in tried.items() if failed}
        right = [name for name in spared if name not in now and any(each.dtype == name for each in tried)]
        ran = self._ledger.ops[case.op].sizes
        if case.size in ran and spared[:1] == ["int32"] and "int32" in now and self._calls == _CALLS_A_PROBE:
            first = min(each.serial for each in failures)
            self._lines.append(f"it began part-way, after {plural(first, 'call')}: int32 passed before, and fails now")
        elif right and len(right) >= len(struck) + len(now):
            others = " and others" * (len(right) > 4)
            self._lines.append(
                f"only {', '.join([*struck, *sorted(now)])}: {', '.join(right[:4])}{others} came out right"
            )
        elif right:
            self._lines.append(f"not in {', '.join(right)}")

    def _find_roots(self) -> None:
        case, size = self._case, self._case.group_size(self._ranks)
        if case.op in ROOTED_OPS and size <= _MOST_ROOTS:
            tried = self._fails(replace(case, root=root) for root in range(size))
            if any(tried.values()) and not all(tried.values()):
                roots = [each.world_rank(each.root) for each, failed in tried.items() if failed]
                self._lines.append(f"only with {name_ranks(roots)} as the root")
