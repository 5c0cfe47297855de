"""Shrinks a tensor to at most 1,024 numbers by a fixed linear map, so that no copy of a gradient is kept.

Sums, scales and shards all commute with the map. A small tensor is kept whole.
"""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from rankproof.gradients.records import Piece

_WHOLE = 1024
_ROWS, _COLUMNS = 16, 32
_CHUNK = 1 << 18
_PRIME = 65_521


@contextmanager
def unseen() -> Iterator[None]:
    """Our own arithmetic, hidden from autograd and from torch function modes."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        yield


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements")


def local(tensor: Any) -> Any:
    held = tensor._local_tensor if is_dtensor(tensor) else tensor
    return held.trigger_wait() if type(held).__name__ == "AsyncCollectiveTensor" else held


def is_whole(tensor: Any) -> bool:
    return not is_dtensor(tensor) or all(
        placement.is_replicate() or tensor.device_mesh.size(axis) == 1
        for axis, placement in enumerate(tensor.placements)
    )


def eps_of(dtype: Any) -> float:
    return float(torch.finfo(dtype).eps) if dtype.is_floating_point or dtype.is_complex else 0.0


def locate(tensor: Any) -> tuple[list[Any], str, float]:
    """The indices that this rank holds along each dimension, a name for that part, and the factor that it counts by."""
    indices = [torch.arange(size, device="cpu") for size in tensor.shape]
    if is_whole(tensor):
        return indices, "", 1.0
    mesh, summand, factor = tensor.device_mesh, "", 1.0
    for axis, (placement, place) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
        if placement.is_partial():
            summand += f"+{place}"
            factor /= mesh.size(axis) if placement.reduce_op == "avg" else 1
        elif not placement.is_replicate():
            line = indices[placement.dim].view([-1 if dim == placement.dim else 1 for dim in range(tensor.dim())])
            parts, _ = placement._split_tensor(line, mesh.size(axis), with_padding=False, contiguous=False)
            indices[placement.dim] = parts[place].flatten()
    if [len(each) for each in indices] != list(local(tensor).shape):
        raise ValueError(f"the placements {tensor.placements} are not understood")
    return indices, "/".join(f"{zlib.crc32(each.numpy().tobytes()):x}" for each in indices) + summand, factor


@lru_cache(maxsize=8)
def _signs(width: int, device: Any) -> Any:
    signs = np.random.default_rng(width).integers(0, 2, (_PRIME, width), np.int8) * 2 - 1
    return torch.from_numpy(signs).to(device)


def _projection(indices: Any, size: int, width: int, device: Any) -> Any:
    if size <= width:
        return torch.eye(size, dtype=torch.float64, device=device)[indices.to(device)]
    return _signs(width, device)[indices.to(device) % _PRIME].double() / math.sqrt(width)


def _flat(indices: list[Any], shape: list[int]) -> Any:
    flat = torch.zeros(1, dtype=torch.int64, device="cpu")
    for along, size in zip(indices, shape, strict=True):
        flat = (flat[:, None] * size + along).flatten()
    return flat


def sketch(tensor: Any, factor: float = 1.0) -> Piece:
    with unseen():
        indices, part, counts = locate(tensor)
        held, shape = local(tensor).detach(), list(tensor.shape)
        held = held if held.layout == torch.strided else held.to_dense()
        if held.is_complex():
            held, shape = torch.view_as_real(held.resolve_conj()), [*shape, 2]
            indices.append(torch.arange(2, device="cpu"))
        device, size = held.device, math.prod(shape)
        while len(shape) > 1 and shape[0] == 1 and len(held):
            held, shape, indices = held[0], shape[1:], indices[1:]
        if size <= _WHOLE:
            result = torch.zeros(size, dtype=torch.float64, device=device)
            result[_flat(indices, shape).to(device)] = held.flatten().double()
        elif len(shape) == 1:
            result = torch.zeros(_WHOLE, dtype=torch.float64, device=device)
            for start in range(0, len(held), _CHUNK):
                at = indices[0][start : start + _CHUNK].to(device)
                result.index_add_(
                    0, at % _WHOLE, held[start : start + _CHUNK].double() * _signs(1, device)[at % _PRIME, 0]
                )
        else:
            columns, width = _flat(indices[1:], shape[1:]), size // shape[0]
            folded = torch.zeros(min(shape[0], _ROWS), len(columns), dtype=torch.float64, device=device)
            step = max(1, _CHUNK // max(len(columns), _ROWS))
            for start in range(0, len(held), step):
                rows = _projection(indices[0][start : start + step], shape[0], _ROWS, device)
                folded.addmm_(rows.T, held[start : start + step].flatten(1).double())
            result = folded @ _projection(columns, width, _COLUMNS, device)
        return Piece(part, (result * (factor * counts)).float().cpu().numpy().tobytes())


def added(first: Piece, second: Piece) -> Piece:
    return Piece(first.part, (first.vector + second.vector).astype(np.float32).tobytes())


def tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)


def volume(value: Any) -> float | None:
    with unseen():
        first = next((tensor for tensor in tensors_in(value) if tensor.dim()), None)
        if first is None or is_dtensor(first) or first.layout != torch.strided or first.is_nested:
            return None
        return float((first if first.is_complex() else first.float()).abs().sum())


def checksum(value: Any) -> int:
    """Of the tensors in a batch. A tensor that is spread over the ranks is one batch, so only its shape counts."""
    total = 0
    with unseen():
        for tensor in tensors_in(value):
            total = zlib.crc32(repr(tuple(tensor.shape)).encode(), total)
            if is_whole(tensor) and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
                flat = local(tensor).detach().flatten()
                picked = flat[:: len(flat) // _CHUNK + 1].cpu().clone(memory_format=torch.contiguous_format)
                total = zlib.crc32(picked.view(torch.uint8).numpy().tobytes(), total)
    return total
