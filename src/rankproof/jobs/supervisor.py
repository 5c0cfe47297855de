"""Starts processes on this machine and watches them from outside, where no hang or crash can reach.

Every command that has children uses a `Supervisor`: it starts them, turns what they do into events, and leaves no
process or temporary folder behind, however it ends. What an event means is for the caller's loop to say.
"""

import os
import resource
import selectors
import shutil
import signal
import socket
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import psutil

from rankproof.errors import UsageError
from rankproof.jobs.clock import ActiveClock
from rankproof.jobs.janitor import Janitor
from rankproof.jobs.lifeline import VARIABLE, Connection, Hello, Lifeline, encode_message
from rankproof.jobs.process import Child, describe_exit, kill_all

MAX_LOCAL_RANKS = 256

TICK = 0.05
# A socket's whole path must fit in about 100 bytes.
_LONGEST_TEMP_PATH = 60
_LONGEST_LINE = 1 << 26
# A rank takes a lifeline, two pipes and a heartbeat, and macOS allows a process only 256 descriptors by default.
_DESCRIPTORS_NEEDED = 4 * MAX_LOCAL_RANKS + 256
# A launcher that sees its ranks go removes its shared memory and reaps them.
_SECONDS_FOR_LAUNCHER = 1.0
# A child that prints without end must not keep `poll` from returning.
_MOST_READS = 64


@dataclass(frozen=True)
class Command:
    """A program to run: one rank, or a launcher of several."""

    argv: tuple[str, ...]
    environ: Mapping[str, str]
    ranks: tuple[int, ...]
    """The ranks whose lifelines to expect."""
    is_launcher: bool = False
    lingers: bool = False
    """Whether it is a launcher that may stay on after its ranks have gone, with nothing left to do."""
    shares_input: bool = False
    """Whether it reads our own standard input."""


@dataclass(frozen=True)
class Message:
    """A rank has sent this on its lifeline."""

    rank: int
    value: Any


@dataclass(frozen=True)
class Printed:
    """A child has printed this line, given with its line end, on standard output or error."""

    line: bytes
    stream: int = field(default=1, compare=False)
    """The child's descriptor: 1 or 2."""

    @property
    def text(self) -> str:
        return self.line.decode(errors="replace").rstrip("\r\n")


@dataclass(frozen=True)
class Ended:
    """A rank's process has gone. All that it sent came before."""

    rank: int


Event = Message | Printed | Ended


