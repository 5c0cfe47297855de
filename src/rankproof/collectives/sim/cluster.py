"""The simulated cluster: its ranks, hosts and transport, and what that transport offers."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankproof.backends.protocol import why_malformed
from rankproof.collectives.sim.fault import PlantedFault, Stage
from rankproof.collectives.sim.jaccl import Frame, mesh_frames, ring_frames
from rankproof.collectives.sim.settings import CLUSTER, DIRECT, MAX_RANKS, MESH, RING, Settings
from rankproof.errors import UsageError
from rankproof.model.cases import Case
from rankproof.model.sweep import Library
from rankproof.units import Spans, plural
from rankproof.version import __version__

# The mesh's limit is JACCL's own. The ring's is ours: each of its ranks is computed, frame by frame.
_MOST_RANKS = {DIRECT: MAX_RANKS, RING: 32, MESH: 8}
_LIBRARIES = {RING: "MLX jaccl-ring", MESH: "MLX jaccl"}
_JACCL_REDUCTIONS = {"all_reduce": ("sum", "max", "min"), "reduce_scatter": ("sum",)}
JACCL_OPS = ("all_reduce", "all_gather", "reduce_scatter", "send_recv")


@dataclass(frozen=True)
class Cluster:
    """The simulated ranks and their transport. It serves as their `Capabilities`."""

    size: int
    transport: str = DIRECT
    wires: int = 1
    recycles: bool = False
    per_host: int = 8

    @property
    def library(self) -> Library:
        if self.transport == DIRECT:
            return Library("simulator", __version__)
        return Library(_LIBRARIES[self.transport], "simulated")

    @property
    def hosts(self) -> dict[str, Spans]:
        starts = range(0, self.size, self.per_host)
        return {f"sim-{n}": ((start, min(start + self.per_host, self.size)),) for n, start in enumerate(starts)}

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain",)

    def modes(self, op: str) -> tuple[str, ...]:
        return ("blocking",)

    def why_unsupported(self, case: Case) -> str | None:
        if case.pace != "steady":
            return "the simulator has no clock, and so only the steady pace"
        if (reason := why_malformed(case, self)) or self.transport == DIRECT:
            return reason
        if case.op not in JACCL_OPS:
            return f"no {case.op}"
        if case.reduce not in _JACCL_REDUCTIONS.get(case.op, (None,)):
            return f"no {case.reduce} in {case.op}"
        if case.group is not None or case.uneven:
            return "no uneven pieces" if case.uneven else "no subgroups"
        if case.op == "send_recv" and self.transport == RING and case.root not in (0, self.size - 2):
            return "the ring reaches only its neighbours"
        return None

    def frames(self, case: Case, place: int) -> list[Frame]:
        """The frames that fill a rank's output. The direct transport has none: each contribution goes whole."""
        if self.transport == DIRECT:
            return []
        return (ring_frames if self.transport == RING else mesh_frames)(case, self.size, place, self.wires)


def build_cluster(faults: Sequence[PlantedFault], ranks: int | None) -> Cluster:
    """The cluster that the faults describe, with ranks enough for them unless `ranks` is given."""
    chosen = {}
    for key in CLUSTER:
        values = {getattr(fault.settings, key) for fault in faults} - {getattr(Settings, key)}
        if len(values) > 1:
            raise UsageError(f"the faults ask for different clusters: {key}={' and '.join(sorted(map(str, values)))}")
        chosen[key] = values.pop() if values else getattr(Settings, key)
    transport = chosen["on"]
    by_host = any(fault.settings.host or fault.settings.between for fault in faults)
    per_host = chosen["per_host"] or _usual_per_host(transport, ranks, by_host=by_host)
    if ranks is None:
        named = max((_ranks_needed(fault.settings, per_host) for fault in faults), default=0)
        ranks = min(MAX_RANKS, max(named, 3 * per_host if by_host else 4 if transport == DIRECT else 3))
    if ranks > _MOST_RANKS[transport]:
        raise UsageError(f"the simulated {transport} takes at most {_MOST_RANKS[transport]} ranks, not {ranks:,}")
    cluster = Cluster(ranks, transport, chosen["wires"], chosen["buffers"] == "recycled", per_host)
    for fault in faults:
        if ranks > 1 and (reason := _why_out_of_reach(fault, cluster)):
            raise UsageError(f"--fault {fault.entry.name} could never strike: {reason}")
    return cluster


def _usual_per_host(transport: str, ranks: int | None, *, by_host: bool) -> int:
    """A Mac is one rank. Elsewhere a host has eight, unless a fault names hosts and that would leave too few."""
    if transport != DIRECT:
        return 1
    if not by_host or (ranks or 0) >= 4 * Cluster.per_host:
        return Cluster.per_host
    return 1 if ranks and ranks < 4 else 2


def _ranks_needed(settings: Settings, per_host: int) -> int:
    hosts = (*settings.host, 1) if settings.between else settings.host
    first_of_hosts = [host * per_host for host in hosts]
    return 1 + max((*settings.rank, *settings.sender, *settings.receiver, *settings.link, *first_of_hosts), default=0)


def _why_out_of_reach(fault: PlantedFault, cluster: Cluster) -> str | None:
    """Why a fault could never strike on this cluster, or None if it can."""
    settings = fault.settings
    if (needed := _ranks_needed(settings, cluster.per_host)) > cluster.size:
        return f"it is placed on rank {needed - 1:,}, and there are {plural(cluster.size, 'rank')}, counted from 0"
    if fault.stage is Stage.START and len(settings.rank) in (0, cluster.size):
        return "name some of the ranks, and not all, with rank="
    if settings.above is not None and settings.upto is not None and settings.above >= settings.upto:
        return f"no size is above {settings.above:,} and at most {settings.upto:,} bytes"
    if cluster.transport != RING and (settings.direction or fault.stage is Stage.FRAMES):
        return f"only the ring has directions (on={RING})"
    if cluster.transport == DIRECT and (settings.names_frames or cluster.wires > 1):
        return f"only JACCL has wires and frames (on={RING} or on={MESH})"
    if (settings.wire or 0) >= cluster.wires:
        return f"wires count from 0, so wire={settings.wire} needs wires={(settings.wire or 0) + 1}"
    apart = (settings.link[0] - settings.link[1]) % cluster.size if settings.link else 1
    if cluster.transport == RING and apart not in (1, cluster.size - 1):
        return "the ring links only neighbours"
    return None
