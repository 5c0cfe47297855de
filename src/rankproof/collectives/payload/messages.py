"""The payload of a case: each rank's input and right output for each call, computed without the other ranks."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

from rankproof.collectives.payload.mixing import mix
from rankproof.collectives.payload.stream import Segment, Windows
from rankproof.collectives.payload.values import PatternRecipe, Recipe, moved_bytes, moved_patterns
from rankproof.model.cases import DTYPES, PATTERN_VALUES, Case
from rankproof.model.meaning import Flow, buffer_counts, flows, input_count
from rankproof.units import KIB

# A table fits the cache, and a stream shows it one block at a time.
_TABLE, _BLOCK = 512 * KIB, 64 * KIB
# A reduction's table takes one pass for each active rank. The long one is worth that only for sums of a few ranks,
# which the diagnosis takes apart.
_MANY_ACTIVE, _SHORT_TABLE, _SHORT_BLOCK = 64, 64 * KIB, 32 * KIB
_MOST_REDUCED_ELEMENTS = 1 << 17
_PART = 12_288
# Elements between the lanes of short inputs, so that reading past one does not find the next.
_LANE_GAP = 19


@dataclass(frozen=True)
class Tables:
    """The tables behind every case with one seed, dtype, reduction and group size."""

    seed: int
    dtype: str | None
    recipe: Recipe | None
    span: int
    block: int
    pattern: str | None = None
    """For data that is only moved, which of `PATTERN_VALUES` it has."""

    def of(self, rank: int | None) -> bytes:
        """A rank's own table, or with None the reduction's. Ranks that only move data share one."""
        return _build(self, rank if self.recipe else None)


@lru_cache(maxsize=48)
def _build(tables: Tables, rank: int | None) -> bytes:
    length, recipe = tables.span + tables.block, tables.recipe
    if tables.pattern and tables.dtype:
        return moved_patterns(tables.seed, tables.dtype, tables.pattern, length)
    if recipe is None:
        return moved_bytes(tables.seed, tables.dtype, length)
    # In parts that fit the cache, which is twice as fast as whole.
    count = length // DTYPES[recipe.dtype].size
    parts = (np.arange(start, min(start + _PART, count)) for start in range(0, count, _PART))
    return b"".join((recipe.result(at) if rank is None else recipe.contribution(rank, at)).tobytes() for at in parts)


@lru_cache(maxsize=512)
def tables_for(seed: int, dtype: str, reduction: str | None, values: str, group_size: int) -> Tables:
    """The tables for a kind of case. Their bytes are built only when they are asked for."""
    if reduction is None:
        pattern = values if values in PATTERN_VALUES else None
        return Tables(seed, dtype if dtype == "bool" or values != "whole" else None, None, _TABLE, _BLOCK, pattern)
    recipe = Recipe(seed, dtype, reduction, values, group_size)
    span, block = min(_TABLE, _MOST_REDUCED_ELEMENTS * DTYPES[dtype].size), _BLOCK
    if recipe.active > _MANY_ACTIVE or reduction != "sum":
        span, block = _SHORT_TABLE, _SHORT_BLOCK
    if values in PATTERN_VALUES:
        recipe = PatternRecipe(seed, dtype, reduction, values, group_size, span + block)
    return Tables(seed, dtype, recipe, span, block)


@cache
def _prime_below(number: int) -> int:
    return next(n for n in range(number, 1, -1) if all(n % d for d in range(2, int(n**0.5) + 1)))


class Payload:
    """A case's data under one seed. Calls are told apart by their serial number; ranks are places in the group."""

    def __init__(self, case: Case, seed: int, world: int) -> None:
        self.case = case
        self.seed = seed
        self.group_size = case.group_size(world)
        self.tables = tables_for(seed, case.dtype, case.reduce, case.values, self.group_size)
        self._item = case.itemsize
        # A prime period keeps any two blocks of a call from showing the same window.
        self._period = _prime_below(self.tables.span // self._item)
        longest, block = buffer_counts(case, self.group_size)[0], self.tables.block // self._item
        self._lane = (longest + _LANE_GAP, 0) if longest < block else (0, longest // block + 1)
        self._latest = (-1, Windows(0, 0, 0, 0))
        self._sender = (-1, b"", 0)

    def windows(self, serial: int, rank: int | None = None) -> Windows:
        """Which parts of the table a call shows.

        A reduction's inputs share their windows. Inputs that are only moved share a table, each in its own lane.
        """
        if self._latest[0] != serial:
            self._latest = (serial, self._draw_windows(serial))
        shared = self._latest[1]
        if not rank or self.tables.recipe is not None:
            return shared
        lane = self._lane[0] * self._item + self._lane[1] * shared.step
        if lane % shared.period == 0:
            lane += self._item
        return Windows((shared.first + rank * lane) % shared.period, shared.step, shared.block, shared.period)

    def _draw_windows(self, serial: int) -> Windows:
        item, period, group_size = self._item, self._period, self.group_size
        block = self.tables.block // item
        first = drawn = mix(self.seed, serial)
        # A step a little over the block keeps neighbouring blocks apart in the table.
        step = block + 1 + (drawn >> 40) % (block // 2)
        if step % period == 0:
            step += 1
        if self.tables.recipe is not None:
            # Call after call walks on through the lead's rotation, so that a few small calls see every rank.
            first = drawn % (period // group_size or 1) * group_size + serial * self.case.count % group_size
        return Windows(first % period * item, step * item, block * item, period * item)

    def input(self, serial: int, rank: int) -> Segment:
        """What a rank sends in a call."""
        if self._sender[0] != rank:
            self._sender = (rank, self.tables.of(rank), input_count(self.case, self.group_size, rank) * self._item)
        _, table, length = self._sender
        return Segment(table, self.windows(serial, rank), 0, length)

    @cached_property
    def _result_table(self) -> bytes:
        return self.tables.of(None)

    def output(self, serial: int, rank: int) -> list[Segment]:
        """What a rank must receive in a call."""
        return self.deliver(serial, flows(self.case, self.group_size, rank))

    def deliver(self, serial: int, incoming: list[Flow]) -> list[Segment]:
        """`output`, for a caller that has worked out the flows already."""
        table, item = self._result_table, self._item
        return [
            Segment(table, self.windows(serial, flow.source), flow.start * item, flow.count * item) for flow in incoming
        ]
