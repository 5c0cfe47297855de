"""A rank's connection to its supervisor. It carries their messages, and when either dies the other knows.

Messages are pickles, which is safe here: both ends are ours, and only this user can reach the socket.
"""

import os
import pickle
import signal
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from rankproof.comm.framing import FrameReader, frame
from rankproof.jobs.launchers import find_launcher

VARIABLE = "RANKPROOF_LIFELINE"
"""The number of an inherited socket; or, for the ranks of a launcher, the path of one to connect to."""

_LARGEST_READ = 1 << 20


@dataclass(frozen=True)
class Hello:
    """The first message of a rank that a launcher started, which the supervisor could not otherwise tell apart."""

    rank: int
    pid: int


def encode_message(message: object) -> bytes:
    return frame(pickle.dumps(message))


class Connection:
    """One end of a lifeline. Any thread may send."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._reader = FrameReader()
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """Send, and wait until it has left. A peer that has gone is noticed by reading, so it is no error here."""
        data = encode_message(message)
        with self._sending, suppress(OSError):
            self.socket.sendall(data)

    def read(self) -> list[Any] | None:
        """Read once, and return the messages that this completes. None if the other end has closed."""
        try:
            data = self.socket.recv(_LARGEST_READ)
        except BlockingIOError:
            return []
        except OSError:
            return None
        return [pickle.loads(body) for body in self._reader.feed(data)] if data else None


class Lifeline:
    """The rank's end. When the supervisor has gone, it kills this process."""

    def __init__(self, sock: socket.socket) -> None:
        sock.set_inheritable(False)
        self._connection = Connection(sock)
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._listen, name="lifeline", daemon=True).start()

    def send(self, message: object) -> None:
        self._connection.send(message)

    def receive(self) -> Any:
        """Wait for the supervisor's next message."""
        return self._inbox.get()

    @property
    def has_message(self) -> bool:
        return not self._inbox.empty()

    def _listen(self) -> None:
        try:
            while (messages := self._connection.read()) is not None:
                for message in messages:
                    self._inbox.put(message)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)


def hold_lifeline() -> Lifeline:
    """Call first in a program that a `Supervisor` started."""
    address = os.environ.pop(VARIABLE)
    if address.isdecimal():
        return Lifeline(socket.socket(fileno=int(address)))
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(address)
    lifeline = Lifeline(sock)
    lifeline.send(Hello(own_rank(), os.getpid()))
    return lifeline


def own_rank() -> int:
    """The rank of a process that a back end's local commands started."""
    launcher = find_launcher()
    assert launcher is not None
    return launcher.rank
