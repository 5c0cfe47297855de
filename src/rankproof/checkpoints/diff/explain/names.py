"""Tensors that lie under another name: renamed, exchanged, or in the place of another.

Trying every pair would take time that grows with the square of their number. So tensors are looked up by a few of
their elements, which neither a transposition nor, in the narrower dtype, a cast changes.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from rankproof.aggregate.cover import Box
from rankproof.checkpoints.casts import cast
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.diff.compare import equal, is_varied
from rankproof.checkpoints.diff.explain.forms import aligned, common_dtypes, find_permutation
from rankproof.checkpoints.diff.explain.tensors import as_loaded
from rankproof.checkpoints.diff.stored import StoredView
from rankproof.checkpoints.diff.views import Elements
from rankproof.checkpoints.dtypes import DType

_SHARES = (0.0, 0.25, 0.5, 1.0)
"""Where along the diagonal a tensor is sampled."""
_MOST_RANKED = 64
"""How many tensors with the same sample are ranked by their names."""
_MOST_TRIED = 4
"""How many of those are compared in full."""

OpenTensor = Callable[[str], StoredView]


@dataclass(frozen=True)
class NameMatch:
    """A tensor of the other side that has the same values."""

    name: str
    changes: tuple[str, ...]
    """What else was done to it, in words."""
    is_varied: bool
    """False if it may be constant, so that its values do not tell which tensor it is."""


class TensorIndex:
    """Some tensors of one side, which can be found by their values."""

    def __init__(self, open_tensor: OpenTensor, names: Collection[str]) -> None:
        self._open = open_tensor
        self._samples: dict[Shape, dict[DType, dict[str, Elements]]] = defaultdict(lambda: defaultdict(dict))
        self._lookups: dict[tuple[Shape, DType, DType], dict[bytes, dict[str, None]]] = {}
        self._taken: set[str] = set()
        for name in names:
            with open_tensor(name) as view:
                self._samples[sorted_shape(view.tensor.shape)][view.dtype][name] = _sample(view)

    def take(self, name: str) -> None:
        """Never offer a tensor again."""
        self._taken.add(name)

    def find(self, name: str, view: StoredView, *, as_it_is: bool = False) -> NameMatch | None:
        """The tensor that equals `view` and is named most like it. `as_it_is` rules out a transposition."""
        words = _words(name)
        alike = [other for other in islice(self._candidates(view), _MOST_RANKED) if other != name]
        for other in sorted(alike, key=lambda other: -len(words & _words(other)))[:_MOST_TRIED]:
            with self._open(other) as candidate:
                if (changes := find_changes(view, candidate, as_it_is=as_it_is)) is not None:
                    return NameMatch(other, changes, is_varied(view))
        return None

    def _candidates(self, view: StoredView) -> Iterator[str]:
        sizes = sorted_shape(view.tensor.shape)
        if sizes not in self._samples:
            return
        sample = _sample(view)
        for dtype in sorted(self._samples[sizes], key=lambda dtype: dtype != view.dtype):
            for common in common_dtypes(view.dtype, dtype):
                alike = self._lookup(sizes, dtype, common).get(cast(sample, view.dtype, common).tobytes(), {})
                for name in list(islice(alike, 2 * _MOST_RANKED)):
                    if name in self._taken:
                        del alike[name]
                    else:
                        yield name

    def _lookup(self, sizes: Shape, dtype: DType, common: DType) -> dict[bytes, dict[str, None]]:
        if (sizes, dtype, common) not in self._lookups:
            lookup = self._lookups[sizes, dtype, common] = defaultdict(dict)
            for name, sample in self._samples[sizes][dtype].items():
                lookup[cast(sample, dtype, common).tobytes()][name] = None
        return self._lookups[sizes, dtype, common]


def sorted_shape(shape: Shape) -> Shape:
    """What a transposition leaves of a shape."""
    return tuple(sorted(shape))


def find_changes(one: StoredView, other: StoredView, *, as_it_is: bool = False) -> tuple[str, ...] | None:
    """What besides its name makes one tensor the other, in words. None if nothing does."""
    a, b = as_loaded(one, other)
    changes = () if a.dtype == b.dtype else ("cast",)
    for pair in aligned(a, b):
        if equal(*pair):
            return changes
        if not as_it_is and find_permutation(*pair):
            return ("transposed", *changes)
    return None


def _sample(view: StoredView) -> Elements:
    if not view.count:
        return np.empty(0, f"V{view.dtype.size}")
    places = [tuple(int((size - 1) * share) for size in view.shape) for share in _SHARES]
    return np.concatenate([view.read(Box(place, (1,) * len(place))).reshape(-1) for place in places])


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", name.lower()))
