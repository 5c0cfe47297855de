"""One rank's diagnoses: which wrong calls get one within the time allowed, and the earlier calls that they may need."""

import time
from collections import Counter, deque

from rankproof.collectives.diagnose.damage import Damage
from rankproof.collectives.diagnose.explain import explain
from rankproof.collectives.diagnose.inquiry import Inquiry, name_span
from rankproof.collectives.diagnose.wrong_call import Stray, WrongCall
from rankproof.collectives.evidence import Explanation, Observation, Trial
from rankproof.model.cases import DTYPES
from rankproof.model.sweep import Particulars, Piece
from rankproof.units import plural

_HISTORY = 2048
# The rest of the time allowed is the shrinker's.
_SHARE_OF_BUDGET = 0.3
_CERTAIN = 1000.0


class Diagnoser:
    def __init__(self, world: int, budget: float) -> None:
        self.seconds = 0.0
        self._world = world
        self._budget = budget * _SHARE_OF_BUDGET
        self._history: deque[Trial] = deque(maxlen=_HISTORY)
        self._suspects: deque[Trial] = deque(maxlen=8)
        self._examined: Counter[object] = Counter()
        self._spent: dict[object, float] = {}

    def remember(self, trial: Trial) -> None:
        self._history.append(trial)

    def wants(self, trial: Trial, already: int) -> bool:
        """Whether to examine a wrong call, after `already` of this trial's. Spreads the time over ops and sizes."""
        if trial.explain is not None:
            return trial.explain and already < 3
        case = trial.case
        form = (case.input_layout, case.output_layout, case.api, case.mode, case.in_place, case.uneven, case.values)
        kind = (case.op, case.dtype, case.reduce, form, case.size.bit_length() // 2)
        # A case of a few bytes tells little, so each op's first larger one is examined whatever the time.
        novelty = (case.op, case.size >= 64)
        affordable = (
            self.seconds < self._budget
            and self._spent.get(case.op, 0) < self._budget / 2
            and self._spent.get((case.op, case.dtype, case.reduce), 0) < self._budget / 12
        )
        if already or (self._examined[novelty] and not (affordable and self._examined[kind] < 2)):
            return False
        self._examined.update((kind, novelty))
        return True

    def diagnose(self, wrong_call: WrongCall) -> Observation:
        started, case = time.monotonic(), wrong_call.payload.case
        observation = self._look(wrong_call)
        spent = time.monotonic() - started
        self.seconds += spent
        for account in (case.op, (case.op, case.dtype, case.reduce)):
            self._spent[account] = self._spent.get(account, 0) + spent
        return observation

    def _look(self, wrong_call: WrongCall) -> Observation:
        """A write outside the output comes first: where there is one, a wrong output is usually its consequence."""
        payload = wrong_call.payload
        who = (payload.case.world_rank(wrong_call.rank), payload.seed, wrong_call.serial)
        dtype = DTYPES[payload.case.dtype]
        output = (
            None
            if wrong_call.output is None
            else Damage(wrong_call.output, payload.output(wrong_call.serial, wrong_call.rank), dtype)
        )
        also = f"; {plural(output.wrong_elements, 'element')} of the output came out wrong too" if output else ""
        if wrong_call.strays:
            reading = _overrun(wrong_call.strays[-1], also)
            if output is None:
                return Observation(*who, "fence", wrong_bits=8 * wrong_call.strays[-1].changed, explanations=(reading,))
            return _sighting(who, "output", output, (reading,))
        if wrong_call.input is not None:
            damage = Damage(wrong_call.input, [payload.input(wrong_call.serial, wrong_call.rank)], dtype)
            return _sighting(who, "input", damage, (_input_changed(damage, also),))
        if output is None:
            # The first check failed and the second did not, so the library was still writing.
            text = "the output was still being written after the call had returned"
            return Observation(*who, explanations=(Explanation("unwritten", _CERTAIN, text, "late"),))
        explanations = explain(Inquiry(wrong_call, output, self._history, self._world, self._suspects))
        self._suspects.extend(
            each.earlier for each in explanations[:1] if each.earlier and each.earlier not in self._suspects
        )
        return _sighting(who, "output", output, explanations)


def _sighting(
    who: tuple[int, int, int], buffer: str, damage: Damage, explanations: tuple[Explanation, ...]
) -> Observation:
    total, bits = damage.length // damage.dtype.size, 8 * damage.wrong_bytes
    return Observation(
        *who, buffer, total, damage.wrong_elements, bits, damage.first_ranges(), damage.examples(), explanations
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
    return Explanation("overrun", _CERTAIN, text, pieces=pieces, particulars=particulars)


def _input_changed(damage: Damage, also: str) -> Explanation:
    size = damage.dtype.size
    first, last = damage.first // size, (damage.last - 1) // size
    where = f"element {first}" if first == last else f"{damage.wrong_elements:,} of elements {first}..{last}"
    pieces = tuple(
        Piece(start * size, stop * size, "input-changed", "changed") for start, stop in damage.first_ranges()
    )
    return Explanation("input-changed", _CERTAIN, f"the call changed {where} of its own input{also}", pieces=pieces)
