"""Hypotheses that need no arithmetic: never written, cleared, filled from a fence, or bits flipped."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankproof.collectives.diagnose.context import DiagnosisContext
from rankproof.collectives.diagnose.diff import BufferDiff
from rankproof.collectives.diagnose.hypothesis import Hypothesis
from rankproof.collectives.payload.markers import POISON, is_canary
from rankproof.model.cases import Array
from rankproof.model.sweep import Particulars

# One flipped bit with this many right elements around it says this many bits more than its one byte does.
_ROOMY, _LONE_FLIP_BONUS = 16, 18
# Any damage is some pattern of flips, so only so short a one says anything. It is the longest that a CRC-32 must catch.
_LONGEST_LOOSE_BURST = 32
_LONGEST_BURST_BYTES = 4096


def fill_hypotheses(context: DiagnosisContext, start: int) -> Iterator[Hypothesis]:
    """That the bytes from `start` were never written, were cleared, or came from a fence."""
    wrong_call, byte = context.wrong_call, int(context.diff.observed[start])
    if byte == POISON:
        yield _constant("unwritten", byte, "never written", cost=0)
    elif byte == 0:
        yield _constant("zeroed", byte, "set to zero", cost=1)
    elif is_canary(byte):
        yield _constant("misplaced", byte, "read from the memory just outside a buffer", cost=7)
    if wrong_call.in_place and context.case.op in ("all_reduce", "reduce", "reduce_scatter", "all_to_all"):
        mine = context.payload.input(wrong_call.serial, wrong_call.rank)
        yield Hypothesis(
            "unwritten", mine.read, "never written, so still this rank's input", 0, context.rate, by_byte=True
        )


def _constant(kind: str, byte: int, words: str, cost: float) -> Hypothesis:
    return Hypothesis(kind, lambda low, high: np.full(high - low, byte, np.uint8), words, cost, by_byte=True)


def flip_hypotheses(context: DiagnosisContext, start: int) -> Iterator[Hypothesis]:
    """That a bit of the output is flipped: always the same one, or any one."""
    diff, item = context.diff, context.dtype.size
    low = start - start % item
    change = int.from_bytes((diff.observed[low : low + item] ^ diff.expected(low, low + item)).tobytes(), "little")
    # Any wrong bool has its one bit flipped, so that says something only when it is rare.
    if change.bit_count() != 1 or (context.dtype.family == "bool" and change == 1 and diff.wrong_elements > 1):
        return
    bit = change.bit_length() - 1
    mask = np.frombuffer(change.to_bytes(item, "little"), np.uint8)
    cost = 3 - lone_flip_bonus(diff)

    def this_bit(low: int, high: int) -> Array:
        flipped: Array = diff.expected(low, high) ^ np.tile(mask, (high - low) // item)
        return flipped

    def any_bit(low: int, high: int) -> Array:
        expected = diff.expected(low, high)
        changed = (diff.observed[low:high] ^ expected).reshape(-1, item)
        single = ((changed & (changed - 1) == 0).all(axis=1)) & (np.count_nonzero(changed, axis=1) == 1)
        flipped: Array = expected ^ np.where(single[:, None], changed, mask).ravel()
        return flipped

    words = f"bit {bit} is flipped{_name_bit(context, bit)}"
    yield Hypothesis(
        "bit-flip", this_bit, words, cost, rate=6, scattered=True, signature=str(bit), particulars={"bit": bit}
    )
    if diff.wrong_elements > 1:
        yield Hypothesis(
            "bit-flip", any_bit, "one bit is flipped, not always the same one", cost + 1, rate=3, scattered=True
        )


def burst_hypotheses(context: DiagnosisContext, start: int) -> Iterator[Hypothesis]:
    """That from `start` a run of neighbouring bits is flipped, or the same bits in a run of bytes."""
    diff = context.diff
    stop = min(start + _LONGEST_BURST_BYTES, diff.length)
    flips: Array = diff.observed[start:stop] ^ diff.expected(start, stop)
    flips = flips[: np.argmin(np.append(flips, 0) != 0)]
    if context.dtype.family == "bool":
        return
    # A wire may send either end of a byte first.
    for bits in (np.unpackbits(flips, bitorder="little"), np.unpackbits(flips, bitorder="big")):
        flipped = np.flatnonzero(bits)
        # Adding to a number flips a run of its low bits too, so in a reduction only a run past one element tells.
        least = 8 * context.dtype.size + 1 if context.case.reduce else 2
        if len(flipped) == flipped[-1] - flipped[0] + 1 >= least:
            yield _burst(diff, start, flips, f"a burst of {len(flipped)} flipped bits in a row", len(flipped))
            return
    if len(flips) > 2 and (flips == flips[0]).all():
        words = f"a burst of flipped bits: each byte is XORed with 0x{flips[0]:02X}"
        yield replace(_burst(diff, start, flips, words, 8 * len(flips)), cost=12)


def loose_burst_hypothesis(context: DiagnosisContext) -> Hypothesis | None:
    """That the only damage is a few bits close together. It describes more than it predicts, so it comes last."""
    diff = context.diff
    damaged = diff.last - diff.first
    # Whatever happens to a single byte would fit.
    if not 1 < damaged <= _LONGEST_LOOSE_BURST // 8 + 1 or diff.length < _ROOMY * damaged:
        return None
    flips: Array = diff.observed[diff.first : diff.last] ^ diff.expected(diff.first, diff.last)
    flipped = np.flatnonzero(np.unpackbits(flips, bitorder="little"))
    span, item = int(flipped[-1] - flipped[0] + 1), context.dtype.size
    fills_its_elements = diff.first % item == 0 and diff.last % item == 0 and item > 1
    if span > _LONGEST_LOOSE_BURST or fills_its_elements or context.dtype.family == "bool":
        return None
    return _burst(diff, diff.first, flips, f"a burst of flipped bits: {len(flipped)} within {span}", span)


def _burst(diff: BufferDiff, start: int, flips: Array, words: str, length: int) -> Hypothesis:
    def predict(low: int, high: int) -> Array:
        data = diff.expected(low, high)
        first, last = max(low, start), min(high, start + len(flips))
        if first < last:
            data[first - low : last - low] ^= flips[first - start : last - start]
        return data

    cost, particulars = 6 - lone_flip_bonus(diff), Particulars(burst_bits=length)
    return Hypothesis(
        "bit-flip", predict, words, cost, rate=6, by_byte=True, signature="burst", particulars=particulars
    )


def lone_flip_bonus(diff: BufferDiff) -> int:
    """The bits that a flip gains for being rare in its buffer."""
    item = diff.dtype.size
    return _LONE_FLIP_BONUS if item > 1 and diff.length // item > _ROOMY * diff.wrong_elements else 0


def _name_bit(context: DiagnosisContext, bit: int) -> str:
    dtype = context.dtype
    if bit == 0:
        return " (the lowest)"
    if bit == 8 * dtype.size - 1 and dtype.family in ("signed", "float"):
        return " (the sign)"
    if dtype.family == "float":
        return " (in the mantissa)" if bit < dtype.digits - 1 else " (in the exponent)"
    return ""
