"""One rank of a job that torchrun started. The script runs in a fork, and its records go to rank 0 by the store."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from rankproof.backends.torch.store import meet, open_store
from rankproof.gradients.job.forks import Fork
from rankproof.model.report import EXIT_STATUS

_CHUNK = 1 << 22
_PAUSE = 0.05


class Link:
    def __init__(self, rank: int, ranks: int, timeout: float) -> None:
        """Raises `JoinError` if the other ranks do not come within `timeout`."""
        self.rank, self.ranks = rank, ranks
        store = open_store(rank, ranks, timeout)
        self.store = dist.PrefixStore(meet(store, rank, ranks, timeout), store)
        self.environ = {**os.environ, "TORCHELASTIC_USE_AGENT_STORE": "True"}
        """The script's ranks are all clients of the one store."""

    def share_folder(self, own: Path) -> Path:
        """Rank 0's folder, where this rank can see it."""
        if self.rank == 0:
            self.store.set("folder", str(own))
        theirs = Path(self.store.get("folder").decode())
        return theirs if theirs.is_dir() else own

    def serve(self, fork: Fork, interrupted: Callable[[], int]) -> int:
        """Sends this rank's records until rank 0 gives the exit status."""
        sent, cut = 0, False
        with suppress(dist.DistError):
            while not interrupted():
                data = fork.read()
                for start in range(0, len(data), _CHUNK):
                    self.store.set(f"records/{self.rank}/{sent}", data[start : start + _CHUNK])
                    sent += 1
                if not cut and self.store.check(["cut"]):
                    cut = True
                    fork.cut()
                if self.store.check(["judging"]):
                    fork.close()
                    while not self.store.check(["status"]) and not interrupted():
                        time.sleep(4 * _PAUSE)
                    status = EXIT_STATUS["inconclusive"] if interrupted() else int(self.store.get("status"))
                    self.store.add("left", 1)
                    return status
                time.sleep(_PAUSE)
        return EXIT_STATUS["inconclusive"]

    def release(self) -> None:
        self.store.set("judging", "1")

    def announce(self, status: int) -> None:
        with suppress(dist.DistError):
            self.store.set("status", str(status))
            deadline = time.monotonic() + 10
            while self.store.add("left", 0) < self.ranks - 1 and time.monotonic() < deadline:
                time.sleep(_PAUSE)


class RemoteRank:
    def __init__(self, link: Link, rank: int) -> None:
        self._store, self._rank, self._read = link.store, rank, 0

    def read(self) -> bytes:
        chunks = []
        while self._store.check([key := f"records/{self._rank}/{self._read}"]):
            chunks.append(self._store.get(key))
            self._store.delete_key(key)
            self._read += 1
        return b"".join(chunks)

    def cut(self) -> None:
        self._store.set("cut", "1")