class Supervisor:
    """`with Supervisor() as job:` start the children, and call `poll` until they are done or too late."""

    def __init__(self) -> None:
        self.clock = ActiveClock()
        self._children: dict[Child, Command] = {}
        self._processes: dict[int, psutil.Process] = {}
        self._connections: dict[int, Connection] = {}
        self._unsent: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._ended: set[int] = set()
        self._disconnected: list[int] = []
        self._events: list[Event] = []
        self._inputs: list[int] = []

    def __enter__(self) -> Self:
        try:
            parent = tempfile.gettempdir()
        except OSError:
            parent = os.environ.get("TMPDIR", "/tmp")  # None is writable, which matters only if `folder` is used.
        self._path = Path(parent, f"rankproof-{os.urandom(6).hex()}")
        self._socket_folder = self._path if len(parent) <= _LONGEST_TEMP_PATH else Path("/tmp", self._path.name)
        _allow_descriptors(_DESCRIPTORS_NEEDED)
        self._selector = selectors.DefaultSelector()
        self._janitor = Janitor(self._path, self._socket_folder)
        return self

    def __exit__(self, *exception: object) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._janitor.dismiss)
            for folder in {self._path, self._socket_folder}:
                cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            cleanup.callback(self._close_descriptors)
            self.stop()

    @cached_property
    def folder(self) -> Path:
        """A private folder for the job's files, made on first use."""
        with self.writing():
            self._path.mkdir(0o700)
        return self._path

    @contextmanager
    def writing(self) -> Iterator[None]:
        """For the making of files in `folder`, before any work: a failure there is the user's to mend."""
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"cannot write in the temporary folder {self._path.parent} ({error.strerror}): "
                "make room there, or set TMPDIR to another"
            ) from error

    def start(self, command: Command, *, takes_input: bool = False) -> Child:
        """Run a program. Each of its ranks must call `hold_lifeline`. With `takes_input`, `write_input` feeds it."""
        with ExitStack() as theirs:
            environ, inherited = dict(command.environ), []
            if not command.is_launcher:
                inherited.append(theirs.enter_context(self._connect(*command.ranks)).fileno())
                environ[VARIABLE] = str(inherited[0])
            elif command.ranks:
                environ[VARIABLE] = self._listen(len(command.ranks))
            stdin, *outputs = self._open_streams(theirs, takes_input)
            child = Child.spawn(command.argv, environ, (0 if command.shares_input else stdin, *outputs), inherited)
        return self._adopt(child, command)

    def fork(self, rank: int, environ: Mapping[str, str], body: Callable[[Lifeline], object]) -> Child:
        """Run a function as this rank, in a copy of this process. No other supervisor may be open."""

        def run() -> None:
            self._janitor.close_pipe()
            self._close_descriptors()
            body(Lifeline(sock))

        with ExitStack() as theirs:
            sock = theirs.enter_context(self._connect(rank))
            child = Child.fork(run, environ, self._open_streams(theirs, takes_input=False))
        return self._adopt(child, Command((), environ, (rank,)))

    def poll(self, seconds: float = TICK) -> list[Event]:
        """What has happened since the last call, waiting up to `seconds` if nothing has."""
        self._read(seconds)
        for rank in set(self._disconnected) - self._ended:
            self.exit_status(rank)  # A dying process closes its descriptors in turn, and its output may be the last.
        exited = [command for child, command in self._children.items() if child.exit_status() is not None]
        # A rank may fail before it reaches its lifeline, and a launcher before it starts any.
        gone = {*self._disconnected, *(rank for command in exited for rank in command.ranks)}
        if not self._ended.issuperset(gone):
            for _ in range(_MOST_READS):
                if not self._read(0):
                    break
        # In the order in which their lifelines closed, since the first to go is the one to blame.
        for rank in [*self._disconnected, *sorted(gone)]:
            if rank in gone and rank not in self._ended:
                self._ended.add(rank)
                self._events.append(Ended(rank))
        self.clock.advance()
        events, self._events = self._events, []
        return events

    def wind_down(self, seconds: float) -> list[Event]:
        """Give the children so long to exit by themselves, and return what happens meanwhile."""
        events, deadline = [], self.clock.now + seconds
        while not self.finished and self.clock.now < deadline:
            events += self.poll(TICK / 5)
            for child, command in self._children.items():
                if command.lingers and not any(process.is_running() for process in self._processes.values()):
                    child.exit_status(TICK)  # It may have the ranks' last lines to pass on.
                    child.kill()
        return events + self.poll(0)

    def send(self, rank: int, message: object) -> None:
        """Send on a rank's lifeline. It never blocks: what a rank has not read yet, or cannot yet, goes in `poll`."""
        self._unsent[rank] += encode_message(message)
        self._flush(rank)

    def write_input(self, data: bytes) -> None:
        """Write to the children that take input, unless they have stopped reading."""
        for descriptor in self._inputs:
            with suppress(OSError):
                os.write(descriptor, data)

    @property
    def finished(self) -> bool:
        return all(child.exit_status() is not None for child in self._children)

    def exit_status(self, rank: int) -> int | None:
        """The exit status of a rank that has ended, negative for a signal. None if only its launcher knows."""
        child, command = self._child_of(rank)
        return None if command.is_launcher else child.exit_status(_SECONDS_FOR_LAUNCHER)

    def how_it_ended(self, rank: int) -> str:
        """Words that follow the rank's name, such as "was killed by SIGSEGV"."""
        child, command = self._child_of(rank)
        if (status := child.exit_status(_SECONDS_FOR_LAUNCHER)) is None:
            return "ended"
        return f"ended (the launcher's exit status was {status})" if command.is_launcher else describe_exit(status)

    def is_stopped(self, rank: int) -> bool:
        with suppress(KeyError, psutil.Error):
            return self._processes[rank].status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def memory(self, rank: int) -> int:
        """A rank's resident bytes, or 0 if it has gone."""
        with suppress(KeyError, psutil.Error):
            return self._processes[rank].memory_info().rss
        return 0

    def signal(self, rank: int, number: int) -> None:
        with suppress(KeyError, psutil.Error):
            self._processes[rank].send_signal(number)

    def stop(self) -> None:
        """Kill every process. A later `poll` gives what they had sent and printed."""
        for child in self._children:
            child.signal_group(signal.SIGCONT)  # A stopped launcher could not tidy up.
        ranks = [*self._processes.values(), *(process for child in self._children for process in child.descendants())]
        kill_all(ranks)
        for child, command in self._children.items():
            if command.is_launcher and ranks:
                child.exit_status(_SECONDS_FOR_LAUNCHER)
            child.kill()

    def _child_of(self, rank: int) -> tuple[Child, Command]:
        return next(item for item in reversed(self._children.items()) if rank in item[1].ranks)

    def _adopt(self, child: Child, command: Command) -> Child:
        self._children[child] = command
        with suppress(psutil.Error):
            self._janitor.add(process := psutil.Process(child.pid))
            if not command.is_launcher:
                self._processes[command.ranks[0]] = process
        return child

    def _open_streams(self, theirs: ExitStack, takes_input: bool) -> list[int]:
        """A child's descriptors 0 to 2. Output goes by pipes, so that no full disk or closed terminal can fail it."""
        if takes_input:
            stdin, writer = os.pipe()
            os.set_blocking(writer, False)
            self._inputs.append(writer)
        else:
            stdin = os.open(os.devnull, os.O_RDONLY)
        streams = [stdin]
        for stream in (1, 2):
            reader, writer = os.pipe()
            self._selector.register(
                reader, selectors.EVENT_READ, partial(self._read_output, reader, stream, bytearray())
            )
            streams.append(writer)
        for descriptor in streams:
            theirs.callback(os.close, descriptor)
        return streams

    def _connect(self, rank: int) -> socket.socket:
        """Make a rank's lifeline, and return the rank's end."""
        ours, theirs = socket.socketpair()
        self._connections[rank] = self._watch(ours)
        return theirs

    def _listen(self, ranks: int) -> str:
        """The path at which a launcher's ranks connect, since they inherit no descriptor."""
        listener, path = socket.socket(socket.AF_UNIX), str(self._socket_folder / "lifeline")
        self._selector.register(listener, selectors.EVENT_READ, lambda: self._watch(listener.accept()[0]))
        with self.writing():
            if self._socket_folder != self.folder:
                self._socket_folder.mkdir(0o700)
            listener.bind(path)
        listener.listen(ranks)
        return path

    def _watch(self, sock: socket.socket) -> Connection:
        sock.setblocking(False)
        connection = Connection(sock)
        self._selector.register(sock, selectors.EVENT_READ, partial(self._serve_lifeline, connection))
        return connection

    def _read(self, seconds: float) -> bool:
        """Serve the descriptors that are ready, and return whether any was."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            key.data()
        return bool(ready)

    def _flush(self, rank: int) -> None:
        """Send what the rank's socket has room for, and have the selector tell when there is more."""
        connection, unsent = self._connections.get(rank), self._unsent[rank]
        if connection is None or connection.socket.fileno() < 0 or not unsent:
            return
        try:
            del unsent[: connection.socket.send(unsent)]
        except BlockingIOError:
            pass
        except OSError:
            unsent.clear()  # It has gone, which reading will show.
        events = selectors.EVENT_READ | selectors.EVENT_WRITE if unsent else selectors.EVENT_READ
        self._selector.modify(connection.socket, events, self._selector.get_key(connection.socket).data)

    def _serve_lifeline(self, connection: Connection) -> None:
        rank = next((rank for rank, known in self._connections.items() if known is connection), None)
        if (messages := connection.read()) is None:
            self._selector.unregister(connection.socket)
            connection.socket.close()
            if rank is not None:
                self._disconnected.append(rank)
            return
        for message in messages:
            if isinstance(message, Hello):
                self._greet(message, connection)
                rank = message.rank
            elif rank is not None:
                self._events.append(Message(rank, message))
        if rank is not None:
            self._flush(rank)

    def _greet(self, hello: Hello, connection: Connection) -> None:
        self._connections[hello.rank] = connection
        with suppress(psutil.Error):
            self._processes[hello.rank] = psutil.Process(hello.pid)
            self._janitor.add(self._processes[hello.rank])

    def _read_output(self, descriptor: int, stream: int, unfinished: bytearray) -> None:
        """`unfinished` holds the start of a line. A carriage return ends one too, as a progress bar's."""
        data = os.read(descriptor, 1 << 16)
        unfinished += data
        if not data:
            self._selector.unregister(descriptor)
            os.close(descriptor)
        if not data or len(unfinished) > _LONGEST_LINE:
            whole = len(unfinished)
        else:
            start = len(unfinished) - len(data)
            whole = max(unfinished.rfind(b"\n", start), unfinished.rfind(b"\r", start)) + 1
        self._events += [Printed(line, stream) for line in bytes(unfinished[:whole]).splitlines(keepends=True)]
        del unfinished[:whole]

    def _close_descriptors(self) -> None:
        """Close our ends without unregistering them, since a fork shares its parent's epoll."""
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
            else:
                os.close(key.fd)
        for descriptor in self._inputs:
            os.close(descriptor)
        self._selector.close()


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (count if hard == resource.RLIM_INFINITY else min(count, hard), hard)
        )
