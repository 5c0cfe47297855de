"""One wrong output under examination, with what every kind of guess needs to know about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankproof.collectives.diagnose.damage import Damage, by_element
from rankproof.collectives.diagnose.wrong_call import WrongCall
from rankproof.collectives.evidence import Trial
from rankproof.collectives.payload.messages import Payload
from rankproof.model.cases import Array, Case, DType
from rankproof.model.meaning import Flow, flows


@dataclass(frozen=True)
class Inquiry:
    wrong_call: WrongCall
    damage: Damage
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
        return self.damage.dtype

    @cached_property
    def flows(self) -> list[Flow]:
        return flows(self.case, self.payload.size, self.wrong_call.rank)

    @property
    def rate(self) -> float:
        """Bits of surprise in one byte of this payload. Narrow sums are small numbers, which often agree by chance."""
        if self.dtype.family == "bool" or (self.case.reduce or "").startswith("l"):
            return 1.0
        return 7.5 if self.case.reduce is None else 4.0 if self.dtype.size <= 2 else 6.5

    def wrong_elements(self, start: int, most: int) -> Array:
        """The indices of the next wrong elements from the byte `start`."""
        item, found, count = self.dtype.size, [], 0
        for low, high in self.damage.wrong_spans(start - start % item):
            wrong = by_element(self.damage.observed[low:high] != self.damage.expected(low, high), item)
            found.append(np.flatnonzero(wrong)[: most - count] + low // item)
            if (count := count + len(found[-1])) >= most:
                break
        return np.concatenate(found)

    def flow_at(self, byte: int) -> Flow:
        return next(flow for flow in self.flows if byte < (flow.at + flow.count) * self.dtype.size)

    def place(self, start: int, stop: int) -> str:
        """Where in the output these bytes lie, in words."""
        flow, item = self.flow_at(start), self.dtype.size
        if len(self.flows) > 1 and flow.source is not None and stop <= (flow.at + flow.count) * item:
            span = name_span(start - flow.at * item, stop - flow.at * item, item)
            return f"{span} of rank {self.case.world_rank(flow.source)}'s region"
        return name_span(start, stop, item)


def name_span(start: int, stop: int, itemsize: int | None) -> str:
    """In elements where the bytes make whole ones."""
    noun, unit = ("byte", 1) if not itemsize or start % itemsize or stop % itemsize else ("element", itemsize)
    first, last = start // unit, stop // unit - 1
    return f"{noun} {first}" if first == last else f"{noun}s {first}..{last}"
