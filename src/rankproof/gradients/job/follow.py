"""Reads the ranks' records as they come, until every rank has ended or none can go on."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from rankproof.gradients.checks.matching import match_calls
from rankproof.gradients.records import Halt, Trace

_PAUSE = 0.02
_SETTLE_SECONDS, _DEADLOCK_SECONDS, _WRAP_UP_SECONDS = 2.0, 15.0, 15.0


class Feed(Protocol):
    def read(self) -> bytes: ...

    def cut(self) -> None: ...


def follow(feeds: Sequence[Feed], timeout: float, interrupted: Callable[[], int]) -> tuple[list[Trace], Halt]:
    traces = [Trace(rank) for rank in range(len(feeds))]

    def read() -> bool:
        news = [feed.read() for feed in feeds]
        for trace, data in zip(traces, news, strict=True):
            trace.feed(data)
        return any(news)

    halt: Halt = ""
    heard, patience = time.monotonic(), None
    while not halt and not all(trace.end for trace in traces):
        time.sleep(_PAUSE)
        if read():
            heard, patience = time.monotonic(), None
        if any(trace.ending == "broken" for trace in traces):
            return traces, "stuck"  # Nothing that the others could still record would be judged.
        silence = time.monotonic() - heard
        if patience is None and silence > _SETTLE_SECONDS:
            patience = _patience(traces)
        if interrupted():
            halt = "interrupted"
        elif patience is not None and silence > patience:
            halt = "stuck"
        elif silence > timeout:
            halt = "timeout"
    if halt:
        for feed in feeds:
            feed.cut()
        deadline = time.monotonic() + (1 if halt == "interrupted" else _WRAP_UP_SECONDS)
        while not all(trace.end for trace in traces) and time.monotonic() < deadline:
            time.sleep(_PAUSE)
            read()
    return traces, halt


def _patience(traces: list[Trace]) -> float:
    """How long silence may last. A rank that waits for no other may be busy for any time."""
    matched = match_calls(traces)
    if matched.mismatch or any(trace.ending == "crashed" for trace in traces):
        return _SETTLE_SECONDS
    waiting = {wait.rank for wait in matched.waits}
    if all(trace.end or trace.rank in waiting for trace in traces):
        return _SETTLE_SECONDS if any(trace.end for trace in traces) else _DEADLOCK_SECONDS
    return float("inf")
