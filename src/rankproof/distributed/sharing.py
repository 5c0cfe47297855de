"""Gives every rank every rank's part, checked against damage on the way."""

import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rankproof.backends.gathering import Gatherer, open_gatherer
from rankproof.comm.framing import ExchangeError
from rankproof.distributed.encoding import decode, encode
from rankproof.errors import UsageError
from rankproof.typechecks import brief
from rankproof.units import name_ranks

_FORMAT = 1
_HEADER = struct.Struct("<IIQI")
"""The format, the sender's rank, and its message's length and checksum."""
_INTACT = b"intact"


def share(group: Any, call: str, prepare: Callable[[], tuple[Any, Any]]) -> tuple[Any, list[Any]]:
    """Exchange the ranks' inputs to the function named `call`, and return the settings and every rank's part.

    `prepare` returns the settings, on which all ranks must agree, and this rank's part. A rank whose input is bad still
    takes part, so that all raise the same error and none is left waiting.
    """
    gatherer, cause = open_gatherer(group), None
    try:
        message = encode((call, None, *prepare()))
    except Exception as error:
        cause = error
        trouble = str(error) if isinstance(error, UsageError) else repr(error)
        message = encode((call, trouble, None, None))
    calls, troubles, settings, parts = zip(*map(decode, _gather(gatherer, message)), strict=True)
    for rank in range(gatherer.size):
        if troubles[rank] is not None:
            raise UsageError(f"rank {rank}: {troubles[rank]}") from cause
        if calls[rank] != calls[0]:
            raise UsageError(f"rank 0 called {calls[0]}, but rank {rank} called {calls[rank]}")
        for name, value in settings[rank].items():
            if value != settings[0][name]:
                raise UsageError(f"{name} is {brief(settings[0][name])} on rank 0, but {brief(value)} on rank {rank}")
    return settings[0], list(parts)


def _gather(gatherer: Gatherer, message: bytes) -> list[Any]:
    """Every rank's message. The lengths and checksums go first, and the ranks vote after each round."""
    header = _with_crc(_HEADER.pack(_FORMAT, gatherer.rank, len(message), zlib.crc32(message)))
    rows = _all_gather(gatherer, header, len(header))
    headers = [_HEADER.unpack_from(row) for row in rows]
    _agree(
        gatherer, [bytes(row) == _with_crc(_HEADER.pack(_FORMAT, at, *headers[at][2:])) for at, row in enumerate(rows)]
    )
    rows = _all_gather(gatherer, message, max(length for _, _, length, _ in headers))
    messages = [row[:length] for row, (_, _, length, _) in zip(rows, headers, strict=True)]
    _agree(
        gatherer, [zlib.crc32(received) == checksum for received, (*_, checksum) in zip(messages, headers, strict=True)]
    )
    return messages


def _agree(gatherer: Gatherer, intact: list[bool]) -> None:
    """Raise on every rank if any has received damaged data. `intact` is what this rank saw of each sender."""
    votes = _all_gather(gatherer, _INTACT if all(intact) else b"", len(_INTACT))
    advice = "Check this transport with `rankproof sweep`"
    if damaged := [rank for rank, whole in enumerate(intact) if not whole]:
        raise ExchangeError(f"what rank {gatherer.rank} received from {name_ranks(damaged)} is damaged. {advice}")
    if witnesses := [rank for rank, vote in enumerate(votes) if bytes(vote) != _INTACT]:
        raise ExchangeError(f"{name_ranks(witnesses)} received damaged data. {advice}")


def _with_crc(content: bytes) -> bytes:
    return content + struct.pack("<I", zlib.crc32(content))


def _all_gather(gatherer: Gatherer, content: bytes, length: int) -> list[Any]:
    """Every rank's bytes, each padded to `length`."""
    sent = np.zeros(length, np.uint8)
    sent[: len(content)] = np.frombuffer(content, np.uint8)
    return [row.data for row in gatherer.all_gather(sent).reshape(gatherer.size, length)]
