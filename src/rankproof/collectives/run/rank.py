"""One real rank: makes the calls of each trial, judges its own buffers, and merges its results with the others'."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, TypeVar

from rankproof.backends.protocol import Backend, Capabilities, LibraryError, library_exception
from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.diagnose.diff import count_wrong_elements
from rankproof.collectives.evidence import BatchResult, CallTimes, Explanation, Failure, Halt, Observation, Trial
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.plan.skew import LONGEST_DELAY
from rankproof.collectives.run.buffers import CallBuffers
from rankproof.collectives.run.device import open_memory
from rankproof.collectives.run.pace import bind_paced
from rankproof.collectives.run.runner import HaltError, OutOfStepError
from rankproof.collectives.run.timing import TimedCalls
from rankproof.comm.exchange import Exchange
from rankproof.errors import first_line
from rankproof.jobs.heartbeat import Heartbeat, Phase
from rankproof.model.cases import Case
from rankproof.model.meaning import round_bytes
from rankproof.model.sweep import Library
from rankproof.units import MIB, members, name_ranks

T = TypeVar("T")

# For one rank at one time. On a GPU each holds a communicator of hundreds of MiB.
_MOST_SUBGROUPS = 2
# A rate that even a crowded machine keeps up.
_SLOWEST_BYTES_A_SECOND = 16 * MIB
# A device keeps up this many times as much.
_DEVICE_SPEEDUP = 16
# More than this would say nothing new of a halt's cause, and sending them takes time.
_MOST_PENDING = 8
# In these, another root means other peers. A ring or a tree is the same from any root.
_PEERS_DEPEND_ON_ROOT = ("send_recv", "gather", "scatter")


class _CallError(Exception):
    """A call raised, and the exception is the library's refusal or its report of a failure."""

    def __init__(self, error: Exception, serial: int) -> None:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        where = "".join(f" ({note})" for note in getattr(error, "__notes__", ())[-1:])
        super().__init__(f"{type(error).__name__}: {' '.join(lines[:2])}"[:300] + where[:300])
        self.error, self.serial = error, serial


@dataclass(frozen=True)
class _LibraryHealth:
    still_runs: bool


class Monitor:
    """A rank's link to whoever watches it. This one has a heartbeat, and tells nobody anything."""

    def __init__(self, heartbeat: Heartbeat[Trial]) -> None:
        self.heartbeat = heartbeat

    def publish(self) -> None:
        """The ledger is consistent, and has news."""

    def interrupted(self) -> bool:
        """Whether the sweep should stop after this batch."""
        return False

    def cannot_run(self, reason: str) -> None:
        """This rank has a usage error, and the others may be stuck where they cannot hear of it."""

    def keep_pending(self, failures: list[Failure]) -> None:
        """Hold the failures that the ranks have not merged yet, so that a hang or a crash cannot lose them."""


