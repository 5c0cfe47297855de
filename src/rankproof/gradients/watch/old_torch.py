"""Other ways to learn what newer releases of torch tell directly. Each is used only where the direct way is missing."""

from typing import Any

import torch

from rankproof.interception.script import delegate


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
