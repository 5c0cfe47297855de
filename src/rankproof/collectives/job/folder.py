"""The files through which ranks that we launched, and the process that supervises them, keep each other informed."""

import pickle
from mmap import mmap
from pathlib import Path
from typing import Any

from rankproof.collectives.run.heartbeat import PULSE_BYTES, Heartbeat
from rankproof.comm.exchange import FolderMailbox

SUPERVISOR = -1


class JobFolder:
    """Pickles are safe here: the folder is private to this user and holds only what this job wrote."""

    def __init__(self, path: Path, rank: int) -> None:
        self._path = path
        self._stop = path / "stop"
        self.mailbox = FolderMailbox(path, rank)

    def send(self, to: int, topic: str, value: object) -> None:
        self.mailbox.put(to, topic, pickle.dumps(value))

    def receive(self, topic: str) -> Any:
        """The latest value of this topic, or None if there is nothing new."""
        message = self.mailbox.take(topic)
        return None if message is None else pickle.loads(message)

    def open_pulse(self, rank: int) -> Heartbeat:
        with (self._path / f"pulse-{rank}").open("a+b") as file:
            file.truncate(PULSE_BYTES)
            return Heartbeat(mmap(file.fileno(), PULSE_BYTES))

    def ask_to_stop(self) -> None:
        self._stop.touch()

    def asked_to_stop(self) -> bool:
        return self._stop.exists()
