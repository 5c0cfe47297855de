"""One real rank: makes the calls of each trial, judges its own buffers, and merges its account with the others'."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from rankproof.backends.protocol import Backend, Library, Offer
from rankproof.cases import Case
from rankproof.collectives.diagnose.examiner import Examiner
from rankproof.collectives.evidence import Failure, Halt, Outcome, Reading, Sighting, Trial
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.run.buffers import Slot
from rankproof.collectives.run.crew import HaltError
from rankproof.collectives.run.device import open_memory
from rankproof.collectives.run.pulse import Phase, Pulse
from rankproof.launch.exchange import Exchange
from rankproof.units import members, name_ranks

T = TypeVar("T")


class _CallError(Exception):
    """The library raised, as opposed to our own code."""

    def __init__(self, error: Exception, serial: int) -> None:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        super().__init__(f"{type(error).__name__}: {' '.join(lines[:2])}"[:300])
        self.error, self.serial = error, serial


class RankCrew:
    def __init__(
        self,
        backend: Backend,
        exchange: Exchange,
        pulse: Pulse,
        examiner: Examiner,
        *,
        interrupted: Callable[[], bool] = lambda: False,
        keep_pending: Callable[[list[Failure]], None] = lambda failures: None,
    ) -> None:
        """`keep_pending` gets the failures that are not merged yet, so that a hang or crash cannot lose them."""
        self.offer: Offer = backend
        self.library: Library = backend.libraries[0]
        self._backend, self._exchange, self._pulse, self._examiner = backend, exchange, pulse, examiner
        self._interrupted, self._keep_pending = interrupted, keep_pending
        self._memory = open_memory(backend.device)
        self._accepted: set[tuple[object, ...]] = set()
        self._step = 1

    def run(self, trials: Sequence[Trial]) -> Outcome:
        started, explained = time.monotonic(), self._examiner.seconds
        mine = Outcome(len(trials))
        step = self._step
        for index, trial in enumerate(trials):
            self._pulse.begin(trial, step, self._backend.size)
            try:
                self._run_trial(trial, step, index, mine)
            except _CallError as raised:
                if self._is_refusal(trial, raised):
                    mine.refusals[index] = str(raised.error).strip().partition("\n")[0][:120]
                else:
                    self._note_error(trial, index, raised, mine)
                    break
            step += trial.calls
        self._step += sum(trial.calls for trial in trials) + 1
        mine.seconds, mine.explain_seconds = time.monotonic() - started, self._examiner.seconds - explained
        mine.stop = self._interrupted()
        self._pulse.mark(step if mine.errors else self._step - 1, Phase.EXCHANGING)
        merged = self._exchange.combine(mine, Outcome.merge)
        self._pulse.mark(self._step - 1, Phase.CHECKING)
        self._check_in_step(trials, merged)
        return merged

    def _run_trial(self, trial: Trial, step: int, index: int, mine: Outcome) -> None:
        backend, case, mark = self._backend, trial.case, self._pulse.mark
        serial = trial.serial
        if case.group is not None:
            mark(step, Phase.CALLING)
            _call_library(lambda: backend.enter_group(case.group or ()), serial)
        place = case.place_of(backend.rank)
        if place is None:
            return
        slots = self._lay_out(Payload(case, trial.seed, backend.size), place)
        self._examiner.remember(trial)
        binding = backend.bind([slot.open() for slot in slots])
        mark(step, Phase.CALLING)
        call = _call_library(binding.__enter__, serial)
        for number in range(trial.calls):
            for offset, slot in enumerate(slots):
                slot.fill(serial + offset)
            mark(step + number, Phase.CALLING)
            _call_library(call, serial)
            mark(step + number, Phase.CHECKING)
            if wrong := [slot for slot in slots if not slot.is_right()]:
                self._note_wrong(trial, index, serial, wrong, mine)
            serial += len(slots)
        # Not released after an error: freeing a request that is still active may block.
        _call_library(lambda: binding.__exit__(None, None, None), serial - len(slots))
        mine.checked += slots[0].output_bytes * len(slots) * trial.calls
        if case.count:
            self._accepted.add(_kind_of(case))

    def _lay_out(self, payload: Payload, place: int) -> list[Slot]:
        slots: list[Slot] = []
        in_place = self._backend.works_in_place(payload.case)
        for _ in range(payload.case.depth):
            slots.append(Slot(self._memory, slots[-1].stop if slots else 0, payload, place, in_place=in_place))
        self._memory.reserve(slots[-1].stop)
        return slots

    def _note_wrong(self, trial: Trial, index: int, serial: int, wrong: list[Slot], mine: Outcome) -> None:
        before = mine.failures.get(index)
        failure = before or self._failure(trial, serial)
        sightings = failure.sightings
        if self._examiner.wants(trial, len(sightings)):
            sightings += (self._examiner.examine(wrong[0].scene()),)
        mine.failures[index] = replace(failure, wrong_calls=failure.wrong_calls + 1, sightings=sightings)
        if trial.explain is None and len(sightings) > len(failure.sightings) and len(mine.failures) <= 8:
            self._keep_pending(list(mine.failures.values()))
        for slot in wrong:
            slot.raise_fences()

    def _is_refusal(self, trial: Trial, raised: _CallError) -> bool:
        # A call that the library has made before, at another size, is not one that it lacks.
        case = trial.case
        fresh = raised.serial == trial.serial and (not case.count or _kind_of(case) not in self._accepted)
        return fresh and self._backend.is_refusal(case, raised.error)

    def _note_error(self, trial: Trial, index: int, raised: _CallError, mine: Outcome) -> None:
        reading = Reading("error", 1000, f"the call raised {raised}", type(raised.error).__name__)
        sighting = Sighting(self._backend.rank, trial.seed, raised.serial, readings=(reading,))
        failure = replace(self._failure(trial, raised.serial), wrong_calls=1, sightings=(sighting,))
        mine.failures[index] = mine.failures[index].across_ranks(failure) if index in mine.failures else failure
        mine.errors[index], mine.done = failure.ranks, index + 1
        self._pulse.mark_error(str(raised))

    def _failure(self, trial: Trial, serial: int) -> Failure:
        rank = self._backend.rank
        return Failure(trial.case, trial.seed, serial, trial.calls, 0, ((rank, rank + 1),))

    def _check_in_step(self, trials: Sequence[Trial], merged: Outcome) -> None:
        """After an error on some ranks only, the others' messages are still on their way."""
        if not merged.errors:
            return
        index = min(merged.errors)
        trial, ranks, failure = trials[index], merged.errors[index], merged.failures[index]
        if len(members(ranks)) < trial.case.group_size(self._backend.size):
            texts = [each.readings[0].text for each in failure.sightings if each.readings[:1] and each.total == 0]
            text = f"on {name_ranks(members(ranks))}, {texts[0] if texts else 'the call raised'}"
            raise HaltError(Halt("error", text, ranks, trial=trial, serial=failure.serial))


def _call_library(call: Callable[[], T], serial: int) -> T:
    try:
        return call()
    except Exception as error:
        raise _CallError(error, serial) from error


def _kind_of(case: Case) -> tuple[object, ...]:
    layouts = (case.input_layout, case.output_layout)
    return (case.op, case.dtype, case.reduce, case.group, layouts, case.api, case.mode, case.in_place, case.uneven)
