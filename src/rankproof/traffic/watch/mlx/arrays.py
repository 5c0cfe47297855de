"""MLX's spelling of the ops that a digest takes."""

from functools import cache
from typing import Any

import mlx.core as mx

from rankproof.traffic.checks.digests import NO_CACHE, weights


class MlxArrays:
    def describe(self, array: Any) -> tuple[str, int]:
        return str(array.dtype).removeprefix("mlx.core."), array.nbytes

    def snapshot(self, array: Any) -> Any:
        return self.plain(array).reshape(-1).view(mx.uint8)

    def fetch(self, array: Any) -> Any:
        return array

    def unseen(self) -> Any:
        return mx.stream(mx.cpu)  # Where MLX runs the call itself.

    def cached_bytes(self, array: Any) -> int:
        return NO_CACHE

    def plain(self, array: Any) -> Any:
        return mx.stop_gradient(array)

    def constant(self, name: str, length: int, like: Any) -> Any:
        return _weights(name)[:length]

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(getattr(mx, dtype))

    def reinterpret(self, vector: Any, dtype: str) -> Any:
        return vector.view(getattr(mx, dtype))

    def split(self, array: Any, parts: int) -> Any:
        return [array]

    def join(self, arrays: list[Any], axis: int) -> Any:
        return mx.concatenate(arrays, axis=axis)

    def project(self, matrix: Any, vector: Any) -> Any:
        return matrix @ vector

    def norms(self, matrix: Any) -> Any:
        return mx.linalg.norm(matrix, axis=-1)

    def peak(self, vector: Any) -> Any:
        return vector.max(keepdims=True)


@cache
def _weights(name: str) -> Any:
    return mx.array(weights(name), dtype=getattr(mx, name))
