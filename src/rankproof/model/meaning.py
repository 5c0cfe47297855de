"""What each op means, written once: which input ranges feed which output ranges.

The oracle, the simulator and the diagnosis all derive from this. Ranks here are places in the case's group.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from rankproof.model.cases import Array, Case

_CUTS_INPUT = frozenset({"reduce_scatter", "scatter", "all_to_all"})
_JOINS_OUTPUT = frozenset({"all_gather", "gather", "all_to_all"})
_PATTERN = 5
"""How many lengths uneven pieces take in turn."""

_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
    "land": np.logical_and,
    "lor": np.logical_or,
    "lxor": np.logical_xor,
}


@dataclass(slots=True)
class Flow:
    """`count` elements of the output from `at` are `source`'s input from `start`, or all inputs reduced."""

    source: int | None
    start: int
    at: int
    count: int


def fold(reduction: str, inputs: Iterable[Array], group_size: int) -> Array:
    """The reduction of the inputs in their own dtype. `group_size` is avg's divisor."""
    with np.errstate(all="ignore"):
        result = reduce(lambda a, b: _COMBINE[reduction](a, b).astype(a.dtype, copy=False), inputs)
        if reduction != "avg":
            return result
        # Complex parts are divided one by one, because a complex division rounds.
        parts = result.view(result.real.dtype) if result.dtype.kind == "c" else result
        return (parts.astype(np.float64) / group_size).astype(parts.dtype).view(result.dtype)


def piece(case: Case, sender: int, receiver: int) -> int:
    """Elements that `sender` contributes to `receiver`'s output."""
    if not case.uneven:
        return case.count
    turn = sender if case.op in _JOINS_OUTPUT else 0
    if case.op in _CUTS_INPUT:
        # Counting the receiver twice makes all_to_all's lengths differ between the two directions.
        turn += 2 * receiver if case.op == "all_to_all" else receiver
    # The pattern turns with the count, so that even two ranks meet an empty piece.
    return (case.count, case.count // 2, 0, max(case.count - 1, 0), case.count // 3)[
        (turn + case.count // 2) % _PATTERN
    ]


def has_input(case: Case, rank: int) -> bool:
    """Whether the call reads an input on this rank."""
    return rank == case.root or case.op not in ("broadcast", "scatter")


def has_output(case: Case, rank: int) -> bool:
    """Whether the call writes an output on this rank."""
    if case.op == "broadcast":
        return rank != case.root
    return rank == case.root or case.op not in ("reduce", "gather")


def send_counts(case: Case, group_size: int, rank: int) -> list[int]:
    """The pieces that the input is cut into; empty where it goes whole."""
    if case.op not in _CUTS_INPUT or not has_input(case, rank):
        return []
    return [piece(case, rank, receiver) for receiver in range(group_size)] if case.uneven else [case.count] * group_size


def receive_counts(case: Case, group_size: int, rank: int) -> list[int]:
    """The pieces that the output is joined from; empty where it comes whole."""
    if case.op not in _JOINS_OUTPUT or not has_output(case, rank):
        return []
    return [piece(case, sender, rank) for sender in range(group_size)] if case.uneven else [case.count] * group_size


def input_count(case: Case, group_size: int, rank: int) -> int:
    """The elements in a rank's input."""
    if not has_input(case, rank):
        return 0
    return _before(case, rank, group_size) if case.op in _CUTS_INPUT else piece(case, rank, rank)


def buffer_counts(case: Case, group_size: int) -> tuple[int, int]:
    """The most elements that any rank's input and output hold."""
    return case.count * (group_size if case.op in _CUTS_INPUT else 1), case.count * (
        group_size if case.op in _JOINS_OUTPUT else 1
    )


def exceeds_int32(case: Case, world: int) -> bool:
    """Whether a buffer has more elements than a signed 32-bit number can count."""
    return max(buffer_counts(case, case.group_size(world))) >= 1 << 31


def round_bytes(case: Case, world: int) -> int:
    """The bytes in the larger buffer of each call of a round, added up."""
    calls = (case,) if case.partner is None else (case, case.swapped())
    larger = sum(max(buffer_counts(call, case.group_size(world))) for call in calls)
    return larger * case.itemsize * case.depth // len(calls)


def delivered_count(case: Case, group_size: int) -> int:
    """The elements in all the ranks' outputs together."""
    if not case.uneven:
        return {"broadcast": group_size - 1, "reduce": 1, "gather": 1}.get(case.op, group_size) * buffer_counts(
            case, group_size
        )[1]
    # The lengths of uneven pieces repeat, so the first few ranks stand for all the others.
    everyone = {rank: len(range(rank, group_size, _PATTERN)) for rank in range(min(group_size, _PATTERN))}
    senders = everyone if case.op in _JOINS_OUTPUT else {0: 1}
    receivers = {case.root: 1} if case.op == "gather" else everyone
    return sum(piece(case, a, b) * senders[a] * receivers[b] for a in senders for b in receivers)


def flows(case: Case, group_size: int, rank: int) -> list[Flow]:
    """Where each part of a rank's output comes from, in order."""
    if not has_output(case, rank):
        return []
    sources: Iterable[int | None]
    if case.reduce is not None:
        sources = [None]
    elif case.op in _JOINS_OUTPUT:
        sources = range(group_size)
    else:
        sources = [neighbours(case, rank, group_size)[1] if case.op == "send_recv" else case.root]
    result, at = [], 0
    for source in sources:
        count = piece(case, source or 0, rank)
        result.append(Flow(source, _before(case, source or 0, rank) if case.op in _CUTS_INPUT else 0, at, count))
        at += count
    return result


def _before(case: Case, sender: int, receiver: int) -> int:
    """Elements of the sender's input that precede the receiver's piece."""
    return sum(piece(case, sender, earlier) for earlier in range(receiver)) if case.uneven else case.count * receiver


def neighbours(case: Case, place: int, size: int) -> tuple[int, int]:
    """In send_recv, the places that this one sends to and receives from."""
    return (place + case.root + 1) % size, (place - case.root - 1) % size
