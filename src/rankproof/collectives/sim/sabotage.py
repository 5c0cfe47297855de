"""Applies faults to one rank's side of a call. It needs only the buffers, so a real library can lie beneath it."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from rankproof.backends.protocol import Request
from rankproof.collectives.payload.mixing import mix
from rankproof.collectives.sim.cluster import Cluster
from rankproof.collectives.sim.fault import Kept, PlantedFault, Site, Stage
from rankproof.collectives.sim.jaccl import Frame
from rankproof.collectives.sim.peers import Peers, read_view, write_view
from rankproof.collectives.sim.settings import DIRECT, RING
from rankproof.model import meaning
from rankproof.model.cases import Array, Case
from rankproof.units import KIB, Spans, merge_spans

_ON_THE_WAY = (Stage.INPUT, Stage.OWN, Stage.WIRE)
_NOTHING = np.empty(0, np.uint8)
_PAGE = 16 * KIB


@dataclass(frozen=True, slots=True)
class SabotagedCall:
    """One call, and the faults that have a part in it."""

    case: Case
    number: int
    striking: tuple[PlantedFault, ...]
    involved: tuple[PlantedFault, ...]
    """Those that strike, and those that only keep this call's data for later."""


class Saboteur:
    """Plants faults in calls.

    It counts calls on each group apart, as a library does, so that every rank's own saboteur agrees on them.
    """

    def __init__(self, faults: Sequence[PlantedFault], cluster: Cluster) -> None:
        self.faults = [fault for fault in faults if fault.entry.mechanism is not None]
        self._cluster = cluster
        self._counts: Counter[Hashable] = Counter()
        self._kept: defaultdict[Hashable, deque[Kept]] = defaultdict(deque)
        self._recycled: dict[tuple[int, int], Array] = {}

    def begin(self, case: Case) -> SabotagedCall:
        """Count a call and decide which faults strike it. Every rank of its group does this once."""
        striking = []
        for fault in self.faults:
            if fault.fits(case):
                self._counts[fault, case.group] += 1
                if fault.is_due(self._counts[fault, case.group]):
                    striking.append(fault)
        self._counts[case.group] += 1
        involved = tuple(fault for fault in self.faults if fault in striking or fault.remembers)
        return SabotagedCall(case, self._counts[case.group], tuple(striking), involved)

    def victims(self, fault: PlantedFault, case: Case) -> Array:
        """For each place in the group, whether the fault can reach it."""
        return _victims(fault, self._cluster, Case(case.op, "", 1, case.reduce and "sum", case.root, case.group))

    def enter(self, call: SabotagedCall, place: int, request: Request, peers: Peers) -> None:
        """Raises `StopError` if the call does not return on this rank."""
        for fault in call.striking:
            if fault.stage is Stage.HALT and self.victims(fault, call.case)[place]:
                assert fault.entry.mechanism is not None
                fault.entry.mechanism(self._site(fault, call, place, request, peers, []))

    def deliver(
        self, call: SabotagedCall, place: int, request: Request, peers: Peers, result: Array | None = None
    ) -> None:
        """Write the rank's output. `result` is a real library's, as bytes; without it, the peers' inputs give it."""
        case, cluster, target = call.case, self._cluster, request.target
        if target is None or not target.count:
            return
        flows = meaning.flows(case, case.group_size(cluster.size), place)
        data = peers.output(case.reduce, flows) if result is None else result
        faults = [fault for fault in call.involved if self._may_reach(fault, case, place)]
        if not faults and cluster.transport == DIRECT and not cluster.recycles:
            write_view(target, data)
            return
        recycled = self._recycled_buffer(case.world_rank(place), len(data)) if cluster.recycles else None
        before = read_view(target) if recycled is None else recycled
        frames = cluster.frames(case, place)
        sites = {fault: self._site(fault, call, place, request, peers, flows) for fault in faults}
        for site in sites.values():
            site.data, site.before, site.frames = data, before, frames
        on_ring = cluster.transport == RING
        early = [
            fault for fault in faults if fault.stage in _ON_THE_WAY and not (on_ring and fault.stage is Stage.WIRE)
        ]
        with np.errstate(all="ignore"):
            if early:
                self._damage_contributions(call, {fault: sites[fault] for fault in early})
            self._act_at((Stage.RESULT, Stage.FRAMES), call, sites)
            if cluster.transport != DIRECT:
                _copy_frames(frames, data, before)
            self._act_at((Stage.WIRE, Stage.OUTPUT) if on_ring else (Stage.OUTPUT,), call, sites)
            write_view(target, data)
            if recycled is not None:
                recycled[:] = data
            self._act_at((Stage.MEMORY,), call, sites)

    def _may_reach(self, fault: PlantedFault, case: Case, place: int) -> bool:
        # On the ring, data passes through other ranks on its way.
        return (self._cluster.transport == RING and fault.stage is Stage.WIRE) or self.victims(fault, case)[place]

    def _site(
        self,
        fault: PlantedFault,
        call: SabotagedCall,
        place: int,
        request: Request,
        peers: Peers,
        flows: list[meaning.Flow],
    ) -> Site:
        group_size, draw = call.case.group_size(self._cluster.size), mix(call.number, call.case.world_rank(place))
        return Site(fault.settings, request, place, group_size, flows, peers, draw, _NOTHING, _NOTHING, 0, 0, (), [])

    def _recycled_buffer(self, rank: int, length: int) -> Array:
        """MLX takes an output from its cache of freed buffers, uncleared. A new one is zero."""
        pages = -(-length // _PAGE)
        if (rank, pages) not in self._recycled:
            self._recycled[rank, pages] = np.zeros(pages * _PAGE, np.uint8)
        return self._recycled[rank, pages][:length]

    def _act_at(self, stages: tuple[Stage, ...], call: SabotagedCall, sites: dict[PlantedFault, Site]) -> None:
        for fault, site in sites.items():
            if fault.stage in stages:
                self._act(fault, call, site, None, 0)

    def _damage_contributions(self, call: SabotagedCall, sites: dict[PlantedFault, Site]) -> None:
        """Apply the faults that strike a rank's data before it is delivered or reduced."""
        case, whole = call.case, next(iter(sites.values()))
        senders = {fault: _senders(fault, self._cluster, case.group, whole.place) for fault in sites}

        def damage(sender: int, data: Array, before: Array, at: int) -> None:
            for fault, site in sites.items():
                if sender in senders[fault]:
                    self._act(
                        fault, call, replace(site, data=data, before=before, draw=mix(site.draw, sender)), sender, at
                    )

        def damaged(struck: list[int], flow: meaning.Flow) -> Iterator[Array]:
            empty = np.zeros_like(whole.data)
            for sender, piece in zip(struck, whole.peers.pieces(struck, flow.start, flow.count), strict=True):
                copy = piece.copy()
                damage(sender, copy.view(np.uint8), empty, 0)
                yield copy

        if case.reduce is not None:
            struck, flow = frozenset().union(*senders.values()), whole.flows[0]
            whole.data[:] = whole.peers.reduced(case.reduce, flow, struck, damaged(sorted(struck), flow)).view(np.uint8)
            return
        for flow in whole.flows:
            part = slice(flow.at * case.itemsize, (flow.at + flow.count) * case.itemsize)
            if any(flow.source in places for places in senders.values()):
                damage(flow.source or 0, whole.data[part], whole.before[part], part.start)

    def _act(self, fault: PlantedFault, call: SabotagedCall, site: Site, sender: int | None, at: int) -> None:
        """Apply one fault to a site whose data lies `at` bytes into the output, and keep what it must remember."""
        case, settings = call.case, fault.settings
        assert fault.entry.mechanism is not None
        arrived = None
        if fault.remembers and (settings.pool == "one" or fault.fits_size(case.size)):
            ends = (case.world_rank(site.place), sender if sender is None else case.world_rank(sender))
            site.earlier = kept = self._kept[fault, ends, settings.pool == "size" and (case.op, case.size)]
            arrived = Kept(case, site.data.copy())
        if fault in call.striking:
            for span in self._spans(fault, site, at):
                site.start, site.stop = span
                fault.entry.mechanism(site)
        if arrived is not None:
            kept.appendleft(arrived)
            if len(kept) > settings.ago:
                kept.pop()

    def _spans(self, fault: PlantedFault, site: Site, at: int) -> Spans:
        """The bytes of a site that a fault's settings choose."""
        start, stop = fault.span(len(site.data), site.case.itemsize)
        spans = [(start, stop)]
        by_route = fault.stage is Stage.WIRE and self._cluster.transport == RING
        if by_route or fault.settings.names_frames:
            frames = (frame for frame in site.frames if _is_named(frame, fault))
            frames = (frame for frame in frames if not by_route or self._crosses(frame, fault, site.place))
            spans = [(max(start, frame.start - at), min(stop, frame.stop - at)) for frame in frames]
        return merge_spans(span for span in spans if span[0] < span[1])

    def _crosses(self, frame: Frame, fault: PlantedFault, place: int) -> bool:
        hops = frame.hops(place, self._cluster.size)
        return any(sender in _senders(fault, self._cluster, None, receiver) for sender, receiver in hops)


def _is_named(frame: Frame, fault: PlantedFault) -> bool:
    settings = fault.settings
    return (
        settings.wire in (None, frame.wire)
        and settings.direction in (None, frame.direction)
        and settings.frame in (None, frame.number)
    )


def _copy_frames(frames: list[Frame], data: Array, before: Array) -> None:
    """Leave in `data` only what the frames bring; the rest is as it was before."""
    landed = before.copy()
    for frame in frames:
        landed[frame.start : frame.stop] = data[frame.start : frame.stop]
    data[:] = landed


@lru_cache(maxsize=256)
def _senders(fault: PlantedFault, cluster: Cluster, group: tuple[int, ...] | None, place: int) -> frozenset[int]:
    """The places whose contribution to this one passes through the faulty part."""
    world = np.array(group or range(cluster.size))
    return frozenset(np.flatnonzero(fault.touches(world, world[place : place + 1], cluster.per_host)).tolist())


@lru_cache(maxsize=1024)
def _victims(fault: PlantedFault, cluster: Cluster, case: Case) -> Array:
    world = np.array(case.group or range(cluster.size))
    if fault.stage not in _ON_THE_WAY and not fault.settings.names_links:
        return fault.is_on(world)
    group_size = len(world)
    receivers = np.array([place for place in range(group_size) if meaning.has_output(case, place)])
    flows = meaning.flows(case, group_size, int(receivers[0]))
    if len(flows) > 1 or flows[0].source is None:
        senders = world[:, None]
    else:
        senders = world[[meaning.flows(case, group_size, place)[0].source or 0 for place in receivers.tolist()]][
            None, :
        ]
    reached = np.zeros(group_size, bool)
    reached[receivers] = fault.touches(senders, world[receivers][None, :], cluster.per_host).any(axis=0)
    return reached
