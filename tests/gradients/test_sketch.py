"""The sketch is one fixed linear map, however it is cut into blocks, and its blocks are small."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rankproof.gradients.watch import sketch as sketching
from rankproof.gradients.watch.sketch import sketch
from rankproof.interception.tensors import tensors_in


class LargestTemporary(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.bytes = max([self.bytes, *(made.numel() * made.element_size() for made in tensors_in(result))])
        return result


def projection(size, width):
    signs = np.random.default_rng(width).integers(0, 2, (65_521, width), np.int8) * 2 - 1
    return np.eye(size) if size <= width else signs[np.arange(size) % 65_521] / math.sqrt(width)


@pytest.mark.parametrize("shape", [(40, 50), (3, 70_000), (5000, 3), (17, 130, 90), (2, 3, 9000), (1, 20, 3, 5, 700)])
def test_a_sketch_in_blocks_is_the_projection_of_the_whole_matrix(shape):
    tensor = torch.from_numpy(np.random.default_rng(0).standard_normal(shape[::-1])).permute(*range(len(shape))[::-1])
    whole = tensor.squeeze(0)
    matrices = (whole.reshape(math.prod(whole.shape[:at]), -1) for at in range(1, whole.dim()))
    matrix = min(matrices, key=lambda matrix: sum(matrix.shape)).numpy()
    expected = projection(len(matrix), 16).T @ matrix @ projection(matrix.shape[1], 32)
    assert sketch(tensor).vector == pytest.approx(expected.ravel(), rel=2e-7)


@pytest.mark.parametrize("shape", [(4, 512, 1024), (2, 1 << 20), (1 << 20, 2), (1 << 21,), (2, 2, 1 << 19)])
def test_no_temporary_grows_with_any_dimension(shape):
    tensor = torch.ones(shape, dtype=torch.bfloat16)
    with LargestTemporary() as largest:
        sketch(tensor)
    assert largest.bytes <= 2 << 20


@pytest.mark.parametrize("shape", [(1, 8), (1, 2000), (1, 40, 50)])
def test_an_empty_shard_of_one_row_adds_up_with_the_other(shape, monkeypatch):
    whole = torch.ones(shape)
    expected = sketch(whole).vector
    monkeypatch.setattr(sketching, "is_whole", lambda _: False)
    monkeypatch.setattr(sketching, "local", lambda tensor: tensor[:0])
    monkeypatch.setattr(sketching, "locate", lambda _: ([torch.arange(size) for size in (0, *shape[1:])], "0", 1.0))
    assert sketch(whole).vector.tolist() == [0] * len(expected)
