"""One rank's record of a call, in terms that are the same for every framework."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import msgspec

from rankproof.backends.traits import Traits
from rankproof.traffic.checks.blocks import Blocking, blocking_for
from rankproof.traffic.checks.digests import Arrays, Digest, Wanted, measure, number_type

SUMMING = ("all_reduce", "reduce", "reduce_scatter")
EVERYONE = -1
"""The destination of a piece that goes to all the other ranks."""
MESSAGE_ROOT = 1
"""The sender's place in a pair of ranks. The receiver comes first, so that it judges."""

# A rank hears from at most so many others about one call.
_FAN_IN = 4
# 2^64 over the golden ratio. A CRC is linear, and a product with this hides that.
_MIXER = 0x9E3779B97F4A7C15

Buffers = Sequence[tuple[Any, int]]
"""Arrays, each with the number of equal pieces that it holds."""


def tree_parent(place: int) -> int:
    return (place - 1) // _FAN_IN


def tree_children(place: int, size: int) -> range:
    return range(place * _FAN_IN + 1, min(size, (place + 1) * _FAN_IN + 1))


@dataclass(eq=False)
class CallSeries:
    """Calls that the same ranks make in the same order: a group's collectives, or the messages between two ranks."""

    key: str
    members: tuple[int, ...]
    """Their ranks in the job. The first one judges the calls."""
    place: int
    """This rank's index among them."""
    issued: int = 0
    """How many calls this rank has made."""
    was_cleared: bool = False
    """Whether any of them has had its all-clear, which shows that every member takes part."""

    @cached_property
    def parent(self) -> int | None:
        return self.members[tree_parent(self.place)] if self.place else None

    @cached_property
    def children(self) -> list[int]:
        return [self.members[place] for place in tree_children(self.place, len(self.members))]

    def is_sampled(self, number: int, every: int, seed: int) -> bool:
        """The same on every member, and in no rhythm that a step's calls could share."""
        if every == 1:
            return True
        mixed = zlib.crc32(f"{seed} {self.key} {number}".encode()) * _MIXER
        return (mixed >> 32 & 0xFFFFFFFF) % every == 0


class CallForm(msgspec.Struct, frozen=True, array_like=True):
    """What all the ranks must agree on for a call to mean anything."""

    op: str
    size: int = 0
    """In bytes. 0 where the ranks may differ."""
    dtype: str = ""
    """Empty where only bytes move."""
    reduction: str = ""
    root: int | None = None
    """A place among the members."""
    layout: int = 0
    """In a comparison of replicas, a checksum of their names and sizes."""

    @property
    def is_linear(self) -> bool:
        """Whether the result's weighted sums follow from the inputs'."""
        number = number_type(self.dtype)
        return number is not None and (self.reduction == "sum" or (self.reduction == "avg" and number.is_float))


@lru_cache(maxsize=1024)
def fingerprint(form: CallForm) -> int:
    return zlib.crc32(msgspec.msgpack.encode(form))


@dataclass(frozen=True)
class ReplicaComparison:
    """Which parameters a comparison of replicas holds, and why they should be equal."""

    names: tuple[str, ...]
    basis: Literal["declared", "inferred"]
    may_drift: bool
    """Whether each rank may compute their gradients itself, by kernels that round differently each time."""
    is_idle: bool = False
    """Whether their group has made no call in this step."""


@dataclass(slots=True, eq=False)
class WatchedCall:
    """One rank's record of a call, or of a comparison of replicas, with the digests of its buffers."""

    series: CallSeries
    number: int
    form: CallForm
    step: int
    """0 in a job with no optimizer."""
    site: str
    library: Traits | None = None
    is_sampled: bool = True
    is_async: bool = False
    unchecked: str = ""
    """Why this rank could not measure it."""
    was_written: bool = False
    """Whether the script is known to have written to a tensor before it waited. That may have come too late to harm."""
    started: float = 0.0
    ended: float = 0.0
    blocking: Blocking | None = None
    inputs: Sequence[Digest] = ()
    outputs: Sequence[Digest] = ()
    inputs_after: Sequence[Digest] = ()
    """The inputs once more, if the script ran on during a call that should leave them alone."""
    comparison: ReplicaComparison | None = None

    @property
    def is_message(self) -> bool:
        return self.form.op == "send_recv"

    @property
    def is_send(self) -> bool:
        return self.is_message and self.series.place == MESSAGE_ROOT

    @property
    def is_measured(self) -> bool:
        return self.is_sampled and not self.unchecked

    @property
    def has_changed_input(self) -> bool:
        pairs = zip(self.inputs, self.inputs_after, strict=False)
        return bool(self.inputs_after) and any(before.checksums() != after.checksums() for before, after in pairs)

    @property
    def gives_all_the_same(self) -> bool:
        """Whether every rank must get the same bytes. A float sum may depend on an order that differs by rank."""
        if self.form.op != "all_reduce":
            return False
        number = number_type(self.form.dtype)
        return bool(self.library and self.library.sums_alike) or (number is not None and not number.is_float)

    def measure_inputs(self, arrays: Arrays, buffers: Buffers) -> None:
        if self.form.op not in SUMMING:
            self.inputs = self.measure_moved(arrays, buffers)
        elif self.form.is_linear:
            width = len(self.series.members) if self.form.op == "reduce_scatter" else 1
            sizes = tuple(arrays.describe(array)[1] // pieces for array, pieces in buffers for _ in range(pieces))
            self.blocking = blocking_for(sizes, self.form.dtype)
            wanted = Wanted(block=self.blocking.length, norms=True, fan=width)
            self.inputs = [measure(arrays, array, pieces, wanted) for array, pieces in buffers]
        elif not self.gives_all_the_same:
            self.unchecked = f"no law for {self.form.reduction or 'an unknown reduction'} of {self.form.dtype}"

    def measure_outputs(self, arrays: Arrays, buffers: Buffers) -> None:
        if self.form.op not in SUMMING:
            self.outputs = self.measure_moved(arrays, buffers)
            return
        block = self.blocking.length if self.blocking else 0
        wanted = Wanted(checksums=self.gives_all_the_same, in_order=not block, block=block)
        self.outputs = [measure(arrays, array, pieces, wanted) for array, pieces in buffers]

    def measure_moved(self, arrays: Arrays, buffers: Buffers) -> list[Digest]:
        fan = 1 if self.form.op in ("broadcast", "send_recv") else len(self.series.members)
        wanted = Wanted(checksums=True, in_order=True, peaks=True, fan=fan)
        return [measure(arrays, array, pieces, wanted) for array, pieces in buffers]

    def routes(self) -> tuple[Sequence[int], Sequence[int]]:
        """Where each piece of this rank's inputs goes, and where each piece of its outputs comes from, as places."""
        everybody, root = range(len(self.series.members)), self.form.root or 0
        is_root = self.series.place == root
        match self.form.op:
            case "all_gather":
                return [EVERYONE], everybody
            case "all_to_all":
                return everybody, everybody
            case "gather":
                return [root], everybody if is_root else []
            case "scatter":
                return everybody if is_root else [], [root]
            case "broadcast" | "send_recv":
                return ([EVERYONE], []) if is_root else ([], [root])
        return [], []
