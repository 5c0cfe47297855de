"""mlx.distributed, over its TCP ring, MPI, or JACCL's mesh or ring."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from rankproof.backends.mlx_transport import select_transport
from rankproof.backends.protocol import Library, Mailbox, Request, View, neighbours, sends_first
from rankproof.cases import Case
from rankproof.errors import UsageError

_ALL_REDUCE = {"sum": "all_sum", "max": "all_max", "min": "all_min"}


def _dtype(name: str) -> Any:
    return getattr(mx, "bool_" if name == "bool" else name, None)


class MlxBackend:
    device = "host"

    def __init__(self, name: str, group: Any) -> None:
        self._name = name
        self._group = group
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.libraries = (Library(name.replace("mlx-", "MLX "), mx.__version__),)

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain",)

    def modes(self, op: str) -> tuple[str, ...]:
        return ("blocking",)

    def lacks(self, case: Case) -> str | None:
        if case.group is not None:
            return "no subgroups"
        scatters = "jaccl" in self._name and hasattr(mx.distributed, "sum_scatter")
        if case.op not in ("all_reduce", "all_gather", "send_recv") and not (case.op == "reduce_scatter" and scatters):
            return f"no {case.op}"
        if _dtype(case.dtype) is None:
            return f"no {case.dtype}"
        if case.reduce not in (None, "sum") and (case.op != "all_reduce" or case.reduce not in _ALL_REDUCE):
            return f"no {case.reduce}"
        if case.dtype == "bool" and case.reduce and self._name == "mlx-mpi":
            return "MPI has no arithmetic on bool"
        if case.op == "send_recv" and self._name.endswith("ring") and case.root not in (0, self.size - 2):
            return "a ring reaches only its neighbours"
        return None

    def works_in_place(self, case: Case) -> bool:
        return False

    def enter_group(self, group: tuple[int, ...]) -> None:
        raise NotImplementedError

    @contextmanager
    def bind(self, requests: Sequence[Request]) -> Iterator[Callable[[], None]]:
        (request,) = requests
        yield partial(self._call, request)

    def _call(self, request: Request) -> None:
        case = request.case
        assert request.source is not None and request.target is not None
        # Holding the input keeps MLX from reducing into it.
        source = _to_mlx(request.source)
        if case.op == "send_recv":
            result = self._send_recv(case, source)
        else:
            name = {"all_gather": "all_gather", "reduce_scatter": "sum_scatter"}.get(case.op)
            result = getattr(mx.distributed, name or _ALL_REDUCE[case.reduce or ""])(source, group=self._group)
        mx.eval(result)
        _from_mlx(result, request.target)
        _from_mlx(source, request.source)

    def _send_recv(self, case: Case, source: Any) -> Any:
        to, origin = neighbours(case, self.rank, self.size)
        sent = mx.distributed.send(source, to, group=self._group)
        received = mx.distributed.recv_like(source, origin, group=self._group)
        for step in (sent, received) if sends_first(self.rank, to) else (received, sent):
            mx.eval(step)
        return received

    def is_refusal(self, case: Case, error: Exception) -> bool:
        return "not supported" in str(error) or "not yet implemented" in str(error)

    def mailbox(self) -> Mailbox | None:
        return None

    def close(self) -> None:
        """MLX has no call that leaves a group."""

    def abort(self, status: int) -> NoReturn:
        os._exit(status)


def _to_mlx(view: View) -> Any:
    # By way of integers: numpy has no bfloat16 that MLX knows, and float64 would be narrowed.
    bits = mx.array(view.numpy().view(f"u{view.dtype.size}"))
    array = mx.view(bits, _dtype(view.dtype.name))
    mx.eval(array)
    return array


def _from_mlx(array: Any, view: View) -> None:
    if array.dtype != _dtype(view.dtype.name) or array.size != view.count:
        raise TypeError(f"MLX returned {array.size} x {array.dtype}, not {view.count} x {view.dtype.name}")
    bits = np.asarray(mx.view(array, getattr(mx, f"uint{8 * view.dtype.size}")))
    view.numpy().view(bits.dtype)[...] = bits.reshape(view.shape)


def connect(name: str, timeout: float, device: str | None) -> MlxBackend:
    transport = select_transport(name, os.environ)
    # These transports run on the CPU, and Metal has no float64.
    mx.set_default_device(mx.cpu)
    try:
        group = mx.distributed.init(strict=True, backend=transport)
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"MLX could not start its {transport} back end: {error}") from error
    return MlxBackend(name, group)