class RankRunner:
    """The `Runner` of a real job. Every rank has one, and all call `run` with the same trials."""

    def __init__(self, backend: Backend, exchange: Exchange, monitor: Monitor, diagnoser: Diagnoser) -> None:
        self.capabilities: Capabilities = backend
        self.library: Library = backend.libraries[0]
        self._backend, self._exchange, self._diagnoser = backend, exchange, diagnoser
        self._monitor, self._heartbeat = monitor, monitor.heartbeat
        self._is_plugin = not type(backend).__module__.startswith("rankproof.")
        self._memory = open_memory(backend.device)
        self._accepted: set[tuple[object, ...]] = set()
        """The kinds of call, as `_kind_of` gives them, that the library has made."""
        self._groups: set[tuple[int, ...]] = set()
        self._connected: set[Case] = set()
        """The routes, as `_route_of` gives them, on which data has moved."""
        self._connect_seconds = self._slowest_connect = 0.0
        self._step = 1

    def run(self, trials: Sequence[Trial]) -> BatchResult:
        started, explained = time.monotonic(), self._diagnoser.seconds
        mine = BatchResult(len(trials))
        step, self._connect_seconds = self._step, 0.0
        for index, trial in enumerate(trials):
            self._heartbeat.begin(trial, step, self._allowance(trial))
            try:
                self._run_trial(trial, step, index, mine)
            except _CallError as raised:
                if self._is_refusal(trial, raised):
                    mine.refusals[index] = first_line(raised.error)[:120] or type(raised.error).__name__
                    self._recover_from_refusal(trial.case, step, mine.refusals[index])
                else:
                    self._note_error(trial, index, raised, mine)
                    break
            step += trial.calls
        self._step += sum(trial.calls for trial in trials) + 1
        # Connecting is left out, or it would use up the few seconds of a search for the link at fault.
        mine.seconds = time.monotonic() - started - self._connect_seconds
        mine.explain_seconds = self._diagnoser.seconds - explained
        mine.stop = self._monitor.interrupted()
        self._heartbeat.mark(step if mine.errors else self._step - 1, Phase.EXCHANGING)
        merged = self._exchange.combine(mine, BatchResult.merge)
        if merged.errors:
            self._recover_from_error(trials, merged)
        self._heartbeat.mark(self._step - 1, Phase.WORKING)
        return merged

    def release_groups(self) -> None:
        self._backend.release_groups()
        self._groups.clear()
        self._connected = {route for route in self._connected if route.group is None}

    def _allowance(self, trial: Trial) -> float:
        """Seconds beyond the timeout for one round. A new size may bring another algorithm, which must connect."""
        case, timing = trial.case, trial.timing
        delays = case.depth * LONGEST_DELAY if case.is_skewed else timing.head_start if timing else 0
        moving = round_bytes(case, self._backend.size) / _SLOWEST_BYTES_A_SECOND
        if timing and self._backend.queues_calls:
            moving *= max(1, (trial.calls + timing.warmup) / _DEVICE_SPEEDUP)  # One wait covers all the calls.
        return moving + delays + self._slowest_connect

    def _run_trial(self, trial: Trial, step: int, index: int, mine: BatchResult) -> None:
        backend, case, mark = self._backend, trial.case, self._heartbeat.mark
        if case.group is not None:
            self._make_room_for(case.group, step)
            entering = Phase.CALLING if case.group in self._groups else Phase.CONNECTING
            self._call(lambda: backend.enter_group(case.group or ()), case, trial.serial, step, entering)
            self._groups.add(case.group)
            mark(step - 1, Phase.WORKING)
        place = case.place_of(backend.rank)
        if place is None:
            return
        routes = {_route_of(case), _route_of(case.swapped())} if backend.connects_lazily else set()
        connects = not routes <= self._connected
        phase = Phase.CONNECTING if connects else Phase.CALLING
        if trial.timing and trial.timing.new_buffers:
            self._memory = open_memory(backend.device)
        call_buffers = self._lay_out(trial, place)
        self._diagnoser.remember(replace(trial, calls=1, timing=None) if trial.timing else trial)
        if trial.timing is None:
            self._check_calls(trial, call_buffers, step, phase, index, mine)
        elif (times := self._time_calls(trial, call_buffers[0], step, phase)) is not None:
            mine.times[index] = times
        if case.count:
            self._accepted.add(_kind_of(case))
            # An empty call returns before the library connects anything.
            self._connected |= routes

    def _time_calls(self, trial: Trial, buffers: CallBuffers, step: int, phase: Phase) -> CallTimes | None:
        case, serial, request = trial.case, trial.serial, buffers.open()
        buffers.fill(serial)
        barrier = Case("barrier", "", 0, group=case.group)
        if self._backend.connects_lazily and barrier not in self._connected:
            phase = Phase.CONNECTING
        timed = TimedCalls(self._backend, trial, self._heartbeat)
        self._call(lambda: timed.prepare(request), case, serial, step, phase)
        self._connected.add(barrier)
        times = self._call(lambda: timed.run(step), case, serial, step, Phase.CALLING)
        self._heartbeat.mark(step + trial.calls - 1, Phase.WORKING)
        return times

    def _check_calls(
        self, trial: Trial, call_buffers: list[CallBuffers], step: int, phase: Phase, index: int, mine: BatchResult
    ) -> None:
        backend, case, serial, mark = self._backend, trial.case, trial.serial, self._heartbeat.mark
        if case.pace == "steady":
            binding = backend.bind([buffers.open() for buffers in call_buffers])
        else:
            binding = bind_paced(backend, trial, case.place_of(backend.rank) or 0, call_buffers, self._heartbeat)
        call = self._call(binding.__enter__, case, serial, step, phase)
        calling, working = Phase.CALLING, Phase.WORKING  # Looking an enum's member up is slow beside a small call.
        for number in range(trial.calls):
            for offset, buffers in enumerate(call_buffers):
                buffers.fill(serial + offset)
            if number == 0:
                self._call(call, case, serial, step, phase)
            else:
                mark(step + number, calling)
                try:
                    call()
                except Exception as error:
                    self._raise_for(error, case, serial)
            mark(step + number, working)
            is_last = number == trial.calls - 1
            if wrong := [buffers for buffers in call_buffers if not buffers.is_right(is_last=is_last)]:
                self._note_wrong(trial, index, serial, wrong, mine)
            serial += len(call_buffers)
        # Not released after an error: freeing a request that is still active may block.
        last = step + trial.calls - 1
        self._call(lambda: binding.__exit__(None, None, None), case, serial - len(call_buffers), last, Phase.WORKING)
        mine.checked += sum(buffers.output_bytes for buffers in call_buffers) * trial.calls

    def _make_room_for(self, group: tuple[int, ...], step: int) -> None:
        """Free the subgroups if one more would put a rank in too many. Every rank sees every group, so all agree."""
        if self._backend.connects_lazily and group not in self._groups:
            memberships = Counter(rank for held in self._groups for rank in held)
            if any(memberships[rank] >= _MOST_SUBGROUPS for rank in group):
                self._heartbeat.mark(step, Phase.CONNECTING)
                self.release_groups()

    def _call(self, call: Callable[[], T], case: Case, serial: int, step: int, phase: Phase) -> T:
        """Call into the back end, and keep account of the time that connecting takes."""
        self._heartbeat.mark(step, phase)
        started = time.monotonic()
        try:
            return call()
        except Exception as error:
            self._raise_for(error, case, serial)
        finally:
            if phase == Phase.CONNECTING:
                seconds = time.monotonic() - started
                self._connect_seconds += seconds
                self._slowest_connect = max(self._slowest_connect, seconds)

    def _raise_for(self, error: Exception, case: Case, serial: int) -> NoReturn:
        """Raise `_CallError` for the library's refusal or failure. Any other exception from a call is a bug."""
        cause = library_exception(error)
        if cause is not None and (isinstance(cause, self._backend.errors) or self._backend.is_refusal(case, cause)):
            raise _CallError(cause, serial) from error
        if cause is not None and self._is_plugin:
            raise OutOfStepError(f"the back end's own code raised {LibraryError(cause)}") from error
        raise cause or error from None

    def _lay_out(self, trial: Trial, place: int) -> list[CallBuffers]:
        """The buffers of each call of a round."""
        backend, start, call_buffers = self._backend, 0, []
        payloads: dict[Case, Payload] = {}
        for case in map(trial.case.call_at, range(trial.serial, trial.serial + trial.case.depth)):
            if case not in payloads:
                payloads[case] = Payload(case, trial.seed, backend.size)
            in_place, keeps_input = backend.works_in_place(case), backend.keeps_input(case)
            buffers = CallBuffers(
                self._memory, start, payloads[case], place, in_place=in_place, keeps_input=keeps_input
            )
            call_buffers.append(buffers)
            start = buffers.stop
        self._memory.reserve(start)
        return call_buffers

    def _note_wrong(self, trial: Trial, index: int, serial: int, wrong: list[CallBuffers], mine: BatchResult) -> None:
        """Record a round's wrong calls, each under its own case."""
        if trial.counts_elements and index not in mine.wrong_elements:
            mine.wrong_elements[index] = count_wrong_elements(wrong[0].wrong_call())
        for case in dict.fromkeys(buffers.case for buffers in wrong):
            failures = mine.failures if case == trial.case else mine.partner_failures
            struck, own = [buffers for buffers in wrong if buffers.case == case], replace(trial, case=case)
            failure = failures.get(index) or self._failure(own, serial)
            failure = replace(failure, wrong_calls=failure.wrong_calls + 1, struck=failure.struck + len(struck))
            failures[index] = failure
            if self._diagnoser.wants(own, len(failure.observations)):
                observation = self._diagnoser.diagnose(struck[0].wrong_call())
                failures[index] = replace(failure, observations=(*failure.observations, observation))
                pending = [*mine.failures.values(), *mine.partner_failures.values()]
                if trial.explain is None and len(pending) <= _MOST_PENDING:
                    self._monitor.keep_pending(pending)
        for buffers in wrong:
            buffers.paint_canaries()

    def _is_refusal(self, trial: Trial, raised: _CallError) -> bool:
        # A call that the library has made before, at another size, is not one that it lacks.
        case = trial.case
        is_new = not case.count or not {_kind_of(case), _kind_of(case.swapped())} <= self._accepted
        fresh = raised.serial == trial.serial and (is_new or self._backend.refuses_sizes)
        return fresh and self._backend.is_refusal(case, raised.error)

    def _note_error(self, trial: Trial, index: int, raised: _CallError, mine: BatchResult) -> None:
        reading = Explanation("error", 1000, f"the call raised {raised}", type(raised.error).__name__)
        observation = Observation(self._backend.rank, trial.seed, raised.serial, explanations=(reading,))
        failure = replace(self._failure(trial, raised.serial), wrong_calls=1, observations=(observation,))
        mine.failures[index] = mine.failures[index].across_ranks(failure) if index in mine.failures else failure
        mine.errors[index], mine.done = failure.ranks, index + 1
        self._heartbeat.mark_error(str(raised))

    def _failure(self, trial: Trial, serial: int) -> Failure:
        rank = self._backend.rank
        return Failure(trial.case, trial.seed, serial, trial.calls, 0, ((rank, rank + 1),))

    def _recover_from_refusal(self, case: Case, step: int, reason: str) -> None:
        self._heartbeat.mark(step, Phase.RECOVERING)
        if not self._backend.still_runs(case):
            raise OutOfStepError(
                f"the library refused {case.op} of {case.dtype} ({reason}), and now returns from calls without running "
                "them; leave that case out with --ops, --dtypes or --reduce, and please report this to rankproof"
            )

    def _recover_from_error(self, trials: Sequence[Trial], merged: BatchResult) -> None:
        """Raises `HaltError` on every rank unless the call raised on all of its group, and the library still works."""
        index = min(merged.errors)
        trial, ranks, failure = trials[index], merged.errors[index], merged.failures[index]
        texts = [
            seen.explanations[0].text for seen in failure.observations if seen.explanations[:1] and seen.total == 0
        ]
        text = f"on {name_ranks(members(ranks))}, {texts[0] if texts else 'the call raised'}"
        halt = Halt("error", text, ranks, trial=trial, serial=failure.serial)
        # After an error on some ranks only, the others' messages are still on their way.
        if len(members(ranks)) < trial.case.group_size(self._backend.size):
            raise HaltError(halt)
        self._heartbeat.mark(self._step - 1, Phase.RECOVERING)
        mine = _LibraryHealth(trial.case.place_of(self._backend.rank) is None or self._backend.still_runs(trial.case))
        if not self._exchange.combine(mine, lambda a, b: _LibraryHealth(a.still_runs and b.still_runs)).still_runs:
            raise HaltError(
                replace(halt, details=("after that the library ran no further call, so the sweep stopped",))
            )


def _route_of(case: Case) -> Case:
    """The case without what has no bearing on which ranks it connects, and how."""
    root = case.root if case.op in _PEERS_DEPEND_ON_ROOT else 0
    return Case(case.op, "", 0, root=root, group=case.group, api=case.api, uneven=case.uneven)


def _kind_of(case: Case) -> tuple[object, ...]:
    """All that a library may refuse a call for, which its size is not."""
    layouts = (case.input_layout, case.output_layout)
    return (case.op, case.dtype, case.reduce, case.group, layouts, case.api, case.mode, case.in_place, case.uneven)
