"""Times one rank's calls as nccl-tests does: back to back after a barrier, with one wait for the device at the end."""

import gc
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise

from rankproof.backends.protocol import Backend, Repeatable, Request, as_library_error
from rankproof.collectives.evidence import CallTimes, TimingPlan, Trial
from rankproof.jobs.heartbeat import TICK_VALUES, Heartbeat, Phase
from rankproof.units import members

# Single calls' times travel between the ranks, so of a longer stretch only an even sample is kept.
_MOST_SAMPLES = 1000


class TimedCalls:
    """Makes and times one rank's calls of a trial that has a `TimingPlan`. Call `prepare` and then `run`."""

    _repeatable: Repeatable
    _barrier: Callable[[], None]

    def __init__(self, backend: Backend, trial: Trial, heartbeat: Heartbeat[Trial]) -> None:
        self._backend, self._trial, self._heartbeat = backend, trial, heartbeat
        self._plan = trial.timing or TimingPlan()
        # Not closed after an error: freeing a request that is still active may block.
        self._bindings = ExitStack()
        self._ticks = 0

    def prepare(self, request: Request) -> None:
        """Make each call once, so that the library has connected and compiled whatever it needs."""
        self._repeatable = self._bindings.enter_context(self._backend.bind_repeatable(request))
        self._barrier = self._bindings.enter_context(self._backend.bind_barrier(request.case.group))
        self._make(self._repeatable.call, self._repeatable.wait, self._barrier)

    def run(self, step: int) -> CallTimes | None:
        """This rank's times, or None if it only gave others a head start. `step` is the heartbeat's."""
        collects = gc.isenabled()
        gc.disable()
        try:
            for _ in range(self._plan.warmup):
                self._make(self._repeatable.call)
            self._make(self._repeatable.wait)
            times = self._time_last_arrivals() if self._plan.last else self._time_stretch(step)
        finally:
            if collects:
                gc.enable()
        self._bindings.close()
        return times

    def _time_stretch(self, step: int) -> CallTimes:
        count, call, clock = self._trial.calls, self._repeatable.call, time.perf_counter
        mark, calling, stamps = self._heartbeat.mark, Phase.CALLING, [0.0] * count
        self._make(self._barrier)
        try:
            for number in range(count):
                mark(step + number, calling)
                stamps[number] = clock()
                call()
            self._repeatable.wait()
            stamps.append(clock())
        except Exception as error:
            raise as_library_error(error) from error.__cause__
        if self._backend.queues_calls:
            # The stamps tell only when each call was queued, so single calls are timed in a pass of their own.
            singles = [self._time_one() for _ in range(min(count, _MOST_SAMPLES))]
        else:
            stride = math.ceil(count / _MOST_SAMPLES)
            singles = [end - start for start, end in pairwise(stamps)][::stride]
        return CallTimes.of_rank(self._backend.rank, (stamps[-1] - stamps[0]) / count, tuple(singles))

    def _time_last_arrivals(self) -> CallTimes | None:
        is_last, singles = self._backend.rank in members(self._plan.last), []
        for _ in range(self._trial.calls):
            self._make(self._barrier)
            if is_last:
                time.sleep(self._plan.head_start)
            singles.append(self._time_one())
        return CallTimes.of_rank(self._backend.rank, sum(singles) / len(singles), tuple(singles)) if is_last else None

    def _time_one(self) -> float:
        return self._make(self._repeatable.call, self._repeatable.wait)

    def _make(self, *calls: Callable[[], object]) -> float:
        """Make these calls, with a whole timeout for them. Returns their seconds."""
        self._ticks += 1
        self._heartbeat.ticker(self._ticks % TICK_VALUES)()
        started = time.perf_counter()
        try:
            for call in calls:
                call()
        except Exception as error:
            raise as_library_error(error) from error.__cause__
        return time.perf_counter() - started
