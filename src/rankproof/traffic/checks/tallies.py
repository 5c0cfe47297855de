"""Turns a call into terms that cancel between the ranks if it went right.

A tally has the same size however many ranks are added into it. It shows that a call went wrong, and not where.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, Literal

import msgspec

from rankproof.model.guard import Strength
from rankproof.traffic.checks.calls import EVERYONE, SUMMING, WatchedCall, fingerprint
from rankproof.traffic.checks.digests import Digest

WEIGHTS = "weights"
"""The op of a comparison of replicas."""

_PRIME = (1 << 61) - 1
_WORD = 1 << 64


class CallTally(msgspec.Struct, array_like=True, gc=False):
    """One call's terms, added up over some of its ranks."""

    number: int
    form: int | None
    """The form's fingerprint, or None if the ranks' differ."""
    bytes: int = 0
    balances: list[int] = []
    """Checksums of what was sent, less those of what arrived."""
    residuals: list[Any] = []
    """By bucket, the inputs' sums less the results'."""
    bounds: list[float] = []
    unchecked: str = ""
    input_changed: bool = False

    def add(self, other: "CallTally") -> None:
        self.bytes += other.bytes
        self.input_changed |= other.input_changed
        self.unchecked = self.unchecked or other.unchecked
        if self.form != other.form:
            self.form = None
        self.balances = [(mine + theirs) % _PRIME for mine, theirs in zip(self.balances, other.balances, strict=False)]
        self.residuals = list(map(add, self.residuals, other.residuals))
        self.bounds = list(map(add, self.bounds, other.bounds))
        if not self.bounds:
            self.residuals = [residual % _WORD for residual in self.residuals]


NonFiniteValue = Literal["nan", "infinity"]


@dataclass(frozen=True, slots=True)
class NonFinite:
    """Which values that are not finite a rank gave to a call, and which it got from it."""

    gave: tuple[NonFiniteValue, ...]
    got: tuple[NonFiniteValue, ...]


def _non_finite_among(numbers: list[float]) -> tuple[NonFiniteValue, ...]:
    return tuple(
        sorted({"nan" if math.isnan(number) else "infinity" for number in numbers if not math.isfinite(number)})
    )


def tally_call(call: WatchedCall) -> tuple[CallTally, NonFinite | None]:
    """This rank's share of a call's tally."""
    tally = CallTally(call.number, fingerprint(call.form), unchecked=call.unchecked)
    if call.unchecked:
        return tally, None
    tally.input_changed = call.has_changed_input
    tally.bytes = sum(digest.pieces * digest.piece_bytes for digest in call.outputs)
    if call.comparison or call.gives_all_the_same:
        # The first rank's checksum stands for every other's.
        factor = -1 if call.series.place else len(call.series.members) - 1
        tally.balances = [factor * digest.checksums()[0] % _PRIME for digest in call.outputs]
    if call.comparison:
        return tally, None
    if call.form.op in SUMMING:
        return tally, _add_sums(call, tally) if call.blocking else None
    tally.balances = [_balance_of_pieces(call)]
    gave, got = _nans_in(call.inputs), _nans_in(call.outputs)
    return tally, NonFinite(gave, got) if gave or got else None


def _nans_in(digests: Sequence[Digest]) -> tuple[NonFiniteValue, ...]:
    return ("nan",) if any(digest.has_nan() for digest in digests) else ()


def _balance_of_pieces(call: WatchedCall) -> int:
    """Each checksum counts by a factor of its own route, so that a piece in the wrong place shows too."""
    size, place = len(call.series.members), call.series.place
    destinations, origins = call.routes()
    is_shared = call.form.op in ("all_gather", "broadcast", "send_recv")
    copies = {"all_gather": size, "broadcast": size - 1}.get(call.form.op, 1)
    sent, got = ([total for digest in side for total in digest.checksums()] for side in (call.inputs, call.outputs))
    here = EVERYONE if is_shared else place

    def route(origin: int, destination: int) -> int:
        return origin * size + destination - EVERYONE + 1  # Never 0, which would leave a piece out.

    balance = copies * sum(total * route(place, to) for total, to in zip(sent, destinations, strict=True))
    balance -= sum(total * route(origin, here) for total, origin in zip(got, origins, strict=True))
    return balance % _PRIME


def sums_of(call: WatchedCall) -> tuple[list[Any], list[float], list[Any]]:
    """By bucket: what this rank should add to the result, its share of the bound, and what its own result holds."""
    assert call.blocking is not None
    inputs, norms = call.blocking.fold(call.inputs)
    piece = call.series.place if call.form.op == "reduce_scatter" else 0
    outputs = call.blocking.fold(call.outputs, piece)[0] if call.outputs else [0] * len(inputs)
    if call.form.reduction != "avg":
        return inputs, call.blocking.bounds(norms, 1.0), outputs
    scale = 1 / len(call.series.members)
    return [value * scale for value in inputs], call.blocking.bounds(norms, scale), outputs


def _add_sums(call: WatchedCall, tally: CallTally) -> NonFinite | None:
    inputs, tally.bounds, outputs = sums_of(call)
    is_shared = call.form.op == "all_reduce"
    if not tally.bounds:
        # Integers cannot be averaged over the copies of a result, but those are compared exactly.
        share = 0 if is_shared and call.series.place else 1
        tally.residuals = [(given - share * got) % _WORD for given, got in zip(inputs, outputs, strict=True)]
        return None
    copies = len(call.series.members) if is_shared else 1
    tally.residuals = [given - got / copies for given, got in zip(inputs, outputs, strict=True)]
    if math.isfinite(sum(tally.residuals)):
        return None
    return NonFinite(_non_finite_among(tally.bounds), _non_finite_among(outputs))


@dataclass(frozen=True, slots=True)
class Judgement:
    is_wrong: bool = False
    strength: Strength = "exact"
    detail: str = ""
    resolution: float = 0.0


_WRONG, _EXACT = Judgement(is_wrong=True), Judgement()


def judge_tally(call: WatchedCall, tally: CallTally) -> Judgement:
    """Judge the sum of all the ranks' tallies. `call` is this rank's own record."""
    if tally.form is None:
        # A receive may offer more room than the message takes, and then holds its old bytes after it.
        return Judgement(False, "none", "the buffers' sizes differ") if call.is_message else _WRONG
    if tally.unchecked:
        return Judgement(False, "none", tally.unchecked)
    if tally.input_changed or any(tally.balances):
        return _WRONG
    if call.form.op not in SUMMING:
        return _EXACT
    if call.blocking is None:
        return Judgement(False, "agreement", f"{call.form.reduction or 'an unknown reduction'} of {call.form.dtype}")
    ranks, is_average = len(call.series.members), call.form.reduction == "avg"
    wrong, is_whole = call.blocking.wrong_buckets(tally.residuals, tally.bounds, ranks, is_average)
    if wrong:
        return _WRONG
    if not is_whole:
        return Judgement(False, "agreement" if call.gives_all_the_same else "none", "some values are not finite")
    if not call.blocking.number.is_float:
        return _EXACT
    return Judgement(False, "rounding", call.form.dtype, call.blocking.resolution(ranks, is_average))
