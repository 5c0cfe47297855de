"""Turns requests into MPI's calls, in each of their forms. Layouts with gaps become derived datatypes."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

from rankproof.backends.mpi.library import MPI
from rankproof.backends.mpi.names import RUN_LAYOUTS, function_name, in_mode, type_name
from rankproof.backends.protocol import LibraryError, Request, View, in_library, sends_first
from rankproof.model.cases import ONE_WAY_API, ROOTED_OPS, Case
from rankproof.model.meaning import neighbours


def datatype(case: Case) -> Any:
    return getattr(MPI, type_name(case), MPI.DATATYPE_NULL)


class Binding:
    """The calls of some requests, with the datatypes and persistent handles that they need."""

    def __init__(self, requests: Sequence[Request], comm: Any) -> None:
        self._case, self._comm = requests[0].case, comm
        self._made: list[Any] = []
        self._starts = [start for request in requests for start in self._prepare(request)]
        with in_library:
            self._persistent = [start() for start in self._starts] if self._case.mode == "persistent" else []

    def call(self) -> None:
        mode = self._case.mode
        try:  # As `with in_library`, which would add a tenth to the time of a small call.
            if mode == "persistent":
                MPI.Prequest.Startall(self._persistent)
                MPI.Request.Waitall(self._persistent)
                return
            pending = [start() for start in self._starts]
            if mode == "polled":
                while not MPI.Request.Testall(pending):
                    os.sched_yield()
            elif mode != "blocking":
                # The last is waited for first, so that no call may count on being finished in order.
                for request in pending[::-1] * (2 if mode == "waited-twice" else 1):
                    request.Wait()
        except Exception as error:
            raise LibraryError(error) from error

    @property
    def bare_call(self) -> Callable[[], object]:
        """`call`; or mpi4py's function with nothing of ours around it, if that is all that `call` runs."""
        return self._starts[0] if len(self._starts) == 1 and self._case.mode == "blocking" else self.call

    def free(self) -> None:
        # MPI lets a finished send wait in its sender's queue until the next call, and ours may be a long way off.
        may_linger = self._case.mode != "blocking" or not self._case.layouts <= RUN_LAYOUTS
        with in_library:
            if may_linger:
                self._comm.Barrier()
            for handle in (*self._persistent, *self._made):
                handle.Free()

    def _prepare(self, request: Request) -> list[Callable[[], Any]]:
        case, comm = self._case, self._comm
        function = getattr(comm, function_name(case))
        # Reduce_scatter takes its counts as an argument of their own.
        counts_apart = case.op == "reduce_scatter" and case.api == "v"
        source = self._message(request.source, () if counts_apart else request.send_counts)
        target = self._message(request.target, request.receive_counts)
        shared = case.in_place and source is not None and target is not None
        if case.op == "send_recv":
            to, origin = neighbours(case, comm.rank, comm.size)
            if case.api == "plain":
                rest = (origin, 0) if shared else (target, origin, 0)
                return [partial(function, source, to, 0, *rest)]
            send = partial(function, source, to, 0)
            receive = partial(getattr(comm, in_mode("Recv", case.mode)), target, origin, 0)
            return [send, receive] if sends_first(comm.rank, to) else [receive, send]
        if case.api == ONE_WAY_API:
            half = getattr(comm, in_mode("Send" if comm.rank == case.root else "Recv", case.mode))
            return [partial(half, source or target, 1 - comm.rank, 0)]
        arguments: list[Any] = [source or target] if case.op == "broadcast" else [source, target]
        if shared:
            kept = source if case.op in ("scatter", "reduce_scatter") else target
            arguments = [kept, MPI.IN_PLACE] if case.op == "scatter" else [MPI.IN_PLACE, kept]
        arguments += [list(request.send_counts)] if counts_apart else []
        arguments += [getattr(MPI, case.reduce.upper())] if case.reduce else []
        arguments += [case.root] if case.op in ROOTED_OPS else []
        return [partial(function, *arguments)]

    def _message(self, view: View | None, counts: Sequence[int]) -> list[Any] | None:
        """mpi4py's description of a buffer; for one with pieces, the count is that of a piece."""
        if view is None:
            return None
        memory, api = view.arena[view.at : view.at + view.span], self._case.api
        unit = datatype(self._case)
        rows, row = view.shape[0] // (len(counts) or 1), prod(view.shape[1:])
        step, is_run = view.strides[0] * view.dtype.size, view.strides == (1,)
        for length, stride in zip(view.shape[:0:-1], view.strides[:0:-1], strict=True):
            unit = self._keep(unit.Create_hvector(length, 1, stride * view.dtype.size))
        if not counts or api not in ("v", "w"):
            # Nothing is sent as a count of 0, as programs do, and not as one item of an empty type.
            if is_run or not rows:
                return [memory, rows, datatype(self._case)]
            piece = self._keep(unit.Create_hvector(rows, 1, step))
            return [memory, 1, self._keep(piece.Create_resized(0, rows * step)).Commit()]
        if not is_run:
            unit = self._keep(unit.Create_resized(0, step)).Commit()
        lengths = [count // row for count in counts]
        starts = [0, *accumulate(lengths[:-1])]
        if api == "w":
            return [memory, (lengths, [start * step for start in starts]), [unit] * len(counts)]
        return [memory, (lengths, starts), unit]

    def _keep(self, handle: Any) -> Any:
        self._made.append(handle)
        return handle
