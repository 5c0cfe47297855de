"""Data that is misplaced in pieces too short to be searched for one by one."""

from collections.abc import Iterator
from math import log2

import numpy as np

from rankproof.collectives.diagnose.guess import Guess
from rankproof.collectives.diagnose.inquiry import Inquiry
from rankproof.collectives.payload.stream import read_joined
from rankproof.model.cases import Array
from rankproof.units import KIB, MIB

_LEAST_WRONG = 8
# In a buffer as long as its table every value occurs, stale ones too. Only an exact permutation says anything there.
_LARGEST_FOR_REPEATS, _LARGEST = 96 * KIB, 4 * MIB


def reversal_guesses(inquiry: Inquiry) -> Iterator[Guess]:
    damage, item = inquiry.damage, inquiry.dtype.size
    start, stop = damage.first - damage.first % item, damage.last + -damage.last % item

    def backwards(low: int, high: int) -> Array:
        data = np.zeros(high - low, np.uint8)
        if (first := max(low, start)) < (last := min(high, stop)):
            mirrored = damage.expected(start + stop - last, start + stop - first)
            data[first - low : last - low] = mirrored.reshape(-1, item)[::-1].ravel()
        return data

    def swapped(low: int, high: int) -> Array:
        return damage.expected(low, high).reshape(-1, item)[:, ::-1].ravel()

    if damage.wrong_elements > 3:
        yield Guess(
            "misplaced", backwards, "the right elements, in reverse order", 8, inquiry.rate, valid=(start, stop)
        )
    if item > 1:
        yield Guess("misplaced", swapped, "each element's bytes are in reverse order", 8, inquiry.rate)


def scramble_guess(inquiry: Inquiry) -> Guess | None:
    """Every wrong element is some other element of this call. A last resort, since it cannot say which for them all."""
    damage, item, payload = inquiry.damage, inquiry.dtype.size, inquiry.payload
    if item not in (4, 8) or damage.wrong_elements < _LEAST_WRONG or damage.length > _LARGEST:
        return None
    observed, right = damage.observed.view(f"u{item}"), damage.expected(0, damage.length).view(f"u{item}")
    wrong = observed != right
    if not np.array_equal(np.sort(observed[wrong]), np.sort(right[wrong])):
        sent = (
            [payload.input(inquiry.wrong_call.serial, rank) for rank in range(payload.size)]
            if not inquiry.case.reduce
            else []
        )
        about = sent or damage.segments
        if sum(segment.length for segment in about) > _LARGEST_FOR_REPEATS:
            return None
        if not np.isin(observed[wrong], read_joined(about).view(observed.dtype)).all():
            return None
    moves = [
        (index, found[0])
        for index in np.flatnonzero(wrong)[:3]
        if len(found := np.flatnonzero(right == observed[index]))
    ]
    words = "this call's own elements, in other places" + "".join(f"; [{to}] belongs at [{home}]" for to, home in moves)
    rate = max(0.5, inquiry.rate - (log2(len(right)) + 2) / item)
    return Guess("misplaced", lambda low, high: damage.observed[low:high], words, 10, rate, scattered=True)
