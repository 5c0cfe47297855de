"""Fits a sweep's plan to one process that plays every rank, wherever the user has not chosen."""

from collections.abc import Sequence
from dataclasses import replace

from rankproof.cases import DTYPES, OPS, REDUCTIONS, Case
from rankproof.collectives.meaning import buffer_counts
from rankproof.collectives.options import Options
from rankproof.collectives.plan.profiles import largest_size
from rankproof.collectives.sim.cluster import JACCL_OPS, Cluster
from rankproof.collectives.sim.crew import EVERY_RANK_UP_TO
from rankproof.collectives.sim.fault import Fault
from rankproof.collectives.sim.settings import DIRECT, MESH
from rankproof.errors import UsageError
from rankproof.units import KIB, plural, rough_size

_LARGEST = 128 * KIB
_FEW_RANKS = 8
_DTYPES = ("int32", "float32", "bfloat16")
_DTYPES_AT_SCALE = ("int32", "bfloat16")
_SIZES_AT_SCALE = (4, 140, KIB + 4)
# A call's inputs are copied once, and a fault works on up to three copies of an output.
_SPARE_BUFFERS = 4


def fit_plan(options: Options, cluster: Cluster, faults: Sequence[Fault]) -> tuple[Options, list[str]]:
    """The options to run, and the flags that were chosen for the user."""
    chosen = [f"-n {cluster.size}"] if options.ranks is None else []
    options = replace(options, ranks=cluster.size)
    if options.replay:
        return options, []
    faults = [fault for fault in faults if fault.entry.mechanism is not None]
    crowded = cluster.size > _FEW_RANKS
    if options.ops is None and cluster.transport != DIRECT:
        options = replace(options, ops=JACCL_OPS)
        chosen.append(f"--ops {','.join(JACCL_OPS)}")
    if options.dtypes is None and (faults or crowded):
        wanted = {
            *(_DTYPES_AT_SCALE if crowded else _DTYPES),
            *(name for fault in faults for name in fault.settings.dtype),
        }
        if any(size % DTYPES[name].size for size in options.sizes or () for name in wanted) or options.max_size == 1:
            wanted.add("uint8")
        options = replace(options, dtypes=tuple(name for name in DTYPES if name in wanted))
        chosen.append(f"--dtypes {','.join(options.dtypes or ())}")
    if options.reductions is None and crowded:
        wanted = {"sum", *(name for fault in faults for name in fault.settings.reduce)}
        options = replace(options, reductions=tuple(name for name in REDUCTIONS if name in wanted))
        chosen.append(f"--reduce {','.join(options.reductions or ())}")
    if options.sizes is None and options.max_size is None:
        onsets = [_onset(fault) for fault in faults]
        if crowded:
            item = max(4, *(DTYPES[name].size for name in options.dtypes or ()))
            sizes = {*_SIZES_AT_SCALE, *(onset + 132 for onset in onsets if onset >= KIB)}
            options = replace(options, sizes=tuple(sorted({-(-size // item) * item for size in sizes})))
            chosen.append(f"--sizes {','.join(map(str, options.sizes or ()))}")
        else:
            largest = max([_LARGEST, *(1 << onset.bit_length() for onset in onsets)])
            options = replace(options, max_size=largest)
            chosen.append(f"--max-size {rough_size(largest).replace(' ', '')}")
    return options, chosen


def _onset(fault: Fault) -> int:
    """The size up to which a fault cannot show."""
    settings = fault.settings
    start, by = (0 if offset.percent else offset.amount for offset in (settings.start, settings.by))
    frames = settings.frame and settings.frame >= 2 and settings.frame * 1024 * KIB * settings.wires
    wires = 512 * KIB * (settings.on == MESH) + 64 * KIB if settings.wire or settings.direction else 0
    return max(fault.entry.shows_by, settings.above or 0, start, abs(by), frames or 0, wires)


def check_fits(options: Options, cluster: Cluster, faults: Sequence[Fault], available: int) -> None:
    cases = [trial.case for trial in options.replay]
    cases = cases or [Case(op, "uint8", largest_size(options, op, cluster.size)) for op in options.ops or OPS]
    computed = cluster.size if cluster.size <= EVERY_RANK_UP_TO else 3 + 2 * len(faults)

    def need(case: Case) -> int:
        source, target = buffer_counts(case, case.group_size(cluster.size))
        return (computed * (2 * source + target) + _SPARE_BUFFERS * target) * case.itemsize

    if need(case := max(cases, key=need)) > available:
        raise UsageError(
            f"{case.op} of {rough_size(case.size)} on {plural(cluster.size, 'simulated rank')} needs "
            f"{rough_size(need(case))} of memory, and {rough_size(available)} is free: lower --sizes, --max-size or -n"
        )
