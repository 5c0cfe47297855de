"""Guesses that need no arithmetic: never written, cleared, filled from a fence, or a bit flipped."""

from collections.abc import Iterator

import numpy as np

from rankproof.collectives.diagnose.guess import Guess
from rankproof.collectives.diagnose.inquiry import Inquiry
from rankproof.collectives.payload.markers import POISON, is_canary
from rankproof.model.cases import Array

# One flipped bit with a whole buffer right around it says more than its one byte.
_LONE_FLIP_BONUS, _ROOMY = 18, 16


def fill_guesses(inquiry: Inquiry, start: int) -> Iterator[Guess]:
    wrong_call, byte = inquiry.wrong_call, int(inquiry.damage.observed[start])
    if byte == POISON:
        yield _constant("unwritten", byte, "never written", 0)
    elif byte == 0:
        yield _constant("zeroed", byte, "set to zero", 1)
    elif is_canary(byte):
        yield _constant("misplaced", byte, "read from the memory just outside a buffer", 7)
    if wrong_call.in_place and inquiry.case.op in ("all_reduce", "reduce", "reduce_scatter", "all_to_all"):
        mine = inquiry.payload.input(wrong_call.serial, wrong_call.rank)
        yield Guess("unwritten", mine.read, "never written, so still this rank's input", 0, inquiry.rate, by_byte=True)


def _constant(kind: str, byte: int, words: str, cost: float) -> Guess:
    return Guess(kind, lambda low, high: np.full(high - low, byte, np.uint8), words, cost, by_byte=True)


def flip_guesses(inquiry: Inquiry, start: int) -> Iterator[Guess]:
    damage, item = inquiry.damage, inquiry.dtype.size
    low = start - start % item
    change = int.from_bytes((damage.observed[low : low + item] ^ damage.expected(low, low + item)).tobytes(), "little")
    # Any wrong bool has its one bit flipped, so that says something only when it is rare.
    if change.bit_count() != 1 or (inquiry.dtype.family == "bool" and change == 1 and damage.wrong_elements > 1):
        return
    bit = change.bit_length() - 1
    mask = np.frombuffer(change.to_bytes(item, "little"), np.uint8)
    roomy = item > 1 and damage.length // item > _ROOMY * damage.wrong_elements
    cost = 3 - _LONE_FLIP_BONUS * roomy

    def this_bit(low: int, high: int) -> Array:
        flipped: Array = damage.expected(low, high) ^ np.tile(mask, (high - low) // item)
        return flipped

    def any_bit(low: int, high: int) -> Array:
        expected = damage.expected(low, high)
        changed = (damage.observed[low:high] ^ expected).reshape(-1, item)
        single = ((changed & (changed - 1) == 0).all(axis=1)) & (np.count_nonzero(changed, axis=1) == 1)
        flipped: Array = expected ^ np.where(single[:, None], changed, mask).ravel()
        return flipped

    words = f"bit {bit} is flipped{_name_bit(inquiry, bit)}"
    yield Guess("bit-flip", this_bit, words, cost, 6, scattered=True, signature=str(bit), particulars={"bit": bit})
    if damage.wrong_elements > 1:
        yield Guess("bit-flip", any_bit, "one bit is flipped, not always the same one", cost + 1, 3, scattered=True)


def _name_bit(inquiry: Inquiry, bit: int) -> str:
    dtype = inquiry.dtype
    if bit == 0:
        return " (the lowest)"
    if bit == 8 * dtype.size - 1 and dtype.family in ("signed", "float"):
        return " (the sign)"
    if dtype.family == "float":
        return " (in the mantissa)" if bit < dtype.digits - 1 else " (in the exponent)"
    return ""
