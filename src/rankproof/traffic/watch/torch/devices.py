"""Digests that a GPU computes. They reach the host later, and the script's thread never waits for them in a call."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from rankproof.traffic.checks.calls import CallSeries, WatchedCall
from rankproof.traffic.job.log import OpenWait
from rankproof.traffic.job.rank_guard import RankGuard

# The script's next call collects, unless it is this long in coming.
_SECONDS_TO_IDLE = 1.0
_SECONDS_BETWEEN_QUERIES = 0.0002
CAPTURED = "it is captured in a CUDA graph, whose replays are not seen"


def is_host(device: Any) -> bool:
    return bool(device.type == "cpu")


@contextmanager
def on_stream_of(series: CallSeries, device: Any) -> Iterator[None]:
    """Run ops in the current stream's order, but on a stream that we keep for this series.

    Each of a future's callbacks gets another stream, and each stream would keep its own scratch memory for our sums.
    One stream for all would make a group's calls wait for another group's, which can deadlock.
    """
    module = torch.get_device_module(device)
    theirs, ours = module.current_stream(device), _stream_of(series, device)
    ours.wait_stream(theirs)
    try:
        with module.stream(ours):
            yield
    finally:
        theirs.wait_stream(ours)


@cache
def _stream_of(series: CallSeries, device: Any) -> Any:
    return torch.get_device_module(device).Stream(device)


class DeviceQueue:
    """Calls whose digests a device has yet to compute and copy to the host, each with the event that follows."""

    def __init__(self, guard: RankGuard) -> None:
        self.is_capturing = False
        self._guard = guard
        self._queued: deque[tuple[Any, WatchedCall]] = deque()
        self._collecting = threading.Lock()

    def submit(self, call: WatchedCall, device: Any) -> None:
        if is_host(device) or self.is_capturing:
            if not is_host(device):
                call.unchecked = CAPTURED
            self._guard.submit(call)
            return
        module = torch.get_device_module(device)
        event = module.Event()
        event.record(module.current_stream(device))
        self._guard.log.waits[id(event)] = OpenWait(call, time.monotonic())
        self._queued.append((event, call))

    def set_capturing(self, is_capturing: bool) -> None:
        """Say whether a CUDA graph is being captured, which a query of an event on any thread would break."""
        with self._collecting:
            self.is_capturing = is_capturing

    def collect(self) -> None:
        """Submit the calls that are ready."""
        if self._queued and self._collecting.acquire(blocking=False):
            try:
                while self._queued and not self.is_capturing and self._queued[0][0].query():
                    self._submit_first()
            finally:
                self._collecting.release()

    def collect_before(self, step: int, seconds: float) -> bool:
        """Wait for the calls from before this step, and for no later work. False if that takes too long."""
        deadline = time.monotonic() + seconds
        while True:
            self.collect()
            if self.is_capturing or not any(call.step < step for _, call in list(self._queued)):
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(_SECONDS_BETWEEN_QUERIES)

    def collect_if_idle(self) -> None:
        if self._queued and self._guard.log.longest_wait() > _SECONDS_TO_IDLE:
            self.collect()

    def close(self) -> None:
        """Count what is left as not checked."""
        with self._collecting:
            while self._queued:
                self._queued[0][1].unchecked = "the device had not finished it when the script ended"
                self._submit_first()

    def _submit_first(self) -> None:
        event, call = self._queued.popleft()
        del self._guard.log.waits[id(event)]
        self._guard.submit(call)
