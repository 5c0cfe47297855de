"""MPI through mpi4py, over whichever MPI library is installed."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import mpi4py
from mpi4py import MPI

from rankproof.backends.protocol import Library, Mailbox, Request, View, neighbours
from rankproof.cases import DTYPES, Case

_TYPES = {name: f"{name.upper()}_T" for name in DTYPES if "int" in name} | {
    "float16": "FLOAT16_T",
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "bool": "C_BOOL",
    "complex64": "C_FLOAT_COMPLEX",
    "complex128": "C_DOUBLE_COMPLEX",
}
_CALLS = {
    "all_reduce": "Allreduce",
    "all_gather": "Allgather",
    "reduce_scatter": "Reduce_scatter_block",
    "broadcast": "Bcast",
    "reduce": "Reduce",
    "gather": "Gather",
    "scatter": "Scatter",
    "all_to_all": "Alltoall",
    "send_recv": "Sendrecv",
}


def _datatype(dtype: str) -> Any:
    return getattr(MPI, _TYPES.get(dtype, "DATATYPE_NULL"), MPI.DATATYPE_NULL)


class MpiBackend:
    device = "host"

    def __init__(self, world: Any) -> None:
        self._groups: dict[tuple[int, ...] | None, Any] = {None: world}
        self._world = world
        self._mailbox: _MpiMailbox | None = None
        self.rank: int = world.Get_rank()
        self.size: int = world.Get_size()
        vendor, version = MPI.get_vendor()
        self.libraries = (Library(vendor, ".".join(map(str, version))), Library("mpi4py", mpi4py.__version__))

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain",)

    def modes(self, op: str) -> tuple[str, ...]:
        return ("blocking",)

    def lacks(self, case: Case) -> str | None:
        # Decided here and not by trying: older libraries abort on a pair that they lack.
        if _datatype(case.dtype) == MPI.DATATYPE_NULL:
            return f"no {case.dtype}"
        if case.reduce == "avg":
            return "no avg"
        if case.dtype == "bool" and case.reduce not in (None, "land", "lor", "lxor"):
            return "only logical reductions of bool"
        return None

    def works_in_place(self, case: Case) -> bool:
        return case.in_place

    def enter_group(self, group: tuple[int, ...]) -> None:
        if group not in self._groups:
            member = self.rank in group
            key = group.index(self.rank) if member else 0
            self._groups[group] = self._world.Split(0 if member else MPI.UNDEFINED, key)

    @contextmanager
    def bind(self, requests: Sequence[Request]) -> Iterator[Callable[[], None]]:
        (request,) = requests
        case = request.case
        comm = self._groups[case.group]
        call = getattr(comm, _CALLS[case.op])
        source = _buffer(request.source, comm.size if request.send_counts else 1)
        target = _buffer(request.target, comm.size if request.receive_counts else 1)
        if case.op == "broadcast":
            yield partial(call, source or target, case.root)
        elif case.op == "send_recv":
            to, origin = neighbours(case, comm.rank, comm.size)
            yield partial(call, source, to, 0, target, origin, 0)
        else:
            operation = [getattr(MPI, case.reduce.upper())] if case.reduce else []
            root = [case.root] if case.op in ("reduce", "gather", "scatter") else []
            yield partial(call, source, target, *operation, *root)

    def is_refusal(self, case: Case, error: Exception) -> bool:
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


def _buffer(view: View | None, pieces: int) -> list[Any] | None:
    if view is None:
        return None
    return [view.arena[view.at : view.at + view.span], view.count // pieces, _datatype(view.dtype.name)]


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
            self._sending.append(self._comm.Isend([topic.encode() + b"\0" + message, MPI.BYTE], to))

    def take(self, topic: str) -> bytes | None:
        with self._lock:
            self._sending = [request for request in self._sending if not request.Test()]
            status = MPI.Status()
            while (match := self._comm.Improbe(status=status)) is not None:
                letter = bytearray(status.Get_count(MPI.BYTE))
                self._receiving.append((match.Irecv([letter, MPI.BYTE]), letter))
            while self._receiving and self._receiving[0][0].Test():
                name, _, message = bytes(self._receiving.pop(0)[1]).partition(b"\0")
                self._arrived[name] = message
            return self._arrived.pop(topic.encode(), None)

    def close(self) -> None:
        with self._lock:
            MPI.Request.Waitall(self._sending)
            self._comm.Free()


def connect(name: str, timeout: float, device: str | None) -> MpiBackend:
    return MpiBackend(MPI.COMM_WORLD)
