"""Shrinks a tensor to at most 1,024 numbers by a fixed linear map, so that no copy of a gradient is kept.

Sums, scales and shards all commute with the map. A small tensor is kept whole.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from rankproof.gradients.records import Sketch
from rankproof.interception.tensors import is_dense, is_dtensor, is_whole, local, tensors_in, uncounted, unseen

_WHOLE = 1024
_ROWS, _COLUMNS = 16, 32
_CHUNK = 1 << 18
_PRIME = 65_521
# Weights that start as constants have few values, even where several are laid end to end.
_MOST_CONSTANTS = 8


def wide_device(tensor: Any) -> Any:
    """Where to compute with a tensor in float64, which Apple's GPUs lack."""
    return torch.device("cpu") if tensor.device.type == "mps" else tensor.device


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
    if [len(along) for along in indices] != list(local(tensor).shape):
        raise ValueError(f"the placements {tensor.placements} are not understood")
    return indices, "/".join(f"{zlib.crc32(along.numpy().tobytes()):x}" for along in indices) + summand, factor


@lru_cache(maxsize=8)
def _signs(width: int, device: Any) -> Any:
    signs = np.random.default_rng(width).integers(0, 2, (_PRIME, width), np.int8) * 2 - 1
    return torch.from_numpy(signs).to(device)


def _projection(indices: Any, size: int, width: int, device: Any) -> Any:
    """The rows at `indices` of the fixed matrix that maps `size` numbers to at most `width`."""
    if size <= width:
        return torch.eye(size, dtype=torch.float64, device=device)[indices.to(device)]
    return _signs(width, device)[indices.to(device) % _PRIME].double() / math.sqrt(width)


def _picked(along: Any, part: slice) -> Any:
    """Some of a dimension's indices. A whole dimension's are a range, since they could outweigh the tensor."""
    chosen = along[part]
    return torch.arange(chosen.start, chosen.stop, device="cpu") if isinstance(chosen, range) else chosen


def _flat(indices: Sequence[Any], shape: Sequence[int], block: Sequence[slice]) -> Any:
    """Where the elements of a block of this rank's part lie in the flattened whole."""
    flat = torch.zeros(1, dtype=torch.int64, device="cpu")
    for along, size, part in zip(indices, shape, block, strict=True):
        flat = (flat[:, None] * size + _picked(along, part)).flatten()
    return flat


def _blocks(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Tiles a shape with blocks of at most `most` elements."""
    inner = math.prod(shape[1:])
    if inner > most:
        for start in range(shape[0]):
            yield from ((slice(start, start + 1), *rest) for rest in _blocks(shape[1:], most))
    elif inner:
        step = most // inner
        for start in range(0, shape[0], step):
            yield (slice(start, start + step), *[slice(None)] * (len(shape) - 1))


def sketch(tensor: Any, factor: float = 1.0) -> Sketch:
    """Sketch this rank's part of a tensor, times `factor`.

    It runs in the middle of a backward pass, so it takes a few MiB whatever the size and shape of a dense tensor.
    """
    with unseen():
        held, shape = local(tensor).detach(), list(tensor.shape)
        indices, part, counts = ([range(size) for size in shape], "", 1.0) if is_whole(tensor) else locate(tensor)
        held = held if held.layout == torch.strided else held.to_dense()
        if held.is_complex():
            held, shape, indices = torch.view_as_real(held.resolve_conj()), [*shape, 2], [*indices, range(2)]
        while len(shape) > 1 and shape[0] == 1:
            # A rank whose shard is empty must still give a sketch of the same form as the others'.
            held, shape, indices = held[0] if len(held) else held.flatten(0, 1), shape[1:], indices[1:]
        if math.prod(shape) <= _WHOLE:
            result = _keep_whole(held, indices, shape)
        elif len(shape) == 1:
            result = _fold_vector(held, indices[0])
        else:
            result = _project_matrix(held, indices, shape)
        return Sketch(part, (result * (factor * counts)).float().cpu().numpy().tobytes())


def _keep_whole(held: Any, indices: Sequence[Any], shape: Sequence[int]) -> Any:
    result = torch.zeros(math.prod(shape), dtype=torch.float64, device="cpu")
    if held.numel():
        result[_flat(indices, shape, [slice(None)] * len(shape))] = held.flatten().cpu().double()
    return result


def _fold_vector(held: Any, along: Any) -> Any:
    """Add a long vector's elements into buckets, each with a fixed random sign."""
    device = wide_device(held)
    result = torch.zeros(_WHOLE, dtype=torch.float64, device=device)
    for (part,) in _blocks(held.shape, _CHUNK):
        at = _picked(along, part).to(device)
        result.index_add_(0, at % _WHOLE, held[part].to(device).double() * _signs(1, device)[at % _PRIME, 0])
    return result


def _project_matrix(held: Any, indices: Sequence[Any], shape: Sequence[int]) -> Any:
    """Project the rows and the columns of the squarest matrix that the dimensions make, which is the quickest."""
    split = min(range(1, len(shape)), key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]))
    device, height, width = wide_device(held), math.prod(shape[:split]), math.prod(shape[split:])
    result = torch.zeros(min(height, _ROWS), min(width, _COLUMNS), dtype=torch.float64, device=device)
    # The projection of a block's columns is the largest temporary: _COLUMNS numbers for each.
    for block in _blocks(held.shape[split:], _CHUNK // _COLUMNS):
        columns = _flat(indices[split:], shape[split:], block)
        folded = torch.zeros(len(result), len(columns), dtype=torch.float64, device=device)
        for part in _blocks(held.shape[:split], _CHUNK // max(len(columns), _ROWS)):
            rows = _projection(_flat(indices[:split], shape[:split], part), height, _ROWS, device)
            folded.addmm_(rows.T, held[(*part, *block)].reshape(len(rows), len(columns)).to(device).double())
        result.addmm_(folded, _projection(columns, width, _COLUMNS, device))
    return result


def is_varied(tensor: Any) -> bool:
    """Whether a sample of a tensor's values looks drawn or trained, and not filled in."""
    with unseen():
        held = local(tensor).detach()
        if not is_dense(held):
            return False
        flat = held.flatten()
        return len(set(flat[:: len(flat) // _WHOLE + 1].tolist())) > _MOST_CONSTANTS


def added(first: Sketch, second: Sketch) -> Sketch:
    """The sketch of the sum of two tensors."""
    return Sketch(first.part, (first.vector + second.vector).astype(np.float32).tobytes())


def volume(value: Any) -> float | None:
    """The sum of the magnitudes of a batch's first tensor, which adds up when batches are joined."""
    with uncounted():
        first = next((tensor for tensor in tensors_in(value) if tensor.dim()), None)
        if first is None or is_dtensor(first) or not is_dense(first):
            return None
        return float((first if first.is_complex() else first.float()).abs().sum())


def checksum(value: Any) -> int:
    """A checksum of a batch's tensors. One that is spread over the ranks is one batch, so only its shape counts."""
    total = 0
    with uncounted():
        for tensor in tensors_in(value):
            if not tensor.is_nested:
                total = zlib.crc32(repr(tuple(tensor.shape)).encode(), total)
            if is_whole(tensor) and is_dense(tensor) and tensor.numel():
                flat = local(tensor).detach().flatten()
                picked = flat[:: len(flat) // _CHUNK + 1].cpu().clone(memory_format=torch.contiguous_format)
                total = zlib.crc32(picked.view(torch.uint8).numpy().tobytes(), total)
    return total
