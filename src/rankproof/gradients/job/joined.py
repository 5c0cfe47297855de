"""One rank of a job that torchrun started. The script runs in a fork, and its records go to rank 0 by the store."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from rankproof.backends.torch.store import StoreMailbox, meet, open_store
from rankproof.gradients.job.ranks import ForkedRanks
from rankproof.model.report import EXIT_STATUS

_LARGEST_MESSAGE = 1 << 22
_PAUSE = 0.05
_SECONDS_TO_LEAVE = 10.0


class JoinedJob:
    """What the ranks tell each other. On rank 0 it is also the source of every rank's records."""

    def __init__(self, rank: int, ranks: int, timeout: float, fork: ForkedRanks) -> None:
        """Raises `JoinError` if the other ranks do not come within `timeout`."""
        self.was_interrupted = False
        self._rank, self._others, self._fork = rank, range(1, ranks), fork
        self._store = open_store(rank, ranks, timeout)
        self._session = meet(self._store, rank, ranks, timeout)
        self._mailbox = StoreMailbox(self._store, self._session, rank)
        self._received = dict.fromkeys(self._others, 0)

    @property
    def script_variables(self) -> dict[str, str]:
        """The script's environment, in which all its ranks are clients of the one store."""
        ranks = {"RANK": str(self._rank), "WORLD_SIZE": str(len(self._others) + 1)}
        return {**os.environ, **ranks, "TORCHELASTIC_USE_AGENT_STORE": "True"}

    def share_folder(self, own: Path) -> Path:
        """Rank 0's folder, where this rank can see it."""
        key = f"{self._session}/folder"
        if self._rank == 0:
            self._store.set(key, os.fsencode(own))
        theirs = Path(os.fsdecode(bytes(self._store.get(key))))
        return theirs if theirs.is_dir() else own

    def serve(self, interrupts: Callable[[], int]) -> int:
        """On any rank but 0: send this rank's records, and return the exit status that rank 0 gives."""
        with suppress(dist.DistError):
            self._send_records(interrupts)
            self._fork.stop()
            while (status := self._mailbox.take("status")) is None and not interrupts():
                time.sleep(4 * _PAUSE)
            self._mailbox.put(0, f"left/{self._rank}", b"")
            if status is not None:
                return int(status)
        return EXIT_STATUS["inconclusive"]

    def _send_records(self, interrupts: Callable[[], int]) -> None:
        sent = 0
        while self._mailbox.take("judging") is None:
            (data,) = self._fork.read()
            if interrupts() or self._fork.was_interrupted:
                self._mailbox.put(0, "interrupted", b"")  # Or rank 0 would take the script's end for a crash.
                return
            for start in range(0, len(data), _LARGEST_MESSAGE):
                self._mailbox.put(0, f"records/{self._rank}/{sent}", data[start : start + _LARGEST_MESSAGE])
                sent += 1
            if self._mailbox.take("cut") is not None:
                self._fork.wrap_up()
            time.sleep(_PAUSE)

    # The rest is for rank 0.

    def read(self) -> list[bytes]:
        records = [*self._fork.read(), *(b"".join(self._take_records(rank)) for rank in self._others)]
        self.was_interrupted |= self._fork.was_interrupted or self._mailbox.take("interrupted") is not None
        return records

    def wrap_up(self) -> None:
        self._fork.wrap_up()
        self._tell_others("cut")

    def stop(self) -> None:
        """End the script on every rank."""
        self._tell_others("judging")
        self._fork.stop()

    def announce(self, status: int) -> None:
        """Give the others the exit status, and wait until they have it: the store may end with this process."""
        self._tell_others("status", str(status))
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        with suppress(dist.DistError):
            for rank in self._others:
                while self._mailbox.take(f"left/{rank}") is None and time.monotonic() < deadline:
                    time.sleep(_PAUSE)

    def _tell_others(self, topic: str, message: str = "") -> None:
        with suppress(dist.DistError):
            for rank in self._others:
                self._mailbox.put(rank, topic, message.encode())

    def _take_records(self, rank: int) -> Iterator[bytes]:
        while (chunk := self._mailbox.take(f"records/{rank}/{self._received[rank]}")) is not None:
            self._received[rank] += 1
            yield chunk
