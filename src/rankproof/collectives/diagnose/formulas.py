"""Guesses that are an elementwise function of the ranks' inputs: screened on a few wrong elements first."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from rankproof.collectives.diagnose.guess import Guess
from rankproof.collectives.diagnose.inquiry import Inquiry
from rankproof.collectives.payload.stream import read_joined
from rankproof.model.cases import Array

SAMPLE = 24
# Up to this many ranks, their tables are built and kept; beyond it, values are computed where they are needed.
_TABLED_RANKS = 16
_LONG_SPAN = 1 << 15


class Operands:
    """The right result, and each rank's contribution to it, at some positions of the payload's tables."""

    def __init__(self, inquiry: Inquiry, right: Array, positions: Array | None) -> None:
        self.right = right
        self._payload, self._dtype, self._positions = inquiry.payload, inquiry.dtype.numpy, positions

    def of(self, rank: int) -> Array:
        tables = self._payload.tables
        assert tables.recipe is not None and self._positions is not None
        if "matrix" in self.__dict__:
            row: Array = self.matrix[rank]
            return row
        if self._payload.size <= _TABLED_RANKS:
            return np.frombuffer(tables.of(rank), self._dtype)[self._positions]
        return tables.recipe.contribution(rank, self._positions)

    def each(self) -> Iterator[Array]:
        return map(self.of, range(self._payload.size))

    @cached_property
    def matrix(self) -> Array:
        """One row a rank. For samples only."""
        recipe, size = self._payload.tables.recipe, self._payload.size
        assert recipe is not None and self._positions is not None
        if size <= _TABLED_RANKS:
            return np.stack(list(self.each()))
        ranks: Any = np.repeat(np.arange(size), len(self._positions))
        return recipe.contribution(ranks, np.tile(self._positions, size)).reshape(size, -1)


Formula = Callable[[Operands], Array]


class Sample(Operands):
    """The next few wrong elements."""

    def __init__(self, inquiry: Inquiry, start: int, most: int = SAMPLE) -> None:
        indices, dtype = inquiry.wrong_elements(start, most), inquiry.dtype.numpy
        self.inquiry, self.indices = inquiry, indices
        self.observed: Array = inquiry.damage.observed.view(dtype)[indices]
        if inquiry.case.reduce is None:
            item = dtype.itemsize
            right = np.concatenate([inquiry.damage.expected(index * item, (index + 1) * item) for index in indices])
            super().__init__(inquiry, right.view(dtype), None)
        else:
            positions = _positions(inquiry, indices)
            super().__init__(inquiry, np.frombuffer(inquiry.payload.tables.of(None), dtype)[positions], positions)
            _ = self.matrix

    def agreement(self, predicted: Array, *, roughly: bool = False) -> Array:
        """For each row of predictions, how many of the sample's elements it gets right before its first miss."""
        predicted = np.ascontiguousarray(predicted).reshape(-1, len(self.observed))
        item = self.observed.dtype.itemsize
        same = (predicted.view(np.uint8) == self.observed.view(np.uint8)).reshape(len(predicted), -1, item).all(axis=2)
        if roughly:
            mine, seen = predicted.astype(np.complex128), self.observed.astype(np.complex128)
            same |= 16 * abs(mine - seen) < abs(seen - self.right.astype(np.complex128))
        leading: Array = np.where(same.all(axis=1), same.shape[1], same.argmin(axis=1))
        return leading

    def best(self, candidates: Iterable[tuple[Formula, Guess]], keep: int = 2) -> list[Guess]:
        """Those that agree the longest, cheapest first, each made ready to predict any part of the output."""
        scored = [
            (int(self.agreement(formula(self), roughly=guess.rounds_from is not None)[0]), formula, guess)
            for formula, guess in candidates
        ]
        longest = max((length for length, _, _ in scored), default=0)
        kept = sorted((each for each in scored if each[0] == longest > 0), key=lambda each: each[2].cost)[:keep]
        return [replace(guess, predict=_predictor(self.inquiry, formula)) for _, formula, guess in kept]


def unbound(low: int, high: int) -> Array:
    """Stands for `Guess.predict` until `Sample.best` has chosen the formula."""
    raise AssertionError


def _positions(inquiry: Inquiry, indices: Array) -> Array:
    segment, item = inquiry.damage.segments[0], inquiry.dtype.size
    positions: Array = segment.windows.locate(segment.start + indices * item) // item
    return positions


def _predictor(inquiry: Inquiry, formula: Formula) -> Callable[[int, int], Array]:
    damage, dtype, reduces = inquiry.damage, inquiry.dtype.numpy, inquiry.case.reduce is not None

    @cache
    def whole_table() -> bytes:
        right = np.frombuffer(inquiry.payload.tables.of(None), dtype)
        return formula(Operands(inquiry, right, np.arange(len(right)))).tobytes()

    def predict(low: int, high: int) -> Array:
        if high - low > _LONG_SPAN and damage.last - damage.first > 4 * _LONG_SPAN:
            return read_joined([replace(each, table=whole_table()) for each in damage.segments], low, high)
        indices = np.arange(low // dtype.itemsize, high // dtype.itemsize)
        operands = Operands(
            inquiry, damage.expected(low, high).view(dtype), _positions(inquiry, indices) if reduces else None
        )
        if reduces and len(indices) * inquiry.payload.size <= 1 << 18:
            _ = operands.matrix
        return np.ascontiguousarray(formula(operands)).view(np.uint8).ravel()

    return predict
