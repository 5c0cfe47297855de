"""Other ways to learn what newer releases of torch tell directly. Each is used only where the direct way is missing."""

import threading
from typing import Any

import torch
import torch.distributed as dist

from rankproof.gradients.watch.blame import delegate

_REDUCING_METHODS = (
    "allreduce",
    "allreduce_coalesced",
    "reduce",
    "reduce_scatter",
    "_reduce_scatter_base",
    "reduce_scatter_tensor_coalesced",
)


class Reductions:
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


class SavedTensors:
    """Reads what an autograd node has saved, unless that would run a hook: checkpointing's would compute again.

    Old releases do not say whether a saved tensor has a hook. There the nodes that were made while hooks were in force
    are known by their sequence numbers.
    """

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._hooked: list[range] = []

    def install(self) -> None:
        if hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
            return
        hooks = torch.autograd.graph.saved_tensors_hooks
        enter, leave = hooks.__enter__, hooks.__exit__

        def enter_hooks(context: Any) -> Any:
            if not _in_backward():
                self._starts.append(torch.autograd._get_sequence_nr())
            return delegate(enter, context)

        def leave_hooks(context: Any, *exception: Any) -> Any:
            if not _in_backward():
                self._hooked.append(range(self._starts.pop(), torch.autograd._get_sequence_nr()))
            return delegate(leave, context, *exception)

        hooks.__enter__, hooks.__exit__ = enter_hooks, leave_hooks

    def read(self, node: Any, name: str) -> Any:
        raw = getattr(node, f"_raw_saved_{name}", None)
        if raw is not None and (getattr(raw, "unpack_hook", None) is not None or self._made_under_hooks(node)):
            return None
        return getattr(node, f"_saved_{name}", None)

    def _made_under_hooks(self, node: Any) -> bool:
        number = node._sequence_nr()
        return any(number >= start for start in self._starts) or any(number in made for made in self._hooked)


def _in_backward() -> bool:
    """Whether a backward pass is running. It may have a thread of its own, whose nodes are numbered separately."""
    return bool(torch._C._current_graph_task_id() != -1)


saved_tensors = SavedTensors()


def describes_outputs(node: Any) -> bool:
    """Whether an autograd node knows the shapes and dtypes of its forward outputs, which in torch 2.4 it does not."""
    return hasattr(node, "_input_metadata")


def operand_shape(node: Any) -> tuple[int, ...] | None:
    """The shape of what a sum, a mean or a loss function reduces. None if it cannot be had without running a hook."""
    below, output = next(edge for edge in node.next_functions if edge[0] is not None)
    if describes_outputs(below):
        return tuple(below._input_metadata[output].shape)
    if hasattr(node, "_saved_self_sym_sizes"):
        return tuple(node._saved_self_sym_sizes)
    operand = saved_tensors.read(node, "self")
    return None if operand is None else tuple(operand.shape)
