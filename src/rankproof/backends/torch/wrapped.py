"""The forms of call that wrap their data: in a coalescing manager, as sparse tensors, or as pickled objects."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rankproof.backends.protocol import LibraryError, check_result
from rankproof.backends.torch.capabilities import REDUCTIONS, first_in_manager
from rankproof.model.cases import Case

# The single-tensor calls, by their names before torch 2.13.
_FORMERLY = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}


@dataclass(frozen=True)
class Delivery:
    """What a call returns whose result is not in the output yet."""

    deliver: Callable[[], object]


def single_call(op: str) -> Callable[..., Any]:
    """torch's function for this op on one tensor a side, and not on lists."""
    call: Callable[..., Any] = getattr(dist, f"{op}_single", None) or getattr(dist, _FORMERLY[op])
    return call


def reduce_arguments(reduction: str | None) -> list[Any]:
    return [getattr(dist.ReduceOp, REDUCTIONS[reduction])] if reduction else []


def prepare_managed(case: Case, source: Any, target: Any, group: Any) -> Callable[[], Any]:
    """The call comes second in a `_coalescing_manager`. The first is a small one, whose result is not looked at."""
    size = dist.get_world_size(group)
    piece, whole = source.new_zeros(1), source.new_zeros(size)
    first, second = {
        "all_reduce": ((piece,), (source,)),
        "all_gather": ((whole, piece), (target, source)),
        "reduce_scatter": ((piece, whole), (target, source)),
    }[case.op]
    call = dist.all_reduce if case.op == "all_reduce" else single_call(case.op)
    is_async = case.mode != "blocking"

    def start() -> Any:
        try:
            with dist._coalescing_manager(group, async_ops=is_async) as manager:
                call(*first, *reduce_arguments(first_in_manager(case)), group=group)
                call(*second, *reduce_arguments(case.reduce), group=group)
        finally:
            # After an exception torch leaves the manager open, and it would swallow every later call.
            dist.distributed_c10d._world.pg_coalesce_state.pop(group or dist.group.WORLD, None)
        return manager if is_async else None

    return start


def prepare_sparse(case: Case, source: Any, group: Any) -> Callable[[], Delivery]:
    """The input is sent as two sparse tensors. Each rank splits it differently, so that their indices differ."""
    is_first = torch.arange(source.numel(), device=source.device).view(source.shape) % (dist.get_rank(group) + 2) == 0

    def start() -> Delivery:
        parts = [source.where(mask, 0).to_sparse() for mask in (is_first, ~is_first)]
        for part in parts:
            dist.all_reduce(part, *reduce_arguments(case.reduce), group=group)
        return Delivery(lambda: source.copy_(parts[0].to_dense() + parts[1].to_dense()))

    return start


def prepare_objects(case: Case, source: Any, target: Any, group: Any) -> Callable[[], Delivery]:
    """Each piece travels as a `bytes` object."""
    size, root = dist.get_world_size(group), case.world_rank(case.root)
    is_root = dist.get_rank() == root

    def start() -> Delivery:
        sent = [] if source is None else _as_bytes(source, size if case.op == "scatter" else 1)
        received: list[Any] = [None] * (size if case.op in ("all_gather", "gather") else 1)
        if case.op == "all_gather":
            dist.all_gather_object(received, sent[0], group)
        elif case.op == "gather":
            dist.gather_object(sent[0], received if is_root else None, root, group)
        elif case.op == "scatter":
            dist.scatter_object_list(received, sent if is_root else None, root, group)
        else:
            dist.broadcast_object_list(sent if is_root else received, root, group)
        return Delivery(partial(_fill, target, received))

    return start


def _as_bytes(tensor: Any, pieces: int) -> list[bytes]:
    return [piece.tobytes() for piece in np.split(tensor.view(torch.uint8).cpu().numpy(), pieces)]


def _fill(target: Any, pieces: list[Any]) -> None:
    if target is None:
        return
    if strange := [type(piece).__name__ for piece in pieces if not isinstance(piece, bytes)]:
        raise LibraryError(RuntimeError(f"torch returned a {strange[0]}, where bytes were sent"))
    joined, raw = np.frombuffer(bytearray().join(pieces), np.uint8), target.view(torch.uint8)
    check_result("torch", joined.size, raw.numel(), "byte", "byte")
    raw.copy_(torch.from_numpy(joined))
