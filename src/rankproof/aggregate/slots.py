"""reduce-slots: each value is added to the slot that its row declares."""

import gc
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rankproof.aggregate.exact import sum_numbers
from rankproof.aggregate.exact_sums import sum_columns, sum_segments
from rankproof.aggregate.values import (
    PLAIN,
    as_array,
    as_list,
    as_numeric,
    as_record,
    as_value,
    as_whole,
    objects,
    stack,
)
from rankproof.aggregate.workers import ExpectedWorkers, check_workers
from rankproof.errors import UsageError
from rankproof.typechecks import brief


def reduce_slots(rows: Iterable[Any], *, workers: ExpectedWorkers | None = None) -> list[list[Any]]:
    """`[slot, sum]` for every slot that a `[slot, worker, value]` row declares, in slot order.

    Each sum is exact and rounded once, so the order of the rows cannot change a bit of it. With `workers`, a list or
    a mapping from slot to list, raises WorkerError unless each of them gave each slot exactly one row.
    """
    if columns := _columns(rows):
        slots, sums = reduce_slot_arrays(*columns, workers=workers)
        return _pairs(slots.tolist(), sums.tolist() if sums.ndim == 1 else sums)
    declared, senders, values = read_rows(rows)
    groups = defaultdict(list)
    for slot, value in zip(declared, values, strict=True):
        groups[slot].append(value)
    if len(set(map(type, groups))) > 1:
        raise UsageError("the slots mix numbers and strings, which have no order between them")
    if workers is not None:
        check_workers(declared, senders, workers)
    if set(map(type, values)) <= PLAIN:
        return [[slot, sum_numbers(groups[slot])] for slot in sorted(groups)]
    return [[slot, _sum_values(groups[slot], slot)] for slot in sorted(groups)]


def reduce_slot_arrays(
    slots: ArrayLike, senders: ArrayLike | None, values: ArrayLike, *, workers: ExpectedWorkers | None = None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """`reduce_slots` for rows held as three columns. Returns the slots and their sums as two arrays.

    `senders` is the column of workers, and is read only to compare it with `workers`.
    """
    declared, terms = _slot_column(slots), as_numeric(values, "each value")
    if terms.shape[:1] != declared.shape:
        raise UsageError(f"there are {len(declared)} slots but the values have shape {terms.shape}")
    if workers is not None:
        names = as_array(senders, "the senders")
        if names.shape != declared.shape:
            raise UsageError(f"there are {len(declared)} slots but the senders have shape {names.shape}")
        check_workers(declared.tolist(), names.tolist(), workers)
    if not len(declared):
        return declared, terms
    order, ordered = _sort(declared)
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    shape = (len(starts), *terms.shape[1:])
    if not terms.size:
        return declared[order[starts]], np.zeros(shape, terms.dtype)
    # Each element of an array value makes a segment of its own.
    lanes = terms.reshape(len(terms), -1).T.take(order, axis=1)
    sums = sum_segments(lanes.ravel(), (np.arange(len(lanes))[:, None] * len(terms) + starts).ravel())
    return declared[order[starts]], sums.reshape(len(lanes), -1).T.reshape(shape)


def read_rows(rows: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """Check the rows, and return their slots, workers and values as three lists."""
    slots, workers, values = [], [], []
    for place, row in enumerate(as_list(rows, "the rows")):
        try:
            slot, worker, value = as_record(row)
        except (TypeError, ValueError):
            raise UsageError(f"row {place} must be [slot, worker, value], not {brief(row)}") from None
        slots.append(slot if type(slot) is int else _slot(slot, f"the slot of row {place}"))
        workers.append(worker.item() if getattr(worker, "ndim", None) == 0 else worker)
        values.append(value if type(value) in PLAIN else as_value(value, f"the value of row {place}"))
    return slots, workers, values


def _pairs(slots: Iterable[Any], sums: Iterable[Any]) -> list[list[Any]]:
    # While a million lists are made, the cycle collector would scan them again and again, tripling the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return [[slot, total] for slot, total in zip(slots, sums, strict=True)]
    finally:
        if collecting:
            gc.enable()


def _slot(slot: Any, what: str) -> int | str:
    return str(slot) if isinstance(slot, str) else as_whole(slot, what)


def _sum_values(values: list[Any], slot: int | str) -> Any:
    if set(map(type, values)) <= PLAIN:
        return sum_numbers(values)
    return sum_columns(stack([np.asarray(value) for value in values], f"the values of slot {slot!r}"))


def _columns(rows: Any) -> tuple[Any, Any, Any] | None:
    """The three columns of an n x 3 array of numbers, or of an array with three fields."""
    if not hasattr(rows, "shape"):
        return None
    table = as_array(rows, "the rows")
    fields = table.dtype.names
    if fields and len(fields) == 3 and table.ndim == 1 and not table.dtype.hasobject:
        return table[fields[0]], table[fields[1]], table[fields[2]]
    if table.shape[1:] == (3,) and table.dtype.kind in "iuf":
        return table[:, 0], table[:, 1], table[:, 2]
    return None


def _slot_column(slots: Any) -> Any:
    """The slots as a flat array of whole numbers or of strings."""
    column = as_array(slots, "the slots")
    if column.ndim != 1:
        raise UsageError(f"the slots must have one dimension, not the shape {column.shape}")
    if column.dtype.kind in "iuU":
        return column
    if column.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = column.astype(np.int64)
        if (whole == column).all() and whole.max(initial=0) < 2**63 - 1:
            return whole
    read = [_slot(slot, f"the slot of row {place}") for place, slot in enumerate(column.tolist())]
    if len(set(map(type, read))) > 1:
        raise UsageError("the slots mix numbers and strings, which have no order between them")
    return objects(read)


def _sort(slots: Any) -> tuple[Any, Any]:
    """The order that sorts the slots, and in that order keys that are equal where the slots are."""
    bits = len(slots).bit_length()
    if slots.dtype.kind in "iu" and int(slots.max()) - int(least := slots.min()) < 1 << (64 - bits):
        # numpy sorts numbers several times faster than it finds their order, so each carries its row's number.
        keys = slots.astype(np.uint64)
        keys -= np.uint64(int(least) % 2**64)
        keys <<= np.uint64(bits)
        keys |= np.arange(len(slots), dtype=np.uint64)
        keys.sort()
        return keys.view(np.int64) & ((1 << bits) - 1), keys >> np.uint64(bits)
    order = np.argsort(slots)
    return order, slots[order]
