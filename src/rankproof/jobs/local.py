"""A job of ranks on this machine, which leaves no process behind however it ends."""

import os
import selectors
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import psutil

from rankproof.jobs.commands import rank_commands
from rankproof.jobs.lifeline import FOLDER_VARIABLE, SOCKET_NAME

MAX_LOCAL_RANKS = 256
# A socket's whole path must fit in about 100 bytes.
_LONGEST_TEMP_PATH = 60


class LocalJob:
    """Runs `argv` once a rank. Each must call `hold_lifeline` first; `folder` is theirs to share with us."""

    def __init__(self, backend: str, ranks: int, argv: Sequence[str], environ: Mapping[str, str] | None = None) -> None:
        self.ranks = ranks
        self.ended: list[int] = []
        """The ranks whose process has gone, in the order that they went."""
        self._launch = (backend, ranks, argv)
        self._environ = dict(environ or {})
        self._children: dict[int | None, subprocess.Popen[bytes]] = {}
        self._processes: dict[int, psutil.Process] = {}
        self._selector = selectors.DefaultSelector()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            base = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rankproof-", dir=base)))
            commands = rank_commands(*self._launch, self.folder, self._environ)
            stack.callback(self._close_sockets)
            self._listener = socket.socket(socket.AF_UNIX)
            self._selector.register(self._listener, selectors.EVENT_READ)
            self._listener.bind(str(self.folder / SOCKET_NAME))
            self._listener.listen(self.ranks)
            log = stack.enter_context((self.folder / "output").open("ab"))
            self._output = stack.enter_context((self.folder / "output").open("rb"))
            stack.callback(self.stop)
            for command in commands:
                # A session of their own keeps the terminal's Ctrl-C from the ranks, so that we can end them in order.
                self._children[command.rank] = subprocess.Popen(
                    command.argv,
                    env={**command.environ, FOLDER_VARIABLE: str(self.folder)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def watch(self, seconds: float) -> None:
        """Wait up to `seconds` for a rank to arrive or end."""
        for key, _ in self._selector.select(seconds):
            if key.fileobj is self._listener:
                self._selector.register(self._listener.accept()[0], selectors.EVENT_READ)
                continue
            line = key.fileobj
            assert isinstance(line, socket.socket)
            try:
                hello = line.recv(64)
            except OSError:
                hello = b""
            if hello:
                rank, pid = map(int, hello.split())
                self._selector.modify(line, selectors.EVENT_READ, rank)
                with suppress(psutil.Error):
                    self._processes[rank] = psutil.Process(pid)
            else:
                self._selector.unregister(line)
                line.close()
                if key.data is not None:
                    self.ended.append(key.data)

    @property
    def finished(self) -> bool:
        return all(child.poll() is not None for child in self._children.values())

    def exit_status(self, rank: int, wait: float = 0) -> int | None:
        """A rank's status, negative for a signal; the launcher's, if one started it. None while it runs."""
        child = self._children.get(rank) or self._children[None]
        with suppress(subprocess.TimeoutExpired):
            child.wait(wait)
        return child.returncode

    def how_it_ended(self, rank: int) -> str:
        status = self.exit_status(rank, wait=1)
        if status is None:
            return "ended"
        if None in self._children:
            return f"ended (the launcher's exit status was {status})"
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    def is_stopped(self, rank: int) -> bool:
        with suppress(KeyError, psutil.Error):
            return self._processes[rank].status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def signal(self, rank: int, number: int) -> None:
        with suppress(KeyError, psutil.Error):
            self._processes[rank].send_signal(number)

    def new_output(self) -> list[str]:
        """The whole lines that the ranks have printed since the last call."""
        text = self._output.read()
        whole, newline, partial = text.rpartition(b"\n")
        self._output.seek(-len(partial), os.SEEK_CUR)
        return (whole + newline).decode(errors="replace").splitlines()

    def stop(self) -> None:
        running = [child for child in self._children.values() if child.poll() is None]
        doomed = set(self._processes.values())
        for child in running:
            with suppress(psutil.Error):
                doomed.update(psutil.Process(child.pid).children(recursive=True))
        # The ranks first: a launcher that sees them go removes its shared memory and reaps them.
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        for child in running:
            with suppress(subprocess.TimeoutExpired):
                child.wait(1 if None in self._children and doomed else 0)
            if child.poll() is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        deadline = time.monotonic() + 5
        while any(map(_is_alive, doomed)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _close_sockets(self) -> None:
        for key in list(self._selector.get_map().values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
