"""Uses a mailbox without ever being stuck in it: a side channel may hang or die along with the job."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue

from rankproof.backends.protocol import Mailbox
from rankproof.comm.exchange import unwrap, wrap

_SECONDS_TO_WAIT = 0.1


class AsyncMailbox:
    """Errands run in order on a thread of their own. What a slow one fetches is kept for the next asker."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._errands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._fetched: dict[str, bytes] = {}
        self._idle = threading.Event()
        self._idle.set()
        self._thread = threading.Thread(target=self._work, name="courier", daemon=True)
        self._thread.start()

    def send(self, ranks: Iterable[int], topic: str, message: bytes) -> None:
        def errand() -> None:
            for rank in ranks:
                # Whatever one dead peer makes it raise, the others must still hear.
                with suppress(Exception):
                    self._mailbox.put(rank, topic, wrap(message))

        self._errands.put(errand)

    def fetch(self, topics: list[str]) -> dict[str, bytes]:
        def errand() -> None:
            for topic in topics:
                with suppress(Exception):
                    if (message := self._mailbox.take(topic)) is not None:
                        self._fetched[topic] = unwrap(message)
            self._idle.set()

        if self._idle.is_set():
            self._idle.clear()
            self._errands.put(errand)
        self._idle.wait(_SECONDS_TO_WAIT)
        return {topic: self._fetched.pop(topic) for topic in topics if topic in self._fetched}

    def close(self, seconds: float) -> None:
        """Finish the errands in hand, if that takes no longer than this."""
        self._errands.put(None)
        self._thread.join(seconds)

    def _work(self) -> None:
        while (errand := self._errands.get()) is not None:
            errand()
