"""One rank of a job that torchrun started. The script runs in a fork, and its records go to rank 0 by the store."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import torch.distributed as dist

from rankproof.backends.torch.store import StoreMailbox, meet, open_store, own_connection
from rankproof.gradients.job.ranks import Body, ForkedRanks
from rankproof.gradients.reruns import Rerun
from rankproof.jobs.supervisor import Supervisor
from rankproof.model.report import EXIT_STATUS

_LARGEST_MESSAGE = 1 << 22
_PAUSE = 0.05
_SECONDS_TO_LEAVE = 10.0


class _RunAgain(msgspec.Struct, frozen=True):
    run: int
    plan: Rerun


_ORDERS = msgspec.msgpack.Decoder[_RunAgain | int](_RunAgain | int)


class JoinedJob:
    """What the ranks tell each other. On rank 0 it is also the source of every rank's records, in the current run."""

    _fork: ForkedRanks

    def __init__(self, rank: int, ranks: int, timeout: float, job: Supervisor) -> None:
        """Raises `JoinError` if the other ranks do not come within `timeout`."""
        self.was_interrupted = False
        self._rank, self._others, self._job = rank, range(1, ranks), job
        self._store = open_store(rank, ranks, timeout)
        self._session = meet(self._store, rank, ranks, timeout)
        self._mailbox = StoreMailbox(own_connection(self._store), self._session, rank)
        self._run = 0
        self._received = dict.fromkeys(self._others, 0)

    def start(self, run: int, body: Body) -> None:
        """Fork this rank's part in a run. All its ranks are clients of the one store."""
        self._run, self._received = run, dict.fromkeys(self._others, 0)
        ranks = {"RANK": str(self._rank), "WORLD_SIZE": str(len(self._others) + 1)}
        self._fork = ForkedRanks(self._job, run)
        self._fork.start({**os.environ, **ranks, "TORCHELASTIC_USE_AGENT_STORE": "True"}, body)

    def share_folder(self, own: Path) -> Path:
        """Rank 0's folder, where this rank can see it."""
        key = f"{self._session}/folder"
        if self._rank == 0:
            self._store.set(key, os.fsencode(own))
        theirs = Path(os.fsdecode(bytes(self._store.get(key))))
        return theirs if theirs.is_dir() else own

    def serve(self, interrupts: Callable[[], int], body_for: Callable[[Rerun, int], Body]) -> int:
        """On any rank but 0: make each run that rank 0 asks for, and return the exit status that it gives."""
        with suppress(dist.DistError):
            order = self._serve_run(interrupts)
            while isinstance(order, _RunAgain):
                self.start(order.run, body_for(order.plan, order.run))
                order = self._serve_run(interrupts)
            self._mailbox.put(0, f"left/{self._rank}", b"")
            if order is not None:
                return order
        return EXIT_STATUS["inconclusive"]

    def _serve_run(self, interrupts: Callable[[], int]) -> _RunAgain | int | None:
        """Send the current run's records. Returns rank 0's next order or exit status, or None after an interrupt."""
        self._send_records(interrupts)
        self._fork.stop()
        while not interrupts():
            if (order := self._mailbox.take(f"next/{self._run}")) is not None:
                return _ORDERS.decode(order)
            time.sleep(_PAUSE)
        return None

    def _send_records(self, interrupts: Callable[[], int]) -> None:
        sent = 0
        while self._mailbox.take(f"judging/{self._run}") is None:
            (data,) = self._fork.read()
            if interrupts() or self._fork.was_interrupted:
                self._mailbox.put(0, "interrupted", b"")  # Or rank 0 would take the script's end for a crash.
                return
            for start in range(0, len(data), _LARGEST_MESSAGE):
                self._mailbox.put(0, f"records/{self._run}/{self._rank}/{sent}", data[start : start + _LARGEST_MESSAGE])
                sent += 1
            if self._mailbox.take(f"cut/{self._run}") is not None:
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

    def run_again(self, run: int, plan: Rerun, body: Body) -> None:
        """Start a further run on every rank. `body` is this rank's part."""
        self._tell_others("next", msgspec.msgpack.encode(_RunAgain(run, plan)))
        self.start(run, body)

    def announce(self, status: int) -> None:
        """Give the others the exit status, and wait until they have it: the store may end with this process."""
        self._tell_others("next", msgspec.msgpack.encode(status))
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        with suppress(dist.DistError):
            for rank in self._others:
                while self._mailbox.take(f"left/{rank}") is None and time.monotonic() < deadline:
                    time.sleep(_PAUSE)

    def _tell_others(self, topic: str, message: bytes = b"") -> None:
        with suppress(dist.DistError):
            for rank in self._others:
                self._mailbox.put(rank, f"{topic}/{self._run}", message)

    def _take_records(self, rank: int) -> Iterator[bytes]:
        while (chunk := self._mailbox.take(f"records/{self._run}/{rank}/{self._received[rank]}")) is not None:
            self._received[rank] += 1
            yield chunk
