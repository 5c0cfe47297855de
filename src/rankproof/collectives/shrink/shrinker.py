"""Shrinks each cause to its simplest failing case, and finds when it shows: how often, at which sizes, in which dtypes.

Each pass varies one thing in the cause's example. It writes down what it learns at once, so that running out of time
loses nothing. Every rank runs the same passes on the same merged results, and so asks for the same calls.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from math import ceil

from rankproof.collectives.diagnose.causes import (
    ENOUGH_SUPPORT,
    TINY_COUNT,
    Cause,
    ExaminedCall,
    Shape,
    confine,
    merge_if_known,
    needs_own_code,
    resettle,
    show_in,
    varied_axes,
)
from rankproof.collectives.evidence import Failure, Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.hazards import BURST_BYTES
from rankproof.collectives.plan.switches import switches
from rankproof.collectives.probe import Probe, Prober
from rankproof.collectives.shrink.axes import Condition, simplify
from rankproof.collectives.shrink.pace import compare_paces, likeliest, paces_to_compare
from rankproof.collectives.shrink.races import fold_into_races
from rankproof.collectives.shrink.sizes import Pattern, find_end, find_pattern, find_smallest
from rankproof.model.cases import DTYPES, OPS, PATTERN_VALUES, ROOTED_OPS, Case
from rankproof.model.meaning import round_bytes
from rankproof.model.sweep import Particulars
from rankproof.units import KIB, exact_size, name_ranks, plural

# The rest is left for finding the rank or link at fault.
_SHARE_OF_TIME = 0.7
_MOST_CAUSES = 40
# A cause may use the time left, divided by the causes still waiting or by this, since the first ones matter most.
_MOST_SHARERS = 4
_MOST_ROOTS = 8
# A probe makes this many times the calls that one fault needs, so that it misses one about once in 3,000.
_SURE = 8
_CALLS_PER_PROBE, _FEWEST_TO_BE_SURE = 3, 8
# Where chance has a part, a boundary must hold for this many times the calls of a probe.
_CALLS_TO_CONFIRM = 16
# A rate is measured until this many calls were wrong, starting with a few and ending at the most.
_WRONG_CALLS_FOR_RATE, _FIRST_CALLS_FOR_RATE, _MOST_CALLS_FOR_RATE = 8, 12, 50_000
# Above this rate, data that fails every time is no surprise.
_NEARLY_ALWAYS = 0.8
# About as many probes as all the passes make.
_PROBES_PER_CAUSE = 80
# Odd counts, with room for a fault's pattern.
_SETTLING_COUNTS = (67, 1031)
# How many neighbouring counts are tried for a pattern. Each period must be seen twice.
_NARROWEST_WINDOW, _WIDEST_WINDOW = 4, 64
_MOST_DTYPES_NAMED = 4
# Below this size, some library has a switch almost everywhere, so another's says nothing.
_SMALLEST_HINTED_SWITCH = 16 * KIB


class _OutOfTimeError(Exception):
    """Ends the shrinking of one cause, on every rank at the same point."""


def shrink_causes(prober: Prober, options: Options, ledger: Ledger, causes: list[Cause]) -> None:
    """Give each cause its `shape`. What is learned may move failures between causes, so the list is changed too."""
    while (waiting := [cause for cause in causes[:_MOST_CAUSES] if cause.shape is None]) and not prober.interrupted:
        cause = waiting[0]
        ledger.activity = f"shrinking the failure in {cause.example.failure.case.op}"
        prober.publish()
        seconds_left = _SHARE_OF_TIME * options.explain_time - ledger.explain_seconds
        prober.seconds_left = seconds_left / min(len(waiting), _MOST_SHARERS)
        shrinker = _Shrinker(cause, prober, ledger, is_users=bool(options.calls))
        with suppress(_OutOfTimeError):
            shrinker.run()
        cause.shape = shrinker.shape()
        if shrinker.conditions and needs_own_code(cause.example.failure.case):
            confine(causes, cause, shrinker.meets_conditions)
        else:
            merge_if_known(causes, cause)
    fold_into_races(causes)


class _Shrinker:
    """The passes for one cause, and what they have found so far."""

    def __init__(self, cause: Cause, prober: Prober, ledger: Ledger, *, is_users: bool) -> None:
        self._is_users = is_users
        self.conditions: list[Condition] = []
        self._cause, self._prober, self._ledger = cause, prober, ledger
        self._case = cause.example.failure.case
        self._ranks = prober.ranks
        self._lines: list[str] = []
        self._facts: Particulars = {}
        self._calls = _CALLS_PER_PROBE
        self._known: dict[Case, bool] = {}

    def shape(self) -> Shape:
        return Shape(tuple(self._lines), self._facts, 2 * self._calls)

    def meets_conditions(self, case: Case) -> bool:
        return case.op == self._case.op and all(condition.holds(case) for condition in self.conditions)

    def run(self) -> None:
        self._find_pace()
        if not self._measure_rate():
            return
        self._find_onset()
        if self._cause.support < ENOUGH_SUPPORT:
            self._settle_kind()
        if varied_axes(self._case):
            self._find_conditions()
        if self._case.count:
            self._find_sizes()
        # A race is lost more often in some dtypes, which says nothing of its cause.
        if self._case.pace == "steady" and "began_after_calls" not in self._facts:
            self._find_dtypes()
        self._find_roots()

    def _run(self, trials: list[Trial]) -> list[Probe]:
        if trials and not self._prober.can_afford(trials):
            raise _OutOfTimeError
        return self._prober.probe(trials)

    def _try(self, cases: Iterable[Case], calls: int, *, explain: bool = False) -> dict[Case, Failure | None]:
        """Each case's failure, or None if it passed. Unsupported cases are left out."""
        supported = filter(self._prober.can_run, dict.fromkeys(cases))
        probes = self._run([self._prober.trial(case, calls, explain=explain) for case in supported])
        return {probe.case: probe.failure for probe in probes}

    def _fails(self, cases: Iterable[Case]) -> dict[Case, bool]:
        """Whether each supported case fails. A case is tried once only."""
        cases = list(cases)
        results = self._try((case for case in cases if case not in self._known), self._calls)
        self._known |= {case: failure is not None for case, failure in results.items()}
        return {case: self._known[case] for case in cases if case in self._known}

    def _fails_at(self, counts: Iterable[int]) -> dict[int, bool]:
        tried = self._fails(replace(self._case, count=count) for count in counts)
        return {case.count: failed for case, failed in tried.items()}

    def _find_pace(self) -> None:
        """Unless the steady example always fails, find the pace that shows the fault, and take its case instead."""
        cause, prober = self._cause, self._prober
        if cause.kind == "error" or (paced := likeliest(cause.failures)) is None:
            return
        if self._case.pace == "steady":
            again = self._try([self._case], _FEWEST_TO_BE_SURE).get(self._case)
            if again and again.wrong_calls == _FEWEST_TO_BE_SURE:
                return
        cases = list(filter(prober.can_run, paces_to_compare(paced.case, cause.failures)))
        if len(cases) < 2:
            return

        def can_afford(some: list[Case], calls: int) -> bool:
            return sum(calls / case.depth / max(1, prober.affordable_calls(case, 0.5)) for case in some) <= 1

        def attempt(case: Case, rounds: int) -> Failure | None:
            return self._try([case], rounds, explain=True).get(case)

        found = compare_paces(cases, paced.case, attempt, can_afford)
        if found is None:
            return
        # A fault that strikes at random is as frequent at any pace, and that is not worth a line.
        if found.best is not found.steady or cause.kind == "overtaken":
            self._lines.append(found.line())
            self._facts |= found.facts()
        if found.best.failure and (found.best is not found.steady or self._case.pace != "steady"):
            self._case = found.best.case
            show_in(cause, found.best.failure)

    def _measure_rate(self) -> bool:
        """Measure how often the example fails. True if that is often enough to shrink it in the time left."""
        case, prober = self._case, self._prober
        if self._cause.kind == "error":
            return bool(self._fails([case]).get(case))
        wrong = calls = 0
        batch = max(2, min(_FIRST_CALLS_FOR_RATE, prober.affordable_calls(case, 0.05)))
        while batch and (not calls or wrong < min(calls, _WRONG_CALLS_FOR_RATE)) and calls < _MOST_CALLS_FOR_RATE:
            failure = self._try([case], batch).get(case)
            wrong, calls = wrong + (failure.wrong_calls if failure else 0), calls + batch
            batch = min(3 * calls, prober.affordable_calls(case, 0.15))
            if batch <= calls // 4:
                break  # So few more calls would add little.
        self._facts |= {"calls": calls, "wrong_calls": wrong}
        if wrong == calls:
            return True
        self._calls = ceil(_SURE * calls / max(wrong, 1))
        rate = f"wrong in {wrong:,} of {calls:,} further {'bursts' if case.is_burst else 'calls'} of this case"
        if case.pace != "steady" and wrong:
            if "pace" not in self._facts:
                self._lines.append(rate)
        elif wrong > _NEARLY_ALWAYS * calls:
            self._lines.append(rate)
        elif case.pace == "steady" and self._follows_the_data():
            self._lines.append(f"depends on the values: the same data fails every time, and fresh data was {rate}")
        elif wrong:
            odds = f", about 1 in {calls / wrong:,.0f}" if calls >= 2 * wrong else ""
            self._lines.append(f"intermittent: {rate}{odds}")
        else:
            seen = sum(failure.wrong_calls for failure in self._cause.failures)
            sweep = f"the sweep's {plural(self._ledger.calls, 'call')}"
            self._lines.append(f"intermittent: seen in {seen:,} of {sweep}, and in none of {calls:,} more of this case")
            self._lines.append("it may need the calls that came before it: if its replay passes, run the sweep again")
        return wrong > 0 and prober.affordable_calls(case, 1 / _PROBES_PER_CAUSE) >= self._calls

    def _find_onset(self) -> None:
        """If the example always fails, try cases that passed in the sweep, since the fault may have begun later."""
        case, account = self._case, self._ledger.ops[self._case.op]
        if account.first_pass is None or self._calls != _CALLS_PER_PROBE:
            return
        passed, first_dtype = [account.first_pass], account.first_pass.dtype
        # The first dtype runs at every size, so if none of its cases failed, this size passed in it.
        if case.size in account.sizes and all(failure.case.dtype != first_dtype for failure in self._cause.failures):
            passed.append(replace(account.first_pass, count=case.size // account.first_pass.itemsize))
        tried = self._try((earlier for earlier in passed if earlier not in self._ledger.failures), _FEWEST_TO_BE_SURE)
        for earlier, failure in tried.items():
            if failure and failure.wrong_calls == _FEWEST_TO_BE_SURE:
                first = self._facts["began_after_calls"] = min(failure.serial for failure in self._cause.failures)
                what = f"{earlier.dtype} x {earlier.count} passed before, and fails now"
                self._lines.append(f"it began part-way, after {plural(first, 'call')}: {what}")
                return

    def _follows_the_data(self) -> bool:
        """Whether the example's own data fails every time, although fresh data does not."""
        observation = self._cause.example.observation
        again = Trial(self._case, 1, observation.seed, observation.serial, explain=False)
        # Enough repeats that a fault which strikes at random, however often, is unlikely to strike them all.
        rounds = [[again] * 4, [again] * (8 if self._calls > 2 * _SURE else 100)]
        return all(probe.failure for trials in rounds for probe in self._run(trials))

    def _settle_kind(self) -> None:
        """Examine larger cases of the same series, since a tiny case fits many explanations."""
        case = self._case
        counts = [case.count, *(count for count in _SETTLING_COUNTS if count > case.count)]
        found = self._try((replace(case, count=count) for count in counts), self._calls, explain=True)
        resettle(self._cause, [failure for failure in found.values() if failure])

    def _find_conditions(self) -> None:
        """Find which of the example's layouts, call form, group and values the fault needs."""
        relatives = [failure.case for failure in self._cause.failures]
        self._case, self.conditions = simplify(self._fails, self._case, relatives)
        if self.conditions:
            self._lines.append(f"only {' and '.join(condition.words() for condition in self.conditions)}")
            self._facts["axes"] = ",".join(condition.axis for condition in self.conditions)
        self._show([self._case.count])

    def _find_sizes(self) -> None:
        """Find the smallest and the largest size that fail, and any period in between."""
        case, item = self._case, self._case.itemsize
        alike = [
            failure.case.count
            for failure in self._cause.failures
            if replace(failure.case, count=case.count, root=case.root) == case
        ]
        width = min(_WIDEST_WINDOW, self._prober.affordable_calls(case, 0.3) // self._calls)
        # Past the first few counts, at which many faults have no room to show.
        start = (
            case.count
            if case.count > TINY_COUNT
            else min((count for count in alike if count > TINY_COUNT), default=case.count)
        )
        pattern = find_pattern(self._fails_at, start, width, alike) if width >= _NARROWEST_WINDOW else Pattern()
        anchor = case.count if case.count % pattern.modulus in pattern.remainders else start
        smallest = min(case.count, find_smallest(self._fails_at, anchor, pattern))
        if smallest > pattern.modulus and not self._is_surely_right(smallest - pattern.modulus):
            self._lines.append(f"seen from {smallest * item} bytes, and more rarely below")
            return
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
        if not self._is_chancy:
            self._show([count for count in near if count < case.count])
        most = max(self._ledger.ops[case.op].sizes, default=0) // item
        while case.is_burst and round_bytes(replace(case, count=most), self._ranks) > BURST_BYTES and most:
            most //= 2
        last = find_end(self._fails_at, max([anchor, *alike]), most, pattern)
        if last is not None and self._is_surely_right(last + pattern.modulus):
            self._facts["largest_failing_bytes"] = last * item
            self._lines.append(
                f"right again above {last * item} bytes{self._name_switch(last, last + pattern.modulus)}"
            )

    @property
    def _is_chancy(self) -> bool:
        """Whether the fault needs a race to be lost or a rare value to be drawn, which is likelier at some sizes."""
        return self._case.pace != "steady" or self._case.values in PATTERN_VALUES

    def _is_surely_right(self, count: int) -> bool:
        """Whether a count just outside the failing ones is right, and was not only lucky or refused."""
        case = replace(self._case, count=count)
        return not self._is_chancy or self._try([case], _CALLS_TO_CONFIRM * self._calls).get(case, True) is None

    def _name_switch(self, low: int, high: int) -> str:
        """Words for a size switch between these counts: the library's own, or else another's as a hint."""
        if self._is_users:
            return ""  # The threshold is more likely the function's own.
        case, library = self._case, self._prober.runner.library.name
        there = [
            switch
            for switch in switches()
            if case.op in switch.ops
            and case.dtype in switch.dtypes
            and any(low <= count <= high for count in switch.counts(case.group_size(self._ranks), case.itemsize))
        ]
        if high > 2 and (own := [switch for switch in there if switch.belongs_to(library, case.op)]):
            self._facts.setdefault("switch", own[0].name)
            return f": {own[0].name} lies there ({own[0].source})"
        there = [switch for switch in there if switch.ops != OPS and switch.unit == "bytes"]
        if there and low * case.itemsize >= _SMALLEST_HINTED_SWITCH:
            owner, size = there[0].library.strip("*"), exact_size(low * case.itemsize)
            return f": no switch of {library} is on record at {size}, but {owner} has {there[0].name} there"
        return ""

    def _show(self, counts: list[int]) -> None:
        """Take as the example the first of these counts that shows the cause's kind plainly."""
        cause = self._cause
        for case in (replace(self._case, count=count) for count in counts):
            if case == cause.example.failure.case:
                return
            failure = self._try([case], self._calls, explain=True).get(case)
            examined = [ExaminedCall(failure, observation) for observation in failure.observations] if failure else []
            if plain := [call for call in examined if call.shows(cause.kind, cause.signature)]:
                cause.shown = plain[0]
                return

    def _find_dtypes(self) -> None:
        """Try the dtypes that passed in the sweep, since they may only have run before the fault began."""
        case, failures = self._case, self._cause.failures
        struck = [name for name in DTYPES if any(failure.case.dtype == name for failure in failures)]
        spared = [name for name in DTYPES if name in self._ledger.ops[case.op].dtypes and name not in struck]
        sizes = {name: (case.count, -(-case.size // DTYPES[name].size)) for name in spared}
        tried = self._fails(replace(case, dtype=name, count=count) for name in spared for count in sizes[name])
        now = {other.dtype for other, failed in tried.items() if failed}
        right = [name for name in spared if name not in now and any(other.dtype == name for other in tried)]
        if right and len(right) >= len(struck) + len(now):
            named = ", ".join(right[:_MOST_DTYPES_NAMED])
            others = " and others" if len(right) > _MOST_DTYPES_NAMED else ""
            self._lines.append(f"only {', '.join([*struck, *sorted(now)])}: {named}{others} came out right")
        elif right:
            self._lines.append(f"not in {', '.join(right)}")

    def _find_roots(self) -> None:
        """Find whether the fault needs a particular root."""
        case, size = self._case, self._case.group_size(self._ranks)
        if case.op in ROOTED_OPS and size <= _MOST_ROOTS:
            tried = self._fails(replace(case, root=root) for root in range(size))
            if any(tried.values()) and not all(tried.values()):
                roots = [other.world_rank(other.root) for other, failed in tried.items() if failed]
                self._lines.append(f"only with {name_ranks(roots)} as the root")
