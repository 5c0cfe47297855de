"""The collectives that carry activations between ranks, as opposed to gradients, weights and figures for a log."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

from rankproof.gradients.records import CollectiveCall, Trace

_POINT_TO_POINT = ("send", "recv")
_SUMMING = ("all_reduce", "reduce", "reduce_scatter")


def elements(call: CollectiveCall) -> int:
    return sum(map(math.prod, call.shapes))


def _may_carry_activations(call: CollectiveCall) -> bool:
    is_machinery = call.via in ("DDP", "FSDP", "the optimizer") or call.phase == "step"
    return "float" in call.dtype and not (is_machinery or call.slots)


def is_exchange(call: CollectiveCall) -> bool:
    """Whether a call is part of a forward pass that spans ranks."""
    if not _may_carry_activations(call) or call.phase == "backward":
        return False
    if call.op in (*_POINT_TO_POINT, "all_to_all") or call.via == "autograd":
        return True
    is_in_graph = call.in_graph and not call.drops_graph and elements(call) > 1
    return call.phase == "forward" and (is_in_graph or call.via == "DTensor" or call.op == "reduce_scatter")


class Exchanges:
    """Each rank's exchanges, and the ranks that they link into one model."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self._traces = traces
        self._calls = [list(filter(is_exchange, trace.calls)) for trace in traces]

    def __bool__(self) -> bool:
        return any(self._calls)

    @cached_property
    def suspects(self) -> list[CollectiveCall]:
        """The exchanges, and the forward passes' other calls that might feed the loss without a gradient."""
        return [
            call
            for trace in self._traces
            for call in trace.calls
            if is_exchange(call) or (call.phase == "forward" and _may_carry_activations(call) and elements(call) > 1)
        ]

    @cached_property
    def _models(self) -> list[list[int]]:
        """For each rank, those that compute one forward pass with it."""
        messages = {
            (rank, call.root)
            for rank, calls in enumerate(self._calls)
            for call in calls
            if call.op in _POINT_TO_POINT and call.root is not None
        }
        return _connect(len(self._calls), {*messages, *map(tuple, self._stages)})

    @cached_property
    def _stages(self) -> list[list[int]]:
        """For each rank, those that it is linked to by collectives, and not only by messages."""
        groups = {call.members for calls in self._calls for call in calls if call.op not in _POINT_TO_POINT}
        return _connect(len(self._calls), groups)

    def are_stages(self, a: int, b: int) -> bool:
        """Whether two ranks are different stages of a pipeline, in which some backward passes begin at no loss."""
        passes = (backward for rank in self._models[a] for backward in self._traces[rank].backwards.values())
        is_pipeline = self._models[a] != self._stages[a] and any(backward.objective is None for backward in passes)
        return is_pipeline and b not in self._stages[a]

    def links(self, a: int, b: int) -> bool:
        return b in self._models[a]

    def are_peers(self, a: int, b: int) -> bool:
        """Whether two ranks have the same place in separate copies of the model, as data-parallel ranks do."""
        return not self.links(a, b) and self._models[a].index(a) == self._models[b].index(b)

    def around(self, rank: int, passes: int, sequence: int) -> tuple[list[CollectiveCall], list[CollectiveCall]]:
        """The exchanges before and after an autograd node, of those that come when `passes` backward passes have."""
        calls = [call for call in self._calls[rank] if call.passes == passes]
        before = [call for call in calls if call.sequence <= sequence]
        return before, calls[len(before) :]


def _connect(ranks: int, links: Iterable[Sequence[int]]) -> list[list[int]]:
    """For each rank, all that it reaches by these links."""
    reached = [{rank} for rank in range(ranks)]
    for link in links:
        merged = set().union(*(reached[rank] for rank in link if rank < ranks))
        for rank in merged:
            reached[rank] = merged
    return [sorted(group) for group in reached]


def is_routed(before: Sequence[CollectiveCall], after: Sequence[CollectiveCall]) -> bool:
    """Whether a layer between these exchanges lies between a dispatch and its return, as an expert does."""
    dispatches, returns = (sum(call.op == "all_to_all" for call in calls) for calls in (before, after))
    return dispatches % 2 == 1 and returns > 0


def is_summed(after: Sequence[CollectiveCall]) -> bool:
    return any(call.op in _SUMMING and elements(call) > 1 for call in after)
