"""All that one rank knows of a call. It is sent only after the call's tally has shown a fault."""

import zlib
from collections.abc import Sequence
from typing import Any

import msgspec

from rankproof.traffic.checks.calls import CallForm, WatchedCall
from rankproof.traffic.checks.digests import STRETCH_BYTES, Digest
from rankproof.traffic.checks.tallies import sums_of

# Shared among a rank's pieces, so that a large group's evidence stays small.
_MOST_PARTS = 256
_SHORTEST_PART = 64
_CHECKSUM_BYTES = 8


class PieceEvidence(msgspec.Struct, array_like=True):
    peer: int
    """The place that it went to or came from."""
    size: int
    part_bytes: int
    parts: list[int]
    """A checksum of each part."""


class CallEvidence(msgspec.Struct, tag=True, array_like=True):
    form: CallForm
    site: str
    step: int
    is_async: bool
    was_written: bool
    sent: list[PieceEvidence] = []
    received: list[PieceEvidence] = []
    checksums: list[int] = []
    """Of each output that all ranks must have alike."""
    inputs: list[Any] = []
    bounds: list[float] = []
    outputs: list[Any] = []


def evidence_of(call: WatchedCall) -> CallEvidence:
    evidence = CallEvidence(call.form, call.site, call.step, call.is_async, call.was_written or call.has_changed_input)
    if call.unchecked:
        return evidence
    destinations, origins = call.routes()
    if destinations or origins:
        most = max(1, _MOST_PARTS // len(call.series.members))
        evidence.sent, evidence.received = (
            _pieces(call.inputs, destinations, most),
            _pieces(call.outputs, origins, most),
        )
    elif call.comparison or call.gives_all_the_same:
        evidence.checksums = [digest.checksums()[0] for digest in call.outputs]
    if call.blocking is not None:
        evidence.inputs, evidence.bounds, evidence.outputs = sums_of(call)
    return evidence


def _pieces(digests: Sequence[Digest], peers: Sequence[int], most_parts: int) -> list[PieceEvidence]:
    pieces = ((digest, data) for digest in digests for data in digest.piece_data())
    found = []
    for (digest, data), peer in zip(pieces, peers, strict=True):
        unit, covers = (_SHORTEST_PART,) * 2 if digest.raw is not None else (_CHECKSUM_BYTES, STRETCH_BYTES)
        units = max(1, -(-len(data) // (unit * most_parts)))
        parts = [zlib.crc32(data[start : start + units * unit]) for start in range(0, len(data), units * unit)]
        found.append(PieceEvidence(peer, digest.piece_bytes, units * covers, parts))
    return found
