"""One rank's diagnoses: which wrong calls get one within the time allowed, and the earlier calls that they may need."""

import time
from collections import Counter, deque

from rankproof.collectives.diagnose.context import DiagnosisContext, name_span
from rankproof.collectives.diagnose.diff import BufferDiff
from rankproof.collectives.diagnose.explain import explain
from rankproof.collectives.diagnose.wrong_call import Stray, WrongCall
from rankproof.collectives.evidence import CERTAIN, Explanation, Observation, Trial
from rankproof.model.cases import DTYPES
from rankproof.model.sweep import Particulars, Piece
from rankproof.units import plural

_HISTORY = 2048
# The rest of the time allowed is the shrinker's.
_SHARE_OF_BUDGET = 0.3
# The most of that budget for one op, and for one of its dtypes and reductions.
_SHARE_PER_OP, _SHARE_PER_SERIES = 1 / 2, 1 / 12
_CALLS_PER_PROBE, _CALLS_PER_SIZE = 3, 2
_SUSPECTS = 8
# A case of fewer bytes tells little, so each op's first larger one is examined whatever the time.
_TELLING_SIZE = 64


class Diagnoser:
    """Turns wrong calls into observations, within a share of the time that is allowed for explaining."""

    def __init__(self, world: int, budget: float) -> None:
        self.seconds = 0.0
        self._world = world
        self._budget = budget * _SHARE_OF_BUDGET
        self._history: deque[Trial] = deque(maxlen=_HISTORY)
        self._suspects: deque[Trial] = deque(maxlen=_SUSPECTS)
        self._examined: Counter[object] = Counter()
        self._spent: dict[object, float] = {}

    def remember(self, trial: Trial) -> None:
        """Note a trial that is about to run, since stale data may come from it later."""
        self._history.append(trial)

    def wants(self, trial: Trial, already: int) -> bool:
        """Whether to examine a wrong call, after `already` of this trial's. Spreads the time over ops and sizes."""
        if trial.explain is not None:
            return trial.explain and already < _CALLS_PER_PROBE
        case = trial.case
        form = (case.input_layout, case.output_layout, case.api, case.mode, case.in_place, case.uneven, case.values)
        sort = (case.op, case.dtype, case.reduce, form, case.pace, case.size.bit_length() // 2)
        novelty = (case.op, case.size >= _TELLING_SIZE)
        affordable = (
            self.seconds < self._budget
            and self._spent.get(case.op, 0) < self._budget * _SHARE_PER_OP
            and self._spent.get((case.op, case.dtype, case.reduce), 0) < self._budget * _SHARE_PER_SERIES
        )
        if already or (self._examined[novelty] and not (affordable and self._examined[sort] < _CALLS_PER_SIZE)):
            return False
        self._examined.update((sort, novelty))
        return True

    def diagnose(self, wrong_call: WrongCall) -> Observation:
        """Examine a wrong call, and charge the time to its op and series."""
        started, case = time.monotonic(), wrong_call.payload.case
        observation = self._observe(wrong_call)
        spent = time.monotonic() - started
        self.seconds += spent
        for account in (case.op, (case.op, case.dtype, case.reduce)):
            self._spent[account] = self._spent.get(account, 0) + spent
        return observation

    def _observe(self, wrong_call: WrongCall) -> Observation:
        """Look first outside the output: where something was written there, a wrong output usually follows."""
        payload = wrong_call.payload
        who = (payload.case.world_rank(wrong_call.rank), payload.seed, wrong_call.serial)
        dtype = DTYPES[payload.case.dtype]
        output = (
            None
            if wrong_call.output is None
            else BufferDiff(wrong_call.output, payload.output(wrong_call.serial, wrong_call.rank), dtype)
        )
        also = f"; {plural(output.wrong_elements, 'element')} of the output came out wrong too" if output else ""
        if wrong_call.strays:
            explanation = _overrun(wrong_call.strays[-1], also)
            if output is None:
                return Observation(
                    *who, "fence", wrong_bits=8 * wrong_call.strays[-1].changed, explanations=(explanation,)
                )
            return _observation(who, "output", output, (explanation,))
        if wrong_call.input is not None:
            diff = BufferDiff(wrong_call.input, [payload.input(wrong_call.serial, wrong_call.rank)], dtype)
            return _observation(who, "input", diff, (_input_changed(diff, also),))
        if output is None:
            # The first check failed and the second did not, so the library was still writing.
            text = "the output was still being written after the call had returned"
            return Observation(*who, explanations=(Explanation("unwritten", CERTAIN, text, "late"),))
        explanations = explain(DiagnosisContext(wrong_call, output, self._history, self._world, self._suspects))
        if explanations and (earlier := explanations[0].earlier) and earlier not in self._suspects:
            self._suspects.append(earlier)
        return _observation(who, "output", output, explanations)


def _observation(
    who: tuple[int, int, int], buffer: str, diff: BufferDiff, explanations: tuple[Explanation, ...]
) -> Observation:
    total, bits = diff.length // diff.dtype.size, 8 * diff.wrong_bytes
    return Observation(
        *who, buffer, total, diff.wrong_elements, bits, diff.first_ranges(), diff.examples(), explanations
    )


def _overrun(stray: Stray, also: str) -> Explanation:
    if stray.start >= stray.span:
        place = f"{name_span(stray.start - stray.span, stray.stop - stray.span, None)} past the end of"
    elif stray.stop <= 0:
        place = f"up to {plural(-stray.start, 'byte')} before the start of"
    else:
        place = f"{name_span(stray.start, stray.stop, None)}, between or beside the elements of"
    text = f"{plural(stray.changed, 'byte')} that the call does not own changed: {place} the {stray.buffer}{also}"
    particulars: Particulars = {"buffer": stray.buffer, "bytes": [stray.start, stray.stop]}
    pieces = () if also else (Piece(0, stray.span, "right", "right"), Piece(stray.start, stray.stop, "overrun"))
    return Explanation("overrun", CERTAIN, text, pieces=pieces, particulars=particulars)


def _input_changed(diff: BufferDiff, also: str) -> Explanation:
    item = diff.dtype.size
    first, last = diff.first // item, (diff.last - 1) // item
    where = f"element {first}" if first == last else f"{diff.wrong_elements:,} of elements {first}..{last}"
    pieces = tuple(Piece(start * item, stop * item, "input-changed", "changed") for start, stop in diff.first_ranges())
    return Explanation("input-changed", CERTAIN, f"the call changed {where} of its own input{also}", pieces=pieces)
