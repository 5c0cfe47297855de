"""One call's inputs, and the results that `meaning.py` derives from them. Ranks are places in the group."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np

from rankproof.backends.protocol import View
from rankproof.collectives.payload.messages import Payload, Tables
from rankproof.collectives.payload.values import Recipe
from rankproof.model.cases import DTYPES, Array, Case
from rankproof.model.meaning import Flow, fold

# Elements worked on at once, so that they stay in the cache.
_BATCH = 16_384


def read_view(view: View) -> Array:
    """A buffer's bytes in logical order: the buffer itself where it is contiguous, and otherwise a copy."""
    return np.ascontiguousarray(_raw(view)).reshape(-1).view(np.uint8)


def write_view(view: View, data: Array) -> None:
    """Write bytes in logical order into a buffer of any layout."""
    raw = _raw(view)
    raw[...] = data.view(raw.dtype).reshape(raw.shape)


def _raw(view: View) -> Array:
    return view.numpy().view(f"V{view.dtype.size}" if view.dtype.size > 8 else f"u{view.dtype.size}")


def combine(reduction: str, inputs: Iterable[Array]) -> Array:
    """`fold`, short of an average's division."""
    return fold("sum" if reduction == "avg" else reduction, inputs, 1)


class Peers(ABC):
    """All ranks' inputs to one call. What its methods return may be shared, and must not be written to."""

    def __init__(self, case: Case, group_size: int) -> None:
        self._group_size = group_size
        self._dtype = DTYPES[case.dtype].numpy
        self._totals: dict[tuple[str, int, int, frozenset[int]], Array] = {}

    @abstractmethod
    def pieces(self, senders: Sequence[int], start: int, count: int) -> Iterator[Array]:
        """`count` elements from `start` of each sender's input."""

    def piece(self, sender: int, flow: Flow) -> Array:
        return next(self.pieces([sender], flow.start, flow.count))

    def reduced(
        self, reduction: str, flow: Flow, without: frozenset[int] = frozenset(), instead: Iterable[Array] = ()
    ) -> Array:
        """The reduction of a flow, with other data in the place of some ranks' contributions."""
        key = (reduction, flow.start, flow.count, without)
        if len(without) < self._group_size and key not in self._totals:
            self._totals[key] = self._total(*key)
        return fold(reduction, chain([self._totals[key]] if key in self._totals else [], instead), self._group_size)

    def output(self, reduction: str | None, flows: list[Flow]) -> Array:
        """A rank's output, as bytes that are the caller's own."""
        parts = [
            self.reduced(reduction or "", flow) if flow.source is None else self.piece(flow.source, flow)
            for flow in flows
        ]
        return np.concatenate([part.view(np.uint8) for part in parts])

    def _total(self, reduction: str, start: int, count: int, without: frozenset[int]) -> Array:
        return combine(
            reduction, self.pieces([rank for rank in range(self._group_size) if rank not in without], start, count)
        )


class HeldPeers(Peers):
    """Every rank's input is at hand, as bytes."""

    def __init__(self, case: Case, inputs: Sequence[Array | None]) -> None:
        super().__init__(case, len(inputs))
        self._inputs = [np.empty(0, self._dtype) if data is None else data.view(self._dtype) for data in inputs]

    def pieces(self, senders: Sequence[int], start: int, count: int) -> Iterator[Array]:
        return (self._inputs[sender][start : start + count] for sender in senders)


class DrawnPeers(Peers):
    """Too many ranks to hold their inputs: the elements that are asked for are drawn from the payload."""

    def __init__(self, payload: Payload, serial: int) -> None:
        super().__init__(payload.case, payload.group_size)
        self._payload, self._serial = payload, serial
        self._item = payload.case.itemsize

    def pieces(self, senders: Sequence[int], start: int, count: int) -> Iterator[Array]:
        if (recipe := self._payload.tables.recipe) is not None:
            return chain.from_iterable(_contributions(recipe, np.array(senders), self._positions(start, count)))
        low, high = start * self._item, (start + count) * self._item
        return (self._payload.input(self._serial, sender).read(low, high).view(self._dtype) for sender in senders)

    def _positions(self, start: int, count: int) -> Array:
        return self._payload.windows(self._serial).locate(np.arange(start, start + count) * self._item) // self._item

    def _total(self, reduction: str, start: int, count: int, without: frozenset[int]) -> Array:
        # All ranks show the same window of their tables, so each position is reduced once for all calls.
        tables, positions = self._payload.tables, self._positions(start, count)
        assert tables.recipe is not None
        memo = _memo(tables, reduction, without)
        if len(fresh := np.unique(positions[~memo.known[positions]])):
            batches = _contributions(tables.recipe, np.delete(np.arange(self._group_size), list(without)), fresh)
            memo.values[fresh] = combine(reduction, (_combine_rows(reduction, rows) for rows in batches))
            memo.known[fresh] = True
        total: Array = memo.values[positions]
        return total


@dataclass(frozen=True)
class _Memo:
    """A reduction's results at the table positions where they have been computed."""

    values: Array
    known: Array


@lru_cache(maxsize=16)
def _memo(tables: Tables, reduction: str, without: frozenset[int]) -> _Memo:
    dtype = DTYPES[tables.dtype or "uint8"]
    count = (tables.span + tables.block) // dtype.size
    return _Memo(np.zeros(count, dtype.numpy), np.zeros(count, bool))


def _contributions(recipe: Recipe, ranks: Array, positions: Array) -> Iterator[Array]:
    """The ranks' values at these positions, one row per rank, some rows at a time."""
    step = max(1, _BATCH // max(1, len(positions)))
    for some in (ranks[at : at + step] for at in range(0, len(ranks), step)):
        values = recipe.contribution(np.repeat(some, len(positions)), np.tile(positions, len(some)))  # type: ignore[arg-type]
        yield values.reshape(len(some), len(positions))


def _combine_rows(reduction: str, rows: Array) -> Array:
    while (half := len(rows) // 2) > 0:
        rows = np.concatenate([combine(reduction, (rows[:half], rows[half : 2 * half])), rows[2 * half :]])
    first: Array = rows[0]
    return first
