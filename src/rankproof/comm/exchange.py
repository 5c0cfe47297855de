"""Merges one value per rank into one that every rank holds, over a transport that may itself be broken."""

import struct
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import reduce
from typing import Protocol, TypeVar

import msgspec

from rankproof.comm.framing import ExchangeError, FrameReader, frame, unwrap, wrap
from rankproof.comm.mailbox import Mailbox

T = TypeVar("T")

_FAN_IN = 8
# Small enough to stay below every size at which a library changes its algorithm.
_CHUNK = 256
_FIRST_PAUSE, _LONGEST_PAUSE = 20e-6, 0.005


class Exchange(Protocol):
    def combine(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Every rank calls this with a dataclass of one type, and gets the same merged value."""


class TreeExchange:
    """Up a tree and down again, so that no rank receives more than a few messages however many ranks there are."""

    def __init__(
        self, mailbox: Mailbox, rank: int, size: int, while_waiting: Callable[[], object] = lambda: None
    ) -> None:
        self._while_waiting = while_waiting
        self._mailbox = mailbox
        self._rank = rank
        self._children = range(rank * _FAN_IN + 1, min(size, (rank + 1) * _FAN_IN + 1))
        self._round = 0
        self.bytes_received = 0

    def combine(self, value: T, merge: Callable[[T, T], T]) -> T:
        self._round += 1
        kind = type(value)
        for child in self._children:
            value = merge(value, msgspec.json.decode(self._wait(f"up.{self._round}.{child}"), type=kind))
        body = msgspec.json.encode(value)
        if self._rank:
            self._mailbox.put((self._rank - 1) // _FAN_IN, f"up.{self._round}.{self._rank}", wrap(body))
            body = self._wait(f"down.{self._round}")
        for child in self._children:
            self._mailbox.put(child, f"down.{self._round}", wrap(body))
        return msgspec.json.decode(body, type=kind)

    def _wait(self, topic: str) -> bytes:
        """The next message on this topic. It waits without limit: the caller's watchdog bounds it."""
        pause = _FIRST_PAUSE
        while (message := self._mailbox.take(topic)) is None:
            self._while_waiting()
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        self.bytes_received += len(message)
        return unwrap(message)


class InBandExchange:
    """For libraries with no side channel: each small chunk goes by several collectives, and any intact copy serves."""

    def __init__(self, rank: int, size: int, all_gathers: Callable[[bytes], Iterable[list[bytes]]]) -> None:
        """`all_gathers` takes this rank's message, and gives all the ranks' messages once for each collective."""
        self._rank, self._size, self._all_gathers = rank, size, all_gathers
        self._round = 0

    def combine(self, value: T, merge: Callable[[T, T], T]) -> T:
        unsent = frame(zlib.compress(msgspec.json.encode(value)))
        readers = [FrameReader() for _ in range(self._size)]
        bodies: dict[int, bytes] = {}
        while len(bodies) < self._size:
            for rank, chunk in enumerate(self._share(unsent[:_CHUNK].ljust(_CHUNK, b"\0"))):
                if rank not in bodies and (complete := readers[rank].feed(chunk)):
                    bodies[rank] = complete[0]
            unsent = unsent[_CHUNK:]
        values = (msgspec.json.decode(zlib.decompress(bodies[rank]), type=type(value)) for rank in range(self._size))
        return reduce(merge, values)

    def _share(self, chunk: bytes) -> list[bytes]:
        self._round += 1
        # The label makes an intact chunk from another rank or round count as damaged.
        labels = [struct.pack("<II", self._round, rank) for rank in range(self._size)]
        chunks: dict[int, bytes] = {}
        for messages in self._all_gathers(wrap(labels[self._rank] + chunk)):
            for rank, message in enumerate(messages):
                with suppress(ExchangeError):
                    if (body := unwrap(message)).startswith(labels[rank]):
                        chunks[rank] = body.removeprefix(labels[rank])
        if len(chunks) < self._size:
            raise ExchangeError("a message between the ranks failed its checksum on every route")
        return [chunks[rank] for rank in range(self._size)]
