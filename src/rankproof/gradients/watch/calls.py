"""Sees every collective, whoever makes it, through kernels for the c10d operators at the BackendSelect key."""

import math
import sys
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist

from rankproof.gradients.records import CollectiveCall, Name
from rankproof.gradients.watch import sites
from rankproof.gradients.watch.blame import delegate
from rankproof.gradients.watch.old_torch import Reductions
from rankproof.gradients.watch.sketch import has_values, tensors_in, unseen

# Each operator's plain name, and the argument whose form must agree between ranks.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "allgather_": ("all_gather", 1),
    "_allgather_base_": ("all_gather", 1),
    "allgather_coalesced_": ("all_gather", 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("barrier", None),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}
_REDUCTIONS = {int(op): name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
# Where zeros mean that a rank has nothing to add. Looking for them waits for the device, so other calls are spared it.
_CONTRIBUTING = ("all_reduce", "reduce", "all_gather")
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_reductions = Reductions()

Phase = Literal["forward", "backward", "other"]
Listener = Callable[[str, dict[str, Any]], None]


def listen(listener: Listener) -> Any:
    """Have `listener` called before every collective, with the operator's name and arguments.

    The kernels last as long as the library that this returns.
    """
    _reductions.install()
    library = torch.library.Library("c10d", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def register(name: str, operator: Any) -> None:
        names = [argument.name for argument in operator._schema.arguments]

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            listener(name, dict(zip(names, args, strict=False)) | kwargs)
            return delegate(operator.redispatch, keyset & below, *args, **kwargs)

        library.impl(name, kernel, "BackendSelect", with_keyset=True)

    for name in _OPERATORS:
        if hasattr(torch.ops.c10d, name):
            register(name, getattr(torch.ops.c10d, name).default)
    return library


def describe(
    operator: str, arguments: dict[str, Any], phase: Phase, slots: Callable[[list[Any]], tuple[Name, ...]]
) -> CollectiveCall | None:
    """The record of a call. None for a call on fake tensors, which a compiler makes as it traces."""
    op, position = _OPERATORS[operator]
    values = list(arguments.values())
    tensors = [] if position is None else list(tensors_in(values[position]))
    if not all(map(has_values, tensors)):
        return None
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    members = tuple(dist.get_process_group_ranks(group))
    frame, via = sites.caller()
    root = next((arguments[key] for key in ("root_rank", "dst", "src") if key in arguments), None)
    reduction = _reductions.read(arguments["reduce_op"]) if "reduce_op" in arguments else None
    own = frame is not None and not via and len(tensors) == 1
    drops_graph = op == "all_gather" and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    with unseen():
        dense = all(tensor.layout == torch.strided for tensor in tensors)
        if operator == "allgather_":
            # Ranks may give different amounts, so long as each expects what the others give.
            splits = ((tensors[0].numel(),) * len(members), tuple(tensor.numel() for tensor in tensors_in(values[0])))
        else:
            splits = _splits(arguments, len(members)) if op == "all_to_all" else None  # type: ignore[assignment]
        return CollectiveCall(
            op=op,
            group=f"{group.group_name}/{arguments['tag']}" if "tag" in arguments else group.group_name,
            members=members,
            site=sites.site(),
            via=via,
            phase=phase,
            shapes=tuple(tuple(tensor.shape) for tensor in tensors),
            dtype=str(tensors[0].dtype).removeprefix("torch.") if tensors else "",
            layout=_layout(tensors[0]) if tensors and dense else "",
            reduction="" if reduction is None else _REDUCTIONS.get(reduction, ""),
            # A root outside the group is the script's mistake, which torch is about to refuse.
            root=members[root] if root is not None and 0 <= root < len(members) else root,
            splits=splits,
            slots=slots(tensors) if "reduce_op" in arguments else (),
            variables=tuple(name for name, value in sites.variables(frame) if value is tensors[0])
            if own and frame
            else (),
            zeros=own and dense and op in _CONTRIBUTING and _is_zero(tensors[0]),
            drops_graph=drops_graph and not via,
            raising=sites.format_traceback(error) if isinstance(error := sys.exception(), Exception) else "",
        )


def _is_zero(tensor: Any) -> bool:
    # Not every device has `any` for the 8-bit floats and the wide unsigned integers, but all have it for their bits.
    if tensor.element_size() == 1 or not (tensor.is_floating_point() or tensor.is_complex()):
        tensor = tensor.view(_SIGNED[tensor.element_size()])
    return not tensor.any()


def _splits(arguments: dict[str, Any], ranks: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The elements that an all_to_all sends to each member, and expects from each."""

    def amounts(side: str) -> tuple[int, ...]:
        if side not in arguments:
            return tuple(tensor.numel() for tensor in arguments[f"{side}_tensors"])
        tensor, rows = arguments[side], arguments[f"{side}_split_sizes"]
        return tuple(count * math.prod(tensor.shape[1:]) for count in rows) or (tensor.numel() // ranks,) * ranks

    return amounts("input"), amounts("output")


def _layout(tensor: Any) -> str:
    if tensor.is_contiguous():
        return "contiguous"
    dims = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1]
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    strides = tuple(tensor.stride(dim) for dim in dims)
    return f"{'permuted' if tensor.permute(order).is_contiguous() else 'gapped'}, strides {strides}"
