"""Whether each expected worker gave each slot exactly one row."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from rankproof.aggregate.values import as_list
from rankproof.errors import RankproofError, UsageError
from rankproof.typechecks import brief

ExpectedWorkers = Iterable[Hashable] | Mapping[Any, Iterable[Hashable]]
SlotWorkerPairs = tuple[tuple[Any, Any], ...]

_NAMED = 10
"""How many workers the message names for each kind of fault."""


class WorkerError(RankproofError, ValueError):
    """Some workers' rows are missing, repeated or unexpected.

    Each attribute lists (slot, worker) pairs. With no rows at all, a missing worker's slot is None.
    """

    def __init__(self, missing: SlotWorkerPairs, repeated: SlotWorkerPairs, unexpected: SlotWorkerPairs) -> None:
        super().__init__(missing, repeated, unexpected)
        self.missing, self.repeated, self.unexpected = missing, repeated, unexpected

    def __str__(self) -> str:
        parts = []
        faults = {"missing from": self.missing, "repeated in": self.repeated, "not expected in": self.unexpected}
        for fault, entries in faults.items():
            for slot, worker in entries[:_NAMED]:
                parts.append(f"worker {worker!r} is {fault} {'every slot' if slot is None else f'slot {slot!r}'}")
            if len(entries) > _NAMED:
                parts.append(f"{len(entries) - _NAMED:,} more are {fault} a slot")
        return "; ".join(parts)


def check_workers(slots: Sequence[Any], workers: Sequence[Any], expected: ExpectedWorkers) -> None:
    """Raise `WorkerError` unless the rows, given as two columns, hold each expected pair exactly once."""
    try:
        came = Counter(zip(slots, workers, strict=True))
        if isinstance(expected, Mapping):
            due = {(slot, worker) for slot, names in expected.items() for worker in _distinct_workers(names)}
        else:
            names = _distinct_workers(expected)
            due = {(slot, worker) for slot in set(slots) or [None] for worker in names}
    except TypeError as error:
        raise UsageError(f"a worker must be a name, a number or another hashable value: {error}") from None
    repeated = {entry for entry, count in came.items() if count > 1}
    faults = (due - came.keys(), repeated, came.keys() - due)
    if any(faults):
        raise WorkerError(*map(_in_order, faults))


def _distinct_workers(names: Any) -> list[Any]:
    listed = as_list(names.tolist() if hasattr(names, "tolist") else names, "the expected workers")
    if twice := [name for name, count in Counter(listed).items() if count > 1]:
        raise UsageError(f"the expected workers list {brief(twice[0])} twice")
    return listed


def _in_order(entries: set[tuple[Any, Any]]) -> SlotWorkerPairs:
    try:
        return tuple(sorted(entries))
    except TypeError:
        return tuple(sorted(entries, key=repr))
