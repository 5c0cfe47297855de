"""What a rank really holds of a tensor, which may be a shard, a promise or a compiler's stand-in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


@contextmanager
def unseen() -> Iterator[None]:
    """Hide our own arithmetic from autograd and from torch function modes."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def uncounted() -> Iterator[None]:
    """Hide our arithmetic from dispatch modes too.

    Selective checkpointing expects a pass and its repeat to run the same operators.
    """
    with unseen(), _disable_current_modes():
        yield


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements")


def local(tensor: Any) -> Any:
    """The plain tensor that this rank holds: a DTensor's shard, or the tensor itself."""
    held = tensor._local_tensor if is_dtensor(tensor) else tensor
    return held.trigger_wait() if type(held).__name__ == "AsyncCollectiveTensor" else held


def is_whole(tensor: Any) -> bool:
    """Whether this rank holds all of a tensor's values."""
    return not is_dtensor(tensor) or all(
        placement.is_replicate() or tensor.device_mesh.size(axis) == 1
        for axis, placement in enumerate(tensor.placements)
    )


def has_values(tensor: Any) -> bool:
    """Whether a tensor is real, and not what a compiler or a function transform passes in a tensor's place."""
    traced = type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")
    functorch = torch._C._functorch
    wrapped = functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)
    return not (tensor.is_meta or traced or wrapped)


def is_dense(tensor: Any) -> bool:
    return has_values(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """The tensors in a value that may be nested in lists, tuples, mappings and dataclasses."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
    elif depth and is_dataclass(value):
        yield from tensors_in([getattr(value, field.name, None) for field in fields(value)], depth)
