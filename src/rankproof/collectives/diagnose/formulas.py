"""Support for hypotheses that are an elementwise function of the ranks' inputs.

There are hundreds of these, so each is first screened on a few wrong elements, and only the best meet the buffer.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from rankproof.collectives.diagnose.context import DiagnosisContext
from rankproof.collectives.diagnose.hypothesis import Hypothesis
from rankproof.collectives.payload.stream import read_joined
from rankproof.model.cases import Array

SAMPLE = 24
# Up to this many ranks, their tables are built and kept; beyond it, values are computed where they are needed.
_TABLED_RANKS = 16
# For more bytes than this, it is cheaper to apply a formula to the whole table once.
_LONG_SPAN = 1 << 15
_MOST_MATRIX_ELEMENTS = 1 << 18


class Operands:
    """The right result, and each rank's contribution to it, at some positions of the payload's tables."""

    def __init__(self, context: DiagnosisContext, right: Array, positions: Array | None) -> None:
        self.right = right
        self._payload, self._dtype, self._positions = context.payload, context.dtype.numpy, positions

    def of(self, rank: int) -> Array:
        """One rank's contribution."""
        tables = self._payload.tables
        assert tables.recipe is not None and self._positions is not None
        if "matrix" in self.__dict__:
            row: Array = self.matrix[rank]
            return row
        if self._payload.group_size <= _TABLED_RANKS:
            return np.frombuffer(tables.of(rank), self._dtype)[self._positions]
        return tables.recipe.contribution(rank, self._positions)

    def inputs(self) -> Iterator[Array]:
        return map(self.of, range(self._payload.group_size))

    @cached_property
    def matrix(self) -> Array:
        """All contributions, one row per rank. Once it is built, `of` reads from it. For few positions only."""
        recipe, size = self._payload.tables.recipe, self._payload.group_size
        assert recipe is not None and self._positions is not None
        if size <= _TABLED_RANKS:
            return np.stack(list(self.inputs()))
        ranks: Any = np.repeat(np.arange(size), len(self._positions))
        return recipe.contribution(ranks, np.tile(self._positions, size)).reshape(size, -1)


Formula = Callable[[Operands], Array]


class Sample(Operands):
    """The operands at the next few wrong elements, with what was observed there."""

    def __init__(self, context: DiagnosisContext, start: int, most: int = SAMPLE) -> None:
        indices, dtype = context.wrong_elements(start, most), context.dtype.numpy
        self.context, self.indices = context, indices
        self.observed: Array = context.diff.observed.view(dtype)[indices]
        if context.case.reduce is None:
            item = dtype.itemsize
            right = np.concatenate([context.diff.expected(index * item, (index + 1) * item) for index in indices])
            super().__init__(context, right.view(dtype), None)
        else:
            positions = _positions(context, indices)
            super().__init__(context, np.frombuffer(context.payload.tables.of(None), dtype)[positions], positions)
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

    def best(self, candidates: Iterable[tuple[Formula, Hypothesis]], keep: int = 2) -> list[Hypothesis]:
        """The candidates that agree the longest, the cheapest first, each ready to predict any part of the output."""
        scored = [
            (int(self.agreement(formula(self), roughly=hypothesis.rounds_from is not None)[0]), formula, hypothesis)
            for formula, hypothesis in candidates
        ]
        longest = max((length for length, _, _ in scored), default=0)
        kept = sorted(
            ((formula, hypothesis) for length, formula, hypothesis in scored if length == longest > 0),
            key=lambda pair: pair[1].cost,
        )[:keep]
        return [replace(hypothesis, predict=_predictor(self.context, formula)) for formula, hypothesis in kept]


def unbound(low: int, high: int) -> Array:
    """Stands for `Hypothesis.predict` until `Sample.best` has chosen the formula."""
    raise AssertionError


def _positions(context: DiagnosisContext, indices: Array) -> Array:
    """Where in the payload's tables these elements of the output lie."""
    segment, item = context.diff.segments[0], context.dtype.size
    positions: Array = segment.windows.locate(segment.start + indices * item) // item
    return positions


def _predictor(context: DiagnosisContext, formula: Formula) -> Callable[[int, int], Array]:
    """A `predict` function for a formula."""
    diff, dtype, reduces = context.diff, context.dtype.numpy, context.case.reduce is not None

    @cache
    def whole_table() -> bytes:
        right = np.frombuffer(context.payload.tables.of(None), dtype)
        return formula(Operands(context, right, np.arange(len(right)))).tobytes()

    def predict(low: int, high: int) -> Array:
        if high - low > _LONG_SPAN and diff.last - diff.first > 4 * _LONG_SPAN:
            return read_joined([replace(segment, table=whole_table()) for segment in diff.segments], low, high)
        indices = np.arange(low // dtype.itemsize, high // dtype.itemsize)
        operands = Operands(
            context, diff.expected(low, high).view(dtype), _positions(context, indices) if reduces else None
        )
        if reduces and len(indices) * context.payload.group_size <= _MOST_MATRIX_ELEMENTS:
            _ = operands.matrix
        return np.ascontiguousarray(formula(operands)).view(np.uint8).ravel()

    return predict
