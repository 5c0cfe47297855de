"""A clock for deadlines that a suspended job must not miss."""

import time

_LONGEST_STEP = 0.5


class ActiveClock:
    """Seconds in which this process was running.

    Time in which it was suspended, by Ctrl-Z or by a scheduler, says nothing about the ranks that it watches. So the
    clock moves only when it is advanced, and by a short step at most.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._read_at = time.monotonic()

    def advance(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self.now += min(self._read_at - before, _LONGEST_STEP)
        return self.now
