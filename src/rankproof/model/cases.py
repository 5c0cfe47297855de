"""The vocabulary of collective calls, shared by the sweep and the back ends: ops, dtypes, reductions and cases."""

from dataclasses import dataclass, replace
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

ONE_WAY_API = "one-way"
"""A broadcast within a pair, made as one message, so that a link is timed one way and with no algorithm around it."""

LAYOUTS = ("contiguous", "offset", "unaligned", "strided", "column", "transposed", "3d")
DENSE_LAYOUTS = frozenset({"contiguous", "offset", "unaligned", "3d"})
"""Those whose logical order is the order in memory, with no gaps."""
FLAT_LAYOUTS = frozenset({"contiguous", "offset", "unaligned", "strided", "column"})
"""Those of one dimension, which are the only ones that uneven pieces can have."""
PATTERN_VALUES = ("special", "runs", "zeros")
"""Values that hold bit patterns which a transport may treat specially: singly, in long runs, or nothing but zeros."""
VALUES = ("whole", "full", "subnormal", "infinite", "nan", "overflow", *PATTERN_VALUES)
OPEN_VALUES = frozenset({"nan", "overflow"})
"""Values whose result the libraries' documents leave open: a difference is a note, never a failure."""

PACES = {
    "steady": ("steady",),
    "burst": ("burst",),
    "burst-overwrite": ("burst",),
    "skewed": ("skewed",),
    "burst-skewed": ("burst", "skewed"),
}
"""Each value of `Case.pace`, the simplest first, with the values of --pace that it takes to run it."""

# Which calls of a mixed burst are the larger kind. These are de Bruijn sequences: taken as a ring, the long one has
# every order of four calls, and the short one every order of two.
_LONG_BURST, _SHORT_BURST = (1, 1, 1, 1, 0, 1, 1, 0, 0, 1, 0, 1, 0, 0, 0, 0), (1, 1, 0, 0)
_LARGEST_IN_LONG_BURST = 1 << 20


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
    def real(self) -> "DType":
        """The type of each part of a complex number. Any other type is its own."""
        return DTYPES[f"float{4 * self.size}"] if self.family == "complex" else self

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
        has_patterns = reduction is None or (reduction == "sum" and self.family != "bool")
        return (*self.value_ranges(reduction), *(PATTERN_VALUES if has_patterns else ()))

    def value_ranges(self, reduction: str | None) -> tuple[str, ...]:
        """Those of `value_sets` that are chosen as numbers, and not as patterns of bits."""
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
class Partner:
    """The other kind of call in a mixed burst. It has the case's own dtype and group, and the first root."""

    op: str
    count: int
    reduce: str | None = None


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
    pace: str = "steady"
    partner: Partner | None = None

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def size(self) -> int:
        """The bytes in `count` elements."""
        return self.count * self.itemsize

    @property
    def in_flight(self) -> int:
        """How many calls are under way at once."""
        return 3 if self.mode in ("in-flight", "lazy-batch") else 1

    @property
    def is_burst(self) -> bool:
        return "burst" in PACES[self.pace]

    @property
    def is_skewed(self) -> bool:
        return "skewed" in PACES[self.pace]

    @property
    def overwrites_input(self) -> bool:
        return self.pace == "burst-overwrite"

    @property
    def depth(self) -> int:
        """How many calls make a round: they are prepared together, and checked after the last."""
        return len(self._burst) if self.is_burst else self.in_flight

    @property
    def _burst(self) -> tuple[int, ...]:
        count = max(self.count, self.partner.count if self.partner else 0)
        return _LONG_BURST if count * self.itemsize <= _LARGEST_IN_LONG_BURST else _SHORT_BURST

    def swapped(self) -> "Case":
        """The same mixed burst, as a case of the partner's calls. Without a partner, the case itself."""
        if (partner := self.partner) is None:
            return self
        mine = Partner(self.op, self.count, self.reduce)
        return replace(self, op=partner.op, count=partner.count, reduce=partner.reduce, root=0, partner=mine)

    def call_at(self, serial: int) -> "Case":
        """The case of the call with this serial number: this one, or in a mixed burst perhaps `swapped`."""
        if self.partner is None:
            return self
        is_larger = (self.count, self.op) >= (self.partner.count, self.partner.op)
        return self if bool(self._burst[serial % len(self._burst)]) == is_larger else self.swapped()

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
