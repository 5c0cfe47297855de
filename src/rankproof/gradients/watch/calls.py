"""Records each collective's form, and what the script was doing when it made it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankproof.gradients.records import CollectiveCall, Name, Phase
from rankproof.interception import sites
from rankproof.interception.operators import OPERATORS, element_splits, intercept, reduction_of, root_of
from rankproof.interception.tensors import has_values, tensors_in, unseen

# Where zeros mean that a rank has nothing to add. Looking for them waits for the device, so other calls are spared it.
_CONTRIBUTING = ("all_reduce", "reduce", "all_gather")
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Listener = Callable[[str, dict[str, Any]], None]


def listen(listener: Listener) -> Any:
    """Have `listener` called before every collective, with the operator's name and arguments.

    The kernels last as long as the library that this returns.
    """

    def kernel(operator: str, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        listener(operator, arguments)
        return proceed()

    return intercept(kernel)


def describe(
    operator: str, arguments: dict[str, Any], phase: Phase, passes: int, slots: Callable[[list[Any]], tuple[Name, ...]]
) -> CollectiveCall | None:
    """The record of a call. None for a call on fake tensors, which a compiler makes as it traces."""
    op, position = OPERATORS[operator]
    values = list(arguments.values())
    tensors = [] if position is None else list(tensors_in(values[position]))
    if not all(map(has_values, tensors)):
        return None
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    members = tuple(dist.get_process_group_ranks(group))
    frame, via = sites.caller()
    root = root_of(arguments)
    own = frame is not None and not via and len(tensors) == 1
    in_graph = any(tensor.requires_grad for tensor in tensors)
    drops_graph = op == "all_gather" and torch.is_grad_enabled() and in_graph
    with unseen():
        dense = all(tensor.layout == torch.strided for tensor in tensors)
        if operator == "allgather_":
            # Ranks may give different amounts, so long as each expects what the others give.
            splits = ((tensors[0].numel(),) * len(members), tuple(tensor.numel() for tensor in tensors_in(values[0])))
        else:
            splits = element_splits(arguments, len(members)) if op == "all_to_all" else None  # type: ignore[assignment]
        return CollectiveCall(
            op=op,
            group=f"{group.group_name}/{arguments['tag']}" if "tag" in arguments else group.group_name,
            members=members,
            site=sites.site(),
            via=via,
            phase=phase,
            passes=passes,
            sequence=torch.autograd._get_sequence_nr(),
            shapes=tuple(tuple(tensor.shape) for tensor in tensors),
            dtype=str(tensors[0].dtype).removeprefix("torch.") if tensors else "",
            layout=_layout(tensors[0]) if tensors and dense else "",
            reduction=reduction_of(arguments),
            # A root outside the group is the script's mistake, which torch is about to refuse.
            root=members[root] if root is not None and 0 <= root < len(members) else root,
            splits=splits,
            slots=slots(tensors) if "reduce_op" in arguments else (),
            variables=tuple(name for name, value in sites.variables(frame) if value is tensors[0])
            if own and frame
            else (),
            zeros=own and dense and op in _CONTRIBUTING and _is_zero(tensors[0]),
            in_graph=in_graph,
            drops_graph=drops_graph and not via,
            raising=sites.format_traceback(error) if isinstance(error := sys.exception(), Exception) else "",
        )


def _is_zero(tensor: Any) -> bool:
    # Not every device has `any` for the 8-bit floats and the wide unsigned integers, but all have it for their bits.
    if tensor.element_size() == 1 or not (tensor.is_floating_point() or tensor.is_complex()):
        tensor = tensor.view(_SIGNED[tensor.element_size()])
    return not tensor.any()


def _layout(tensor: Any) -> str:
    if tensor.is_contiguous():
        return "contiguous"
    dims = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1]
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    strides = tuple(tensor.stride(dim) for dim in dims)
    return f"{'permuted' if tensor.permute(order).is_contiguous() else 'gapped'}, strides {strides}"
