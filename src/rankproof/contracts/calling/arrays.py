"""Arguments that hold arrays. They travel as plain data, and the arrays are made where the function runs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from rankproof.contracts.contract import Args, AsArray


@dataclass(frozen=True)
class ArrayLibrary:
    """A library whose arrays a function may want."""

    noun: str
    """What one of its arrays is called."""
    module: str
    constructor: str
    """The module's function that copies a numpy array."""
    packages: tuple[str, ...]
    """The packages that define its array types."""

    def owns(self, value: object) -> bool:
        return any(kind.__module__.partition(".")[0] in self.packages for kind in type(value).__mro__)


LIBRARIES = (
    ArrayLibrary("numpy array", "numpy", "array", ("numpy",)),
    ArrayLibrary("torch tensor", "torch", "tensor", ("torch",)),
    ArrayLibrary("MLX array", "mlx.core", "array", ("mlx",)),
    ArrayLibrary("JAX array", "jax.numpy", "array", ("jax", "jaxlib")),
)


class ArrayArgs(list[Any]):
    """Arguments in which each `AsArray` stands for a float32 array of `library`."""

    def __init__(self, args: Args, library: ArrayLibrary, *, may_import: bool) -> None:
        super().__init__(args)
        self.library, self.may_import = library, may_import

    def build(self) -> Args | None:
        """Fresh arguments with real arrays. None if the library is not at hand."""
        if not self.may_import and self.library.module not in sys.modules:
            return None
        try:
            construct = getattr(import_module(self.library.module), self.library.constructor)
            construct(np.zeros(1, np.float32))
        except Exception:  # A framework that is installed may still lack a driver or a shared library.
            return None
        return [_build(argument, construct) for argument in self]


def _build(value: Any, construct: Callable[[Any], Any]) -> Any:
    if isinstance(value, AsArray):
        return construct(np.array(value.numbers, np.float32))
    if isinstance(value, list):
        return [_build(item, construct) for item in value]
    return value


def library_of(result: object, depth: int = 2) -> ArrayLibrary | None:
    """The library of a result that is an array, or that ends in one, as `[[slot, sum]]` does."""
    if depth and (type(result) is list or type(result) is tuple) and result:
        return library_of(result[-1], depth - 1)
    return next((library for library in LIBRARIES if library.owns(result)), None)
