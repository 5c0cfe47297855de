"""Pairs the ranks' collectives, group by group and in order."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rankproof.gradients.records import CollectiveCall, Trace

_ELEMENTWISE = ("all_reduce", "reduce", "broadcast")


@dataclass(frozen=True)
class Mismatch:
    what: str
    ranks: tuple[int, int]
    calls: tuple[CollectiveCall, CollectiveCall]


@dataclass(frozen=True)
class Wait:
    rank: int
    call: CollectiveCall
    absent: tuple[int, ...]


@dataclass
class Matched:
    groups: list[list[dict[int, CollectiveCall]]] = field(default_factory=list)
    """For each group, the calls that met, up to its first mismatch."""
    mismatch: Mismatch | None = None
    waits: list[Wait] = field(default_factory=list)


def match_calls(traces: Sequence[Trace]) -> Matched:
    streams: dict[tuple[str, tuple[int, ...], bool], dict[int, list[CollectiveCall]]] = defaultdict(
        lambda: defaultdict(list)
    )
    # A receive from any rank could pair with any send.
    loose = {call.group for trace in traces for call in trace.calls if call.op == "recv" and call.root is None}
    for trace in traces:
        for call in trace.calls:
            if call.op not in ("send", "recv"):
                streams[call.group, call.members, False][trace.rank].append(call)
            elif call.group not in loose and call.root is not None:
                ends = (trace.rank, call.root) if call.op == "send" else (call.root, trace.rank)
                streams[call.group, ends, True][trace.rank].append(call)
    matched = Matched()
    for (_, members, _), calls in streams.items():
        met: list[dict[int, CollectiveCall]] = []
        matched.groups.append(met)
        for index in range(max(map(len, calls.values()))):
            here = {rank: calls[rank][index] for rank in members if index < len(calls[rank])}
            if mismatch := _compare(here):
                matched.mismatch = matched.mismatch or mismatch
                break
            if absent := tuple(rank for rank in members if rank not in here):
                matched.waits += [Wait(rank, call, absent) for rank, call in here.items()]
                break
            met.append(here)
    return matched


def _compare(calls: dict[int, CollectiveCall]) -> Mismatch | None:
    (first, model), *rest = calls.items()
    for rank, call in rest:
        if what := _difference(model, call):
            return Mismatch(what, (first, rank), (model, call))
    for a, sender in calls.items():
        for b, receiver in calls.items() if sender.splits else ():
            to, origin = sender.members.index(b), sender.members.index(a)
            if sender.splits and receiver.splits and sender.splits[0][to:][:1] != receiver.splits[1][origin:][:1]:
                return Mismatch("split sizes", (a, b), (sender, receiver))
    return None


def _difference(a: CollectiveCall, b: CollectiveCall) -> str:
    paired = {a.op, b.op} == {"send", "recv"}
    if a.op != b.op and not paired:
        return "op"
    if a.dtype != b.dtype:
        return "dtype"
    if a.reduction and b.reduction and a.reduction != b.reduction:
        return "reduction"
    if a.root != b.root and not paired:
        return "root"
    if a.splits or b.splits:
        return ""
    if sum(map(math.prod, a.shapes)) != sum(map(math.prod, b.shapes)):
        return "size"
    # A flat buffer for a matrix is common and harmless; a transposed matrix is neither.
    shapes = [[size for size in call.shapes[0] if size != 1] for call in (a, b) if len(call.shapes) == 1]
    if len(shapes) == 2 and min(map(len, shapes)) > 1 and shapes[0] != shapes[1]:
        return "shape"
    return "layout" if a.op in _ELEMENTWISE and a.layout != b.layout else ""
