"""torch's spelling of the ops that a digest takes. None of them waits for a device."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch

from rankproof.interception.tensors import unseen
from rankproof.traffic.checks.digests import NO_CACHE, weights
from rankproof.units import MIB


class TorchArrays:
    def describe(self, array: Any) -> tuple[str, int]:
        return dtype_name(array.dtype), array.nbytes

    def snapshot(self, array: Any) -> Any:
        if array.is_cpu and array.is_contiguous():
            return ctypes.string_at(array.data_ptr(), array.nbytes)  # A tenth of the cost of the ops below.
        with self.unseen():
            return self.fetch(array.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8))

    @contextmanager
    def unseen(self) -> Iterator[None]:
        with unseen(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
            yield

    def cached_bytes(self, array: Any) -> int:
        return MIB * torch.get_num_threads() if array.is_cpu else NO_CACHE

    def fetch(self, array: Any) -> Any:
        return array.to("cpu", non_blocking=True).numpy()

    def plain(self, array: Any) -> Any:
        return array.detach()

    def constant(self, name: str, length: int, like: Any) -> Any:
        return _first_weights(name, length, like.device)

    def cast(self, array: Any, dtype: str) -> Any:
        return array if array.dtype is (target := getattr(torch, dtype)) else array.to(target)

    def reinterpret(self, vector: Any, dtype: str) -> Any:
        target = getattr(torch, dtype)
        if vector.stride(0) != 1 or vector.storage_offset() * vector.itemsize % target.itemsize:
            vector = vector.clone(memory_format=torch.contiguous_format)
        return vector.view(target)

    def split(self, array: Any, parts: int) -> Any:
        return array.chunk(parts)

    def join(self, arrays: list[Any], axis: int) -> Any:
        return torch.cat(arrays, axis)

    def project(self, matrix: Any, vector: Any) -> Any:
        # On CUDA, torch turns TF32 off for a product with a vector. On a CPU it does not.
        return (matrix * vector).sum(-1) if matrix.is_cpu and _cpu_rounds_products() else torch.mv(matrix, vector)

    def norms(self, matrix: Any) -> Any:
        return torch.linalg.vector_norm(matrix, dim=-1)

    def peak(self, vector: Any) -> Any:
        # On a CPU the norm takes half the time of the maximum, but four times as long in float16.
        return (vector.max() if vector.dtype is torch.float16 else self.norms(vector)).reshape(1)


TORCH_ARRAYS = TorchArrays()


@cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _weights_on(name: str, device: Any) -> Any:
    return torch.from_numpy(weights(name)).to(device)


@lru_cache(maxsize=1024)
def _first_weights(name: str, length: int, device: Any) -> Any:
    return _weights_on(name, device)[:length]


def _cpu_rounds_products() -> bool:
    if (settings := getattr(torch.backends.mkldnn, "matmul", None)) is None:
        return bool(torch.get_float32_matmul_precision() != "highest")
    return settings.fp32_precision not in ("none", "ieee")
