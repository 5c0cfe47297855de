"""Makes a round of calls at another pace than the steady one: back to back, or with a rank that comes late."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count

from rankproof.backends.protocol import Backend, as_library_error
from rankproof.collectives.evidence import Trial
from rankproof.collectives.plan.skew import lateness
from rankproof.collectives.run.buffers import CallBuffers
from rankproof.jobs.heartbeat import Heartbeat

Step = Callable[[], object]

# The system's timers are too coarse for a shorter wait than this.
_SHORTEST_SLEEP = 200e-6


@contextmanager
def bind_paced(
    backend: Backend, trial: Trial, place: int, round_buffers: Sequence[CallBuffers], heartbeat: Heartbeat[Trial]
) -> Iterator[Callable[[], None]]:
    """As `Backend.bind`: a function that makes the trial's next round. It waits for the device once, at the end."""
    case = trial.case
    with ExitStack() as bindings:
        before: list[Step] = []
        calls: list[Step] = []
        after: list[Step] = []
        serials, group_size = count(trial.serial), case.group_size(backend.size)
        for number, buffers in enumerate(round_buffers):
            steps = bindings.enter_context(backend.bind_steps(buffers.open()))
            on_return, at_the_end = buffers.overwriting()
            before.append(steps.load)
            calls.append(heartbeat.ticker(number))  # So that each call of a burst has the whole timeout.
            if case.is_skewed:
                calls.append(lambda: _wait(lateness(trial.seed, next(serials), place, group_size)))
            calls += [steps.call, *on_return]
            after += [steps.store, *at_the_end]
        # One flat list, so that next to nothing stands between two calls.
        every_step = [*before, *calls, *after, backend.wait_for_device]

        def make_round() -> None:
            try:
                for step in every_step:
                    step()
            except Exception as error:
                raise as_library_error(error) from error.__cause__

        yield make_round


def _wait(seconds: float) -> None:
    if seconds >= _SHORTEST_SLEEP:
        time.sleep(seconds)
    elif seconds:
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass
