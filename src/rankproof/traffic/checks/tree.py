"""Adds each call's tallies up a tree of its own ranks, and passes the all-clear down again.

A rank hears only from its parent and its few children, however many ranks there are. It keeps its record of a call
until the all-clear, in case the first rank asks for it. This module sends nothing itself: see `take_outgoing`.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from rankproof.traffic.checks.calls import WatchedCall
from rankproof.traffic.checks.tallies import CallTally

MOST_OPEN_CALLS = 8192
"""Beyond this the oldest is given up, so that memory stays flat when some rank's tallies never come."""


class TallyBatch(msgspec.Struct, tag=True, array_like=True):
    series: str
    tallies: list[CallTally]


class AllClear(msgspec.Struct, tag=True, array_like=True):
    series: str
    numbers: list[int]


@dataclass(slots=True)
class _OpenCall:
    tally: CallTally
    shares: int = 1
    call: WatchedCall | None = None
    """This rank's own record. A child's tally may come first."""


class TallyTree:
    """One rank's place in the trees of all its series."""

    def __init__(
        self, on_whole: Callable[[WatchedCall, CallTally], None], on_lost: Callable[[WatchedCall], None]
    ) -> None:
        """Both are called only on a series' first rank. `on_whole` must lead to `clear`, at once or later."""
        self._on_whole, self._on_lost = on_whole, on_lost
        self._open: OrderedDict[tuple[str, int], _OpenCall] = OrderedDict()
        self._up: defaultdict[tuple[int, str], list[CallTally]] = defaultdict(list)
        self._down: defaultdict[tuple[int, str], list[int]] = defaultdict(list)

    def add(self, series: str, tally: CallTally, call: WatchedCall | None = None) -> None:
        """Add a child's tally, or with `call` this rank's own."""
        if (entry := self._open.get((series, tally.number))) is None:
            entry = self._open[series, tally.number] = _OpenCall(tally)
        else:
            entry.tally.add(tally)
            entry.shares += 1
        own = entry.call = entry.call or call
        if own is not None and entry.shares == 1 + len(own.series.children):
            if own.series.parent is None:
                self._on_whole(own, entry.tally)
            else:
                self._up[own.series.parent, series].append(entry.tally)
        if len(self._open) > MOST_OPEN_CALLS:
            self.give_up(*next(iter(self._open)))

    def clear(self, series: str, number: int) -> None:
        if (entry := self._open.pop((series, number), None)) is not None and entry.call is not None:
            entry.call.series.was_cleared = True
            for child in entry.call.series.children:
                self._down[child, series].append(number)

    def receive(self, message: TallyBatch | AllClear) -> None:
        if isinstance(message, TallyBatch):
            for tally in message.tallies:
                self.add(message.series, tally)
        else:
            for number in message.numbers:
                self.clear(message.series, number)

    def take_outgoing(self) -> list[tuple[int, TallyBatch | AllClear]]:
        """The messages that are due, each with the rank that it is for."""
        messages: list[tuple[int, TallyBatch | AllClear]] = []
        messages += [(rank, TallyBatch(series, tallies)) for (rank, series), tallies in self._up.items()]
        messages += [(rank, AllClear(series, numbers)) for (rank, series), numbers in self._down.items()]
        self._up.clear()
        self._down.clear()
        return messages

    def find(self, series: str, number: int) -> WatchedCall | None:
        entry = self._open.get((series, number))
        return entry.call if entry else None

    def open_calls(self) -> Iterator[WatchedCall]:
        """This rank's calls that have had no all-clear."""
        return (entry.call for entry in self._open.values() if entry.call is not None)

    def give_up(self, series: str, number: int) -> None:
        """Stop waiting for a call's tallies, if it is still open."""
        entry = self._open.pop((series, number), None)
        if entry is not None and entry.call is not None and entry.call.series.parent is None:
            self._on_lost(entry.call)

    def give_up_all(self) -> None:
        for series, number in list(self._open):
            self.give_up(series, number)
