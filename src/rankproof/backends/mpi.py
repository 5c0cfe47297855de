"""MPI through mpi4py, over whichever MPI library is installed."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import mpi4py
from mpi4py import MPI

from rankproof.backends.forms import why_malformed
from rankproof.backends.mpi_calls import Binding, datatype
from rankproof.backends.mpi_names import RUN_LAYOUTS
from rankproof.backends.mpich_memory import unlink_own_segments
from rankproof.backends.protocol import Library, Mailbox, Request
from rankproof.cases import Case
from rankproof.launch.exchange import unwrap, wrap

_LONGEST_TOPIC = 48
_APIS = {
    "all_reduce": ("c-type",),
    "all_gather": ("v",),
    "reduce_scatter": ("v", "c-type"),
    "reduce": ("c-type",),
    "gather": ("v",),
    "scatter": ("v",),
    "all_to_all": ("v", "w"),
    "send_recv": ("send", "ssend"),
}


class MpiBackend:
    device = "host"

    def __init__(self, world: Any) -> None:
        self._groups: dict[tuple[int, ...] | None, Any] = {None: world}
        self._world = world
        self._mailbox: _MpiMailbox | None = None
        self.rank: int = world.Get_rank()
        self.size: int = world.Get_size()
        self._is_mpi_4 = _has_mpi_4_calls()
        vendor, version = MPI.get_vendor()
        self.libraries = (Library(vendor, ".".join(map(str, version))), Library("mpi4py", mpi4py.__version__))

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain", *_APIS.get(op, ()))

    def modes(self, op: str) -> tuple[str, ...]:
        return ("blocking", "non-blocking", "in-flight", "polled", "waited-twice", "persistent")

    def lacks(self, case: Case) -> str | None:
        # Decided here and not by trying: older libraries abort on a pair that they lack.
        if datatype(case) == MPI.DATATYPE_NULL:
            return "only integers have two names" if case.api == "c-type" else f"no {case.dtype}"
        if case.reduce == "avg":
            return "no avg"
        if case.dtype == "bool" and case.reduce not in (None, "land", "lor", "lxor"):
            return "only logical reductions of bool"
        if not self._is_mpi_4 and _needs_mpi_4(case):
            return "this form came with MPI 4"
        return why_malformed(case, self, has_output=not case.in_place or case.op == "scatter") or _lacks_form(case)

    def works_in_place(self, case: Case) -> bool:
        return case.in_place

    def enter_group(self, group: tuple[int, ...]) -> None:
        if group not in self._groups:
            member = self.rank in group
            key = group.index(self.rank) if member else 0
            self._groups[group] = self._world.Split(0 if member else MPI.UNDEFINED, key)

    @contextmanager
    def bind(self, requests: Sequence[Request]) -> Iterator[Callable[[], None]]:
        binding = Binding(requests, self._groups[requests[0].case.group])
        yield binding.call
        binding.free()

    def is_refusal(self, case: Case, error: Exception) -> bool:
        if isinstance(error, NotImplementedError):
            return True  # mpi4py's answer for a function that is newer than the library.
        # The standard demands every other pair that `lacks` lets through.
        declined = (MPI.ERR_OP, MPI.ERR_TYPE, MPI.ERR_UNSUPPORTED_OPERATION)
        return case.dtype == "float16" and isinstance(error, MPI.Exception) and error.Get_error_class() in declined

    def mailbox(self) -> Mailbox | None:
        if self._mailbox is None and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._mailbox = _MpiMailbox(self._world.Dup())
        return self._mailbox

    def close(self) -> None:
        if self._mailbox is not None:
            self._mailbox.close()
        for group, comm in self._groups.items():
            if group is not None and comm != MPI.COMM_NULL:
                comm.Free()

    def abort(self, status: int) -> NoReturn:
        self._world.Abort(status)
        os._exit(status)


def _has_mpi_4_calls() -> bool:
    """Open MPI 5 has them, and still reports MPI 3.1."""
    vendor, version = MPI.get_vendor()
    return bool(MPI.Get_version() >= (4, 0) or (vendor == "Open MPI" and version >= (5,)))


def _needs_mpi_4(case: Case) -> bool:
    return case.api == "plain" and case.mode != "blocking" if case.op == "send_recv" else case.mode == "persistent"


def _lacks_form(case: Case) -> str | None:
    if case.reduce is not None and not case.layouts <= RUN_LAYOUTS:
        return "MPI's own reductions take no derived datatypes"
    if case.uneven and case.api not in ("v", "w"):
        return "uneven pieces need the v form"
    if case.uneven and case.in_place and case.op == "all_to_all":
        return "all_to_all in place must receive as much as it sends"
    if case.op == "send_recv" and case.api == "plain" and case.mode == "persistent":
        return "Sendrecv has no persistent form"
    if case.op == "send_recv" and case.api != "plain" and case.in_place:
        return "only Sendrecv works in place"
    return None


def _label(topic: str) -> bytes:
    """With a checksum, as the message has: a damaged topic would leave its reader waiting."""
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
                letter = bytearray(status.Get_count(MPI.BYTE))
                self._receiving.append((match.Irecv([letter, MPI.BYTE]), letter))
            while self._receiving and self._receiving[0][0].Test():
                whole, cut = bytes(self._receiving.pop(0)[1]), len(_label(""))
                self._arrived[unwrap(whole[:cut]).rstrip()] = whole[cut:]
            return self._arrived.pop(topic.encode(), None)

    def close(self) -> None:
        with self._lock:
            MPI.Request.Waitall(self._sending)
            self._comm.Free()


def connect(name: str, timeout: float, device: str | None) -> MpiBackend:
    backend = MpiBackend(MPI.COMM_WORLD)
    if backend.libraries[0].name == "MPICH":
        MPI.COMM_WORLD.Barrier()
        unlink_own_segments()
    return backend
