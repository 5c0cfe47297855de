"""Mailboxes: the side channels by which ranks talk without using the calls under test."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

from rankproof.comm.framing import unwrap, wrap

_SECONDS_TO_WAIT = 0.1


class Mailbox(Protocol):
    """Small messages between ranks, by topic. Any thread may use it."""

    def put(self, to: int, topic: str, message: bytes) -> None:
        """Leave a message without waiting for its reader."""

    def take(self, topic: str) -> bytes | None:
        """A message left for this rank, or None if there is none yet."""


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


class AsyncMailbox:
    """Uses a mailbox without ever blocking in it, since a side channel may hang or die along with the job.

    Requests run in order on a thread of their own. What a slow one fetches is kept for the next caller.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._requests: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._fetched: dict[str, bytes] = {}
        self._idle = threading.Event()
        self._idle.set()
        self._thread = threading.Thread(target=self._work, name="mailbox", daemon=True)
        self._thread.start()

    def send(self, ranks: Iterable[int], topic: str, message: bytes) -> None:
        def request() -> None:
            for rank in ranks:
                # Whatever one dead peer makes it raise, the others must still hear.
                with suppress(Exception):
                    self._mailbox.put(rank, topic, wrap(message))

        self._requests.put(request)

    def fetch(self, topics: list[str]) -> dict[str, bytes]:
        """The messages that have come on these topics."""

        def request() -> None:
            for topic in topics:
                with suppress(Exception):
                    if (message := self._mailbox.take(topic)) is not None:
                        self._fetched[topic] = unwrap(message)
            self._idle.set()

        if self._idle.is_set():
            self._idle.clear()
            self._requests.put(request)
        self._idle.wait(_SECONDS_TO_WAIT)
        return {topic: self._fetched.pop(topic) for topic in topics if topic in self._fetched}

    def close(self, seconds: float) -> None:
        """Finish the requests in hand, if that takes no longer than this."""
        self._requests.put(None)
        self._thread.join(seconds)

    def _work(self) -> None:
        while (request := self._requests.get()) is not None:
            request()
