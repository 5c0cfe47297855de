"""Reads the ranks' records as they come, until every rank has ended or none can go on."""

from collections.abc import Callable
from typing import Protocol

from rankproof.gradients.checks.matching import match_calls
from rankproof.gradients.records import StopReason, Trace
from rankproof.jobs.clock import ActiveClock
from rankproof.jobs.signals import interrupt_follows

_SETTLE_SECONDS = 2.0
_DEADLOCK_SECONDS = 15.0
_WRAP_UP_SECONDS = 15.0


class RecordSource(Protocol):
    @property
    def was_interrupted(self) -> bool:
        """Whether a request to stop has ended a rank."""

    def read(self) -> list[bytes]:
        """Each rank's new records, after a short wait."""

    def wrap_up(self) -> None:
        """Ask every rank to write its last record."""


def follow(
    source: RecordSource, ranks: int, timeout: float, interrupts: Callable[[], int]
) -> tuple[list[Trace], StopReason]:
    """Each rank's records, and why we stopped waiting, if we did."""
    traces, clock = [Trace(rank) for rank in range(ranks)], ActiveClock()

    def read() -> bool:
        news = source.read()
        clock.advance()
        for trace, data in zip(traces, news, strict=True):
            trace.feed(data)
        return any(news)

    halt: StopReason = ""
    heard, patience = 0.0, None
    while not halt and not all(trace.end for trace in traces):
        if read():
            heard, patience = clock.now, None
        silence = clock.now - heard
        if patience is None and silence > _SETTLE_SECONDS:
            patience = _patience(traces)
        if interrupts() or source.was_interrupted:
            return traces, "interrupted"
        if any(trace.ending == "broken" for trace in traces):
            return traces, "stuck"  # Nothing that the others could still record would be judged.
        if patience is not None and silence > patience:
            halt = "stuck"
        elif silence > timeout:
            halt = "timeout"
    if halt:
        source.wrap_up()
        deadline = clock.now + _WRAP_UP_SECONDS
        while not all(trace.end for trace in traces) and clock.now < deadline and not interrupts():
            read()
    if any(trace.ending == "crashed" for trace in traces) and interrupt_follows(interrupts):
        return traces, "interrupted"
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
