"""One rank of an MPI job: its communicators and its side channel."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import mpi4py
import numpy as np

from rankproof.backends.mpi.calls import Binding
from rankproof.backends.mpi.capabilities import MpiCapabilities
from rankproof.backends.mpi.library import MPI, start_mpi
from rankproof.backends.mpi.names import DATATYPES
from rankproof.backends.mpi.shared_memory import unlink_own_segments
from rankproof.backends.protocol import Backend, Repeatable, Request, in_library
from rankproof.comm.framing import unwrap, wrap
from rankproof.comm.mailbox import Mailbox
from rankproof.errors import UsageError
from rankproof.jobs.joining import JoinError, host_name
from rankproof.model.cases import Array, Case
from rankproof.model.sweep import Library

_LONGEST_TOPIC = 48
# MPI libraries connect a pair of ranks at its first message, which adds up to seconds only in a large job.
_RANKS_THAT_CONNECT_AT_ONCE = 64


class MpiBackend(MpiCapabilities, Backend):
    abort_ends_all = True

    def __init__(self, world: Any) -> None:
        """`close` frees `world`, unless it is COMM_WORLD."""
        datatypes = {name for name in DATATYPES if getattr(MPI, name, MPI.DATATYPE_NULL) != MPI.DATATYPE_NULL}
        super().__init__(world.Get_size(), datatypes=datatypes, is_mpi_4=_has_mpi_4_calls())
        self._groups: dict[tuple[int, ...] | None, Any] = {None: world}
        self._world = world
        self._mailbox: _MpiMailbox | None = None
        self.rank: int = world.Get_rank()
        self.connects_lazily = self.size > _RANKS_THAT_CONNECT_AT_ONCE
        vendor, version = MPI.get_vendor()
        self.libraries = (Library(vendor, ".".join(map(str, version))), Library("mpi4py", mpi4py.__version__))

    def enter_group(self, group: tuple[int, ...]) -> None:
        if group not in self._groups:
            member = self.rank in group
            key = group.index(self.rank) if member else 0
            with in_library:
                self._groups[group] = self._world.Split(0 if member else MPI.UNDEFINED, key)

    def release_groups(self) -> None:
        for group, comm in self._groups.items():
            if group is not None and comm != MPI.COMM_NULL:
                with in_library:
                    comm.Free()
        self._groups = {None: self._world}

    @contextmanager
    def bind(self, requests: Sequence[Request]) -> Iterator[Callable[[], None]]:
        binding = Binding(requests, self._groups[requests[0].case.group])
        yield binding.call
        binding.free()

    @contextmanager
    def bind_repeatable(self, request: Request) -> Iterator[Repeatable]:
        binding = Binding([request], self._groups[request.case.group])
        yield Repeatable(binding.bare_call)
        binding.free()

    def bind_barrier(self, group: tuple[int, ...] | None) -> AbstractContextManager[Callable[[], None]]:
        return nullcontext(self._groups[group].Barrier)

    def is_refusal(self, case: Case, error: Exception) -> bool:
        if isinstance(error, NotImplementedError):
            return True  # mpi4py's answer for a function that is newer than the library.
        # The standard demands every other pair that `why_unsupported` lets through.
        declined = (MPI.ERR_OP, MPI.ERR_TYPE, MPI.ERR_UNSUPPORTED_OPERATION)
        return case.dtype == "float16" and isinstance(error, MPI.Exception) and error.Get_error_class() in declined

    def make_progress(self) -> None:
        self._world.Iprobe()

    def mailbox(self) -> Mailbox | None:
        if self._mailbox is None and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._mailbox = _MpiMailbox(self._world.Dup())
        return self._mailbox

    def close(self) -> None:
        if self._mailbox is not None:
            self._mailbox.close()
        self.release_groups()
        if self._world != MPI.COMM_WORLD:
            self._world.Free()

    def abort(self, status: int) -> NoReturn:
        self._world.Abort(status)
        os._exit(status)


def _has_mpi_4_calls() -> bool:
    """Whether the library has persistent collectives and Isendrecv. Open MPI 5 has, and still reports MPI 3.1."""
    vendor, version = MPI.get_vendor()
    return bool(MPI.Get_version() >= (4, 0) or (vendor == "Open MPI" and version >= (5,)))


def _label(topic: str) -> bytes:
    """A topic with a checksum, as the message has: a damaged topic would leave its reader waiting."""
    return wrap(topic.encode().ljust(_LONGEST_TOPIC))


class _MpiMailbox:
    """Point-to-point bytes on a communicator of its own, so that a broken collective cannot touch them."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._lock = threading.Lock()
        self._sending: list[Any] = []
        self._receiving: list[tuple[Any, bytearray]] = []
        self._arrived: dict[bytes, bytes] = {}

    def put(self, to: int, topic: str, message: bytes) -> None:
        with self._lock:
            self._sending.append(self._comm.Isend([_label(topic) + message, MPI.BYTE], to))

    def take(self, topic: str) -> bytes | None:
        with self._lock:
            self._sending = [request for request in self._sending if not request.Test()]
            status = MPI.Status()
            while (match := self._comm.Improbe(status=status)) is not None:
                received = bytearray(status.Get_count(MPI.BYTE))
                self._receiving.append((match.Irecv([received, MPI.BYTE]), received))
            while self._receiving and self._receiving[0][0].Test():
                whole, cut = bytes(self._receiving.pop(0)[1]), len(_label(""))
                self._arrived[unwrap(whole[:cut]).rstrip()] = whole[cut:]
            return self._arrived.pop(topic.encode(), None)

    def close(self) -> None:
        with self._lock:
            MPI.Request.Waitall(self._sending)
            self._comm.Free()


def connect(name: str, timeout: float, device: str | None, arrival: float | None = None) -> MpiBackend:
    start_mpi()
    backend = MpiBackend(MPI.COMM_WORLD)
    if backend.libraries[0].name == "MPICH":
        MPI.COMM_WORLD.Barrier()
        unlink_own_segments()
    return backend


def adopt(group: Any, timeout: float, device: str | None, arrival: float) -> tuple[str, MpiBackend]:
    """A back end on a duplicate of the program's communicator, where our messages cannot match its receives."""
    comm = MPI.COMM_WORLD if group is None else group
    duplicate, request = comm.Idup()
    deadline = time.monotonic() + arrival
    while not request.Test():
        if time.monotonic() > deadline:
            missing = [1 - comm.rank] if comm.size == 2 else []
            raise JoinError({comm.rank: host_name()}, missing, comm.size, arrival)
        time.sleep(0.001)
    return "mpi", MpiBackend(duplicate)


def all_gather_over(comm: Any) -> tuple[int, int, Callable[[Array], Array]] | None:
    """This rank, the size and an all_gather of bytes. None if this is no communicator."""
    if not isinstance(comm, MPI.Comm):
        return None
    if not comm or comm.Is_inter():
        raise UsageError(
            "group must be a communicator that this rank belongs to, not COMM_NULL or an intercommunicator"
        )

    def all_gather(sent: Array) -> Array:
        received = np.zeros(comm.size * sent.size, np.uint8)
        comm.Allgather(sent, received)
        return received

    return comm.rank, comm.size, all_gather
