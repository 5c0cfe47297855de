"""Turns a request into torch.distributed's calls, in each of their forms. Tensors stay on the arena's device."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from math import prod
from typing import Any

import torch
import torch.distributed as dist

from rankproof.backends.protocol import Request, View, check_result, in_library, sends_first
from rankproof.backends.torch.capabilities import REDUCTIONS
from rankproof.backends.torch.wrapped import (
    Delivery,
    prepare_managed,
    prepare_objects,
    prepare_sparse,
    reduce_arguments,
    single_call,
)
from rankproof.model.cases import Case
from rankproof.model.meaning import neighbours

Start = Callable[[], Any]
"""Makes a call, with every argument ready, and returns what is left to wait for: None, a handle, or a list of them."""


@cache
def functional_collectives() -> Any:
    """Their module, or None. Ask while planning: the first call would import for seconds, and look like a hang."""
    try:
        import_module("torch._dynamo")
        return import_module("torch.distributed._functional_collectives")
    except ImportError:
        return None


def make_calls(starts: Sequence[Start], mode: str) -> None:
    """Start every call, and then wait for them all."""
    with in_library:
        started = [start() for start in starts]
    # The last is waited for first, so that no call may count on being finished in order.
    for pending in reversed(started):
        works = pending if isinstance(pending, list) else [] if pending is None else [pending]
        for work in works * (2 if mode == "waited-twice" else 1):
            if isinstance(work, Delivery):
                work.deliver()
            else:
                with in_library:
                    work.wait()


def prepare_call(request: Request, group: Any) -> Start:
    """Make the tensors and arguments of one call. `group` is torch's handle, or None for all ranks."""
    case = request.case
    source, target = _alike(as_tensor(request.source), as_tensor(request.target))
    if case.op == "send_recv":
        return _prepare_send_recv(case, source, target, group)
    if case.api == "functional":
        functional = _prepare_functional(request, source, target, group or dist.group.WORLD)
        return lambda: Delivery(partial(_deliver, functional(), target))
    if case.api in ("manager", "mixed-manager"):
        return prepare_managed(case, source, target, group)
    if case.api == "sparse":
        return prepare_sparse(case, source, group)
    if case.api == "object":
        return prepare_objects(case, source, target, group)
    keywords: dict[str, Any] = {} if group is None else {"group": group}
    keywords |= {} if case.mode == "blocking" else {"async_op": True}
    reduction = reduce_arguments(case.reduce)
    if case.api == "coalesced":
        warnings.filterwarnings("ignore", ".*all_reduce_coalesced", FutureWarning)
        return partial(dist.all_reduce_coalesced, list(source.tensor_split(2)), *reduction, **keywords)
    if case.api == "single":
        splits = [list(request.receive_counts), list(request.send_counts)] if case.uneven else []
        return partial(single_call(case.op), target, source, *reduction, *splits, **keywords)
    sources, targets = _pieces(source, request.send_counts), _pieces(target, request.receive_counts)
    root = case.world_rank(case.root)
    arguments = {
        "all_reduce": (source,),
        "all_gather": (targets, source),
        "reduce_scatter": (target, sources),
        "broadcast": (target if source is None else source, root),
        "reduce": (source, root),
        "gather": (source, targets, root),
        "scatter": (target, sources, root),
        "all_to_all": (targets, sources),
    }[case.op]
    return partial(getattr(dist, case.op), *arguments, *reduction, **keywords)


def _prepare_send_recv(case: Case, source: Any, target: Any, group: Any) -> Start:
    place, size = dist.get_rank(group), dist.get_world_size(group)
    next_place, previous_place = neighbours(case, place, size)
    to, origin = case.world_rank(next_place), case.world_rank(previous_place)
    keywords = {} if group is None else {"group": group}
    if case.api == "batch":
        batch = [dist.P2POp(dist.isend, source, to, group), dist.P2POp(dist.irecv, target, origin, group)]
        return lambda: list(dist.batch_isend_irecv(batch))
    if case.mode != "blocking":
        return lambda: [dist.isend(source, to, **keywords), dist.irecv(target, origin, **keywords)]
    steps = [partial(dist.send, source, to), partial(dist.recv, target, origin)]
    if not sends_before_receiving(case, place, size):
        steps.reverse()

    def send_and_receive() -> None:
        for step in steps:
            step(**keywords)

    return send_and_receive


def sends_before_receiving(case: Case, place: int, size: int) -> bool:
    """Neighbours pair off by parity, or NCCL would make their communicators one after another, round the ring."""
    if case.root in (0, size - 2):
        return place % 2 == 0
    return sends_first(place, neighbours(case, place, size)[0])


def _deliver(pending: Any, target: Any) -> None:
    """Copy the result of a functional collective, which allocates its own output."""
    with in_library:
        result = pending.wait() if hasattr(pending, "wait") else pending
    if target is not None:
        check_result("torch", result.numel(), target.numel(), result.dtype, target.dtype)
        target.copy_(result.reshape(target.shape))


def _prepare_functional(request: Request, source: Any, target: Any, group: Any) -> Callable[[], Any]:
    functional, case = functional_collectives(), request.case
    reduction = [REDUCTIONS[case.reduce].lower()] if case.reduce else []
    if case.op == "all_reduce":
        return partial(functional.all_reduce, source, *reduction, group)
    if case.op == "broadcast":
        return partial(functional.broadcast, target if source is None else source, case.root, group)
    if case.op == "all_to_all":
        splits = (list(request.receive_counts), list(request.send_counts)) if case.uneven else (None, None)
        return partial(functional.all_to_all_single, source, *splits, group)
    call = getattr(functional, f"{case.op}_single", None) or getattr(functional, f"{case.op}_tensor")
    return partial(call, source, *reduction, 0, group)


def as_tensor(view: View | None) -> Any:
    """A tensor that shares the view's memory."""
    if view is None:
        return None
    # Not `torch.as_tensor`, which would copy the arena to the program's default device.
    arena = view.arena if isinstance(view.arena, torch.Tensor) else torch.from_numpy(view.arena)
    typed = arena.view(getattr(torch, view.dtype.name))
    return typed.as_strided(view.shape, view.strides, view.at // view.dtype.size)


def _alike(source: Any, target: Any) -> tuple[Any, Any]:
    """torch wants rows of one shape in and out. Every layout but the transposed one can be viewed in any shape."""
    if source is None or target is None or source.shape[1:] == target.shape[1:]:
        return source, target
    row = max(source, target, key=lambda tensor: (tensor.dim() == 2, tensor.dim())).shape[1:]
    return source.view(source.numel() // prod(row), *row), target.view(target.numel() // prod(row), *row)


def _pieces(tensor: Any, counts: Sequence[int]) -> list[Any] | None:
    if not counts:
        return None
    row = prod(tensor.shape[1:])
    return list(tensor.split([count // row for count in counts]))
