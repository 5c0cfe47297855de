"""The bytes that mark memory which a call has yet to write, or must leave alone."""

POISON = 0xA5
"""Fills an output before a call."""

_INPUT_CANARY, _OUTPUT_CANARY, _VARIETY = 0xC1, 0x41, 7


def canary(rank: int, *, is_output: bool) -> int:
    """Fills the fences. It differs by buffer and rank, so that copying or reducing one fence into another shows."""
    return (_OUTPUT_CANARY if is_output else _INPUT_CANARY) + rank % _VARIETY


def is_canary(byte: int) -> bool:
    return any(first <= byte < first + _VARIETY for first in (_INPUT_CANARY, _OUTPUT_CANARY))
