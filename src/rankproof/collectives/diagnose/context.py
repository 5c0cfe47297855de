"""What every family of hypotheses needs to know about one wrong output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankproof.collectives.diagnose.diff import BufferDiff, by_element
from rankproof.collectives.diagnose.wrong_call import WrongCall
from rankproof.collectives.evidence import Trial
from rankproof.collectives.payload.messages import Payload
from rankproof.model.cases import Array, Case, DType
from rankproof.model.meaning import Flow, flows

# Bits of surprise in a byte. A sum's high bytes are predictable, and a narrow sum is a small number.
_BITS_OF_TRUTH_VALUE, _BITS_OF_NARROW_SUM, _BITS_OF_SUM, _BITS_OF_MOVED = 1.0, 4.0, 6.5, 7.5


@dataclass(frozen=True)
class DiagnosisContext:
    """A wrong call, its difference from the right output, and the calls before it."""

    wrong_call: WrongCall
    diff: BufferDiff
    history: Sequence[Trial]
    """Trials that have run, oldest first."""
    world: int
    suspects: Sequence[Trial] = ()
    """Earlier calls whose data has turned up before: a stuck buffer keeps it for ever."""

    @property
    def payload(self) -> Payload:
        return self.wrong_call.payload

    @property
    def case(self) -> Case:
        return self.wrong_call.payload.case

    @property
    def dtype(self) -> DType:
        return self.diff.dtype

    @cached_property
    def flows(self) -> list[Flow]:
        return flows(self.case, self.payload.group_size, self.wrong_call.rank)

    @property
    def rate(self) -> float:
        """How many bits of evidence it is to predict one byte of this payload."""
        if self.dtype.family == "bool" or self.case.reduce in ("land", "lor", "lxor"):
            return _BITS_OF_TRUTH_VALUE
        if self.case.reduce is None:
            return _BITS_OF_MOVED
        return _BITS_OF_NARROW_SUM if self.dtype.size <= 2 else _BITS_OF_SUM

    def wrong_elements(self, start: int, most: int) -> Array:
        """The indices of the next wrong elements from the byte `start`."""
        item, found, count = self.dtype.size, [], 0
        for low, high in self.diff.wrong_spans(start - start % item):
            wrong = by_element(self.diff.observed[low:high] != self.diff.expected(low, high), item)
            found.append(np.flatnonzero(wrong)[: most - count] + low // item)
            if (count := count + len(found[-1])) >= most:
                break
        return np.concatenate(found)

    def flow_at(self, byte: int) -> Flow:
        """The flow that should have filled this byte of the output."""
        return next(flow for flow in self.flows if byte < (flow.at + flow.count) * self.dtype.size)

    def place(self, start: int, stop: int) -> str:
        """Where in the output these bytes lie, in words."""
        flow, item = self.flow_at(start), self.dtype.size
        if len(self.flows) > 1 and flow.source is not None and stop <= (flow.at + flow.count) * item:
            span = name_span(start - flow.at * item, stop - flow.at * item, item)
            return f"{span} of rank {self.case.world_rank(flow.source)}'s region"
        return name_span(start, stop, item)


def name_span(start: int, stop: int, itemsize: int | None) -> str:
    """A range of bytes in words, as elements if it is made of whole ones."""
    noun, unit = ("byte", 1) if not itemsize or start % itemsize or stop % itemsize else ("element", itemsize)
    first, last = start // unit, stop // unit - 1
    return f"{noun} {first}" if first == last else f"{noun}s {first}..{last}"
