"""The vocabulary of collective calls, shared by the sweep and the back ends: ops, dtypes, reductions and cases."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

OPS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "all_to_all",
    "send_recv",
)
REDUCING_OPS = frozenset({"all_reduce", "reduce_scatter", "reduce"})
ROOTED_OPS = frozenset({"broadcast", "reduce", "gather", "scatter"})
REDUCTIONS = ("sum", "max", "min", "prod", "avg", "band", "bor", "bxor", "land", "lor", "lxor")
PIECED_OPS = frozenset({"all_gather", "reduce_scatter", "gather", "scatter", "all_to_all"})
"""Those whose input or output has one piece per rank."""

LAYOUTS = ("contiguous", "offset", "unaligned", "strided", "column", "transposed", "3d")
DENSE_LAYOUTS = frozenset({"contiguous", "offset", "unaligned", "3d"})
"""Those whose logical order is the order in memory, with no gaps."""
FLAT_LAYOUTS = frozenset({"contiguous", "offset", "unaligned", "strided", "column"})
"""Those of one dimension, which are the only ones that uneven pieces can have."""
VALUES = ("whole", "full", "subnormal", "infinite", "nan", "overflow")
OPEN_VALUES = frozenset({"nan", "overflow"})
"""Values whose result the libraries' documents leave open: a difference is a note, never a failure."""


@dataclass(frozen=True)
class DType:
    """An element type, and what can be checked exactly in it."""

    name: str
    family: Literal["signed", "unsigned", "float", "complex", "bool"]
    size: int
    """Bytes per element."""
    digits: int
    """Bits of magnitude that it holds exactly."""

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        # ml_dtypes can take a second to import, so only the types that need it pay.
        dtype: np.dtype[Any] = np.dtype(
            getattr(import_module("ml_dtypes"), self.name) if self._is_foreign else self.name
        )
        return dtype

    @cached_property
    def limits(self) -> Any:
        """A float type's `finfo`."""
        return import_module("ml_dtypes" if self._is_foreign else "numpy").finfo(self.numpy)

    @property
    def _is_foreign(self) -> bool:
        return self.name.startswith(("bfloat", "float8"))

    @property
    def is_integer(self) -> bool:
        return self.family in ("signed", "unsigned")

    @property
    def reductions(self) -> tuple[str, ...]:
        """The reductions that mean something for this type and can be checked exactly."""
        if self.is_integer or self.family == "bool":
            return tuple(name for name in REDUCTIONS if name != "avg")
        if self.family == "complex":
            return ("sum", "prod", "avg")
        # Three or four bits of mantissa leave no room for an exact sum.
        return ("sum", "max", "min", "prod", "avg") if self.size > 1 else ()

    def value_sets(self, reduction: str | None) -> tuple[str, ...]:
        """The values of `Case.values` that mean something with this reduction, "whole" first."""
        if self.family == "bool" or reduction in ("band", "bor", "bxor", "land", "lor", "lxor"):
            return ("whole",)
        if reduction is None or self.family in ("unsigned", "complex"):
            return ("whole", "full")
        if self.family == "signed":
            return ("whole", "full", "overflow") if reduction in ("sum", "prod") else ("whole", "full")
        floats = ("whole", "full", "subnormal", "infinite")
        return (*floats, "nan") if reduction in ("max", "min") else floats


# In the order that a sweep takes them: int32 gives the clearest evidence.
DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("int32", "signed", 4, 31),
        DType("float32", "float", 4, 24),
        DType("uint8", "unsigned", 1, 8),
        DType("bfloat16", "float", 2, 8),
        DType("float16", "float", 2, 11),
        DType("int64", "signed", 8, 63),
        DType("float64", "float", 8, 53),
        DType("int8", "signed", 1, 7),
        DType("int16", "signed", 2, 15),
        DType("uint16", "unsigned", 2, 16),
        DType("uint32", "unsigned", 4, 32),
        DType("uint64", "unsigned", 8, 64),
        DType("bool", "bool", 1, 1),
        DType("complex64", "complex", 8, 24),
        DType("complex128", "complex", 16, 53),
        DType("float8_e4m3fn", "float", 1, 4),
        DType("float8_e5m2", "float", 1, 3),
    )
}


@dataclass(frozen=True, slots=True)
class Case:
    """One way to call one op. The defaults are the plain blocking call on all ranks."""

    op: str
    dtype: str
    count: int
    """Elements that one rank contributes to one rank's output."""
    reduce: str | None = None
    root: int = 0
    """The root's place in the group. In send_recv, each rank sends to the one `root + 1` places on."""
    group: tuple[int, ...] | None = None
    """The world ranks that take part, in the group's order; None for all of them."""
    values: str = "whole"
    input_layout: str = "contiguous"
    output_layout: str = "contiguous"
    api: str = "plain"
    """Which of the library's functions for this op is called. The back end names them."""
    mode: str = "blocking"
    """How the call is started and finished. The back end names the modes."""
    in_place: bool = False
    uneven: bool = False

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def size(self) -> int:
        """The bytes in `count` elements."""
        return self.count * self.itemsize

    @property
    def depth(self) -> int:
        """How many calls are under way at once."""
        return 3 if self.mode in ("in-flight", "lazy-batch") else 1

    @property
    def layouts(self) -> set[str]:
        return {self.input_layout, self.output_layout}

    def group_size(self, world: int) -> int:
        """How many ranks take part, in a job of `world` ranks."""
        return world if self.group is None else len(self.group)

    def place_of(self, world_rank: int) -> int | None:
        """A world rank's place in the group, or None if it takes no part."""
        if self.group is None:
            return world_rank
        return self.group.index(world_rank) if world_rank in self.group else None

    def world_rank(self, place: int) -> int:
        """The world rank at a place in the group."""
        return place if self.group is None else self.group[place]
