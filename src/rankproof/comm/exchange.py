"""Merges one value a rank into one that every rank holds, over a transport that may itself be broken."""

import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from functools import reduce
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
import numpy as np

from rankproof.backends.protocol import Backend, Mailbox, Request, View
from rankproof.errors import RankproofError
from rankproof.model.cases import DTYPES, Case

T = TypeVar("T")

_COPIES = 3
_FAN_IN = 8
_FRAME = 256
_ROUTES = (("all_gather", "uint8", None), ("all_reduce", "int32", "sum"), ("all_reduce", "uint8", "max"))


class ExchangeError(RankproofError):
    """A message between ranks arrived with no copy intact."""


class Exchange(Protocol):
    def combine(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Every rank calls this with a dataclass of one type, and gets the same merged value."""


def wrap(body: bytes) -> bytes:
    """Several copies, each with its checksum."""
    return (struct.pack("<I", zlib.crc32(body, 1)) + body) * _COPIES


def unwrap(message: bytes) -> bytes:
    length = len(message) // _COPIES
    copies = [message[number * length : (number + 1) * length] for number in range(_COPIES)]
    for copy in copies:
        if _is_intact(copy):
            return copy[4:]
    a, b, c = (np.frombuffer(copy, np.uint8) for copy in copies)
    if _is_intact(voted := bytes(a & b | a & c | b & c)):
        return voted[4:]
    raise ExchangeError("a message between the ranks failed its checksum")


def _is_intact(copy: bytes) -> bool:
    return copy[:4] == struct.pack("<I", zlib.crc32(copy[4:], 1))


class FolderMailbox:
    """Messages as files, for ranks that we started on this machine."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = folder
        self._rank = rank

    def put(self, to: int, topic: str, message: bytes) -> None:
        draft = f"{self._folder}/draft-{self._rank}-{topic}"
        with open(draft, "wb") as file:
            file.write(message)
        os.replace(draft, f"{self._folder}/to-{to}-{topic}")

    def take(self, topic: str) -> bytes | None:
        # Renamed first, so that a newer message of the same topic is never deleted unread.
        taken = Path(f"{self._folder}/taken-{self._rank}-{topic}")
        try:
            os.replace(f"{self._folder}/to-{self._rank}-{topic}", taken)
        except FileNotFoundError:
            return None
        message = taken.read_bytes()
        taken.unlink()
        return message


class TreeExchange:
    """Up a tree and down again, so that no rank receives more than a few messages however many ranks there are."""

    def __init__(self, mailbox: Mailbox, rank: int, size: int) -> None:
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
        """Waits without limit: the caller's watchdog bounds it."""
        pause = 20e-6
        while (message := self._mailbox.take(topic)) is None:
            time.sleep(pause)
            pause = min(pause * 1.5, 0.005)
        self.bytes_received += len(message)
        return unwrap(message)


class InBandExchange:
    """For libraries with no side channel: each small frame goes by three collectives, and any intact copy serves."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._round = 0

    def combine(self, value: T, merge: Callable[[T, T], T]) -> T:
        body = zlib.compress(msgspec.json.encode(value))
        rest = struct.pack("<I", len(body)) + body
        bodies = [b""] * self._backend.size
        while not all(each and len(each) >= 4 + struct.unpack_from("<I", each)[0] for each in bodies):
            frames = self._share(rest[:_FRAME].ljust(_FRAME, b"\0"))
            bodies = [so_far + frame for so_far, frame in zip(bodies, frames, strict=True)]
            rest = rest[_FRAME:]
        return reduce(merge, (msgspec.json.decode(zlib.decompress(each[4:]), type=type(value)) for each in bodies))

    def _share(self, frame: bytes) -> list[bytes]:
        self._round += 1
        # The label makes an intact frame from another rank or round count as damaged.
        labels = [struct.pack("<II", self._round, rank) for rank in range(self._backend.size)]
        frames: dict[int, bytes] = {}
        for copies in self._by_every_route(wrap(labels[self._backend.rank] + frame)):
            for rank, copy in enumerate(copies):
                try:
                    body = unwrap(copy.tobytes())
                except ExchangeError:
                    continue
                if body.startswith(labels[rank]):
                    frames[rank] = body[8:]
        if len(frames) < len(labels):
            raise ExchangeError("a message between the ranks failed its checksum on every route")
        return [frames[rank] for rank in range(len(labels))]

    def _by_every_route(self, message: bytes) -> Iterator[np.ndarray]:
        backend = self._backend
        for op, name, reduction in _ROUTES:
            dtype = DTYPES[name]
            rows = np.zeros((backend.size, len(message)), np.uint8)
            rows[backend.rank] = np.frombuffer(message, np.uint8)
            sent = (rows if reduction else rows[backend.rank]).flatten()
            case = Case(op, name, sent.size // dtype.size, reduction)
            received = sent if backend.works_in_place(case) else np.zeros(rows.size, np.uint8)
            views = (View(array, 0, dtype, (array.size // dtype.size,), (1,)) for array in (sent, received))
            pieces = () if reduction else [len(message)] * backend.size
            with backend.bind([Request(case, next(views), next(views), (), pieces)]) as call:
                call()
            yield received.reshape(rows.shape)


def open_exchange(backend: Backend, mailbox: Mailbox | None) -> Exchange:
    return InBandExchange(backend) if mailbox is None else TreeExchange(mailbox, backend.rank, backend.size)
