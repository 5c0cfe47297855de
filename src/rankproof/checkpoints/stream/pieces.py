"""Which parts of a shard lie in a block of its record, whatever its strides."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from rankproof.checkpoints.description import Shape, Shard, row_major


def reach(shard: Shard) -> int:
    """The element of the record after the shard's last."""
    if shard.strides is None:
        return shard.first + shard.count
    return shard.first + 1 + sum((size - 1) * stride for size, stride in zip(shard.sizes, shard.strides, strict=True))


def pieces(shard: Shard, block: NDArray[np.void], low: int) -> Iterator[tuple[Shape, NDArray[np.void]]]:
    """Boxes, as their place in the tensor and their values. `block` holds the record's elements from `low` on."""
    strides = shard.strides or row_major(shard.sizes)
    steps = tuple(stride * block.itemsize for stride in strides)
    high = low + len(block)
    pending = [(shard.offsets, shard.sizes, shard.first)]
    while pending:
        corner, sizes, first = pending.pop()
        span = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if first >= high or first + span < low:
            continue
        if low <= first and first + span < high:
            yield corner, np.ndarray(sizes, block.dtype, block.data, (first - low) * block.itemsize, steps)
            continue
        # Cut along the widest stride: the slices wholly inside make one box, and those at the edges are cut further.
        axis = max((axis for axis, size in enumerate(sizes) if size > 1), key=strides.__getitem__)
        stride, count = strides[axis], sizes[axis]
        inner = span - (count - 1) * stride
        touched = range(max(0, -((first + inner - low) // stride)), min(count, (high - 1 - first) // stride + 1))
        inside = range(max(0, -((first - low) // stride)), min(count, (high - 1 - first - inner) // stride + 1))
        edges = [*range(touched.start, inside.start), *range(inside.stop, touched.stop)] if inside else touched
        for start, length in [(edge, 1) for edge in edges] + ([(inside.start, len(inside))] if inside else []):
            moved = (*corner[:axis], corner[axis] + start, *corner[axis + 1 :])
            pending.append((moved, (*sizes[:axis], length, *sizes[axis + 1 :]), first + start * stride))
