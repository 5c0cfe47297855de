"""Sees every torch collective, whoever makes it, through kernels for the c10d operators at the BackendSelect key."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankproof.interception.script import delegate


class Operator(NamedTuple):
    op: str
    """Its plain name."""
    position: int | None
    """The argument whose form must agree between ranks."""


OPERATORS = {
    "allreduce_": Operator("all_reduce", 0),
    "allreduce_coalesced_": Operator("all_reduce", 0),
    "broadcast_": Operator("broadcast", 0),
    "reduce_": Operator("reduce", 0),
    "allgather_": Operator("all_gather", 1),
    "_allgather_base_": Operator("all_gather", 1),
    "allgather_coalesced_": Operator("all_gather", 1),
    "allgather_into_tensor_coalesced_": Operator("all_gather", 1),
    "reduce_scatter_": Operator("reduce_scatter", 1),
    "_reduce_scatter_base_": Operator("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter", 1),
    "gather_": Operator("gather", 1),
    "scatter_": Operator("scatter", 0),
    "alltoall_": Operator("all_to_all", 1),
    "alltoall_base_": Operator("all_to_all", 1),
    "barrier": Operator("barrier", None),
    "monitored_barrier_": Operator("barrier", None),
    "send": Operator("send", 0),
    "recv_": Operator("recv", 0),
    "recv_any_source_": Operator("recv", 0),
}
_REDUCTIONS = {int(op): name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_REDUCING_METHODS = (
    "allreduce",
    "allreduce_coalesced",
    "reduce",
    "reduce_scatter",
    "_reduce_scatter_base",
    "reduce_scatter_tensor_coalesced",
)


class _Reductions:
    """Reads the ReduceOp of a collective. On old releases a kernel gets it as an object with no methods.

    There it is noted as the call passes through the process group's Python method. A call made from C++, as those of
    DDP and of the functional collectives are, has an unknown reduction.
    """

    def __init__(self) -> None:
        self._current = threading.local()
        self._readable = True

    def install(self) -> None:
        methods = torch._C._jit_get_custom_class_schemas()
        self._readable = any(method.name == "op" and "c10d.ReduceOp" in str(method) for method in methods)
        if not self._readable:
            for name in _REDUCING_METHODS:
                self._watch(name)

    def read(self, boxed: Any) -> int | None:
        return boxed.op() if self._readable else getattr(self._current, "op", None)

    def _watch(self, name: str) -> None:
        method = getattr(dist.ProcessGroup, name)

        def reduce(*args: Any, **kwargs: Any) -> Any:
            given = (getattr(argument, "reduceOp", argument) for argument in (*args, *kwargs.values()))
            ops = [op.op if isinstance(op, dist.ReduceOp) else op for op in given]
            self._current.op = next((int(op) for op in ops if isinstance(op, dist.ReduceOp.RedOpType)), None)
            try:
                return delegate(method, *args, **kwargs)
            finally:
                self._current.op = None

        setattr(dist.ProcessGroup, name, reduce)


_reductions = _Reductions()

Kernel = Callable[[str, dict[str, Any], Callable[[], Any]], Any]
"""Takes an operator's name, its arguments by name, and a function that makes the call. Returns the call's result."""


def intercept(kernel: Kernel) -> Any:
    """Have every collective go through `kernel`, for as long as the library that this returns is alive."""
    _reductions.install()
    return intercept_operators("c10d", OPERATORS, kernel)


def intercept_operators(namespace: str, operators: Iterable[str], kernel: Kernel) -> Any:
    """The same for any operators. Those that this release of torch lacks are left out."""
    library = torch.library.Library(namespace, "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def register(name: str, operator: Any) -> None:
        names = [argument.name for argument in operator._schema.arguments]

        def dispatch(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = dict(zip(names, args, strict=False), **kwargs)
            return kernel(name, arguments, lambda: delegate(operator.redispatch, keyset & below, *args, **kwargs))

        library.impl(name, dispatch, "BackendSelect", with_keyset=True)

    for name in operators:
        if (overloads := getattr(getattr(torch.ops, namespace), name, None)) is not None:
            register(name, overloads.default)
    return library


def reduction_of(arguments: dict[str, Any]) -> str:
    """A call's reduction, such as "sum". Empty if it has none, or if this release of torch does not tell."""
    number = _reductions.read(arguments["reduce_op"]) if "reduce_op" in arguments else None
    return "" if number is None else _REDUCTIONS.get(number, "")


def root_of(arguments: dict[str, Any]) -> int | None:
    """The place in its group of a call's root, or of its peer."""
    return next((arguments[key] for key in ("root_rank", "dst", "src") if key in arguments), None)


def element_splits(arguments: dict[str, Any], ranks: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The elements that an all_to_all sends to each member, and expects from each."""

    def amounts(side: str) -> tuple[int, ...]:
        if side not in arguments:
            return tuple(tensor.numel() for tensor in arguments[f"{side}_tensors"])
        tensor, rows = arguments[side], arguments[f"{side}_split_sizes"]
        return tuple(count * math.prod(tensor.shape[1:]) for count in rows) or (tensor.numel() // ranks,) * ranks

    return amounts("input"), amounts("output")
