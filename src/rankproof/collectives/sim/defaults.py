"""Fits a sweep's plan to one process that plays every rank, wherever the user has not chosen."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil, inf

from rankproof.collectives.options import Options
from rankproof.collectives.plan.choice import plan_sweep
from rankproof.collectives.plan.profiles import largest_size, why_unsupported
from rankproof.collectives.sim.cluster import JACCL_OPS, Cluster
from rankproof.collectives.sim.fault import PlantedFault
from rankproof.collectives.sim.runner import EVERY_RANK_UP_TO
from rankproof.collectives.sim.settings import DIRECT, MESH, RING
from rankproof.errors import UsageError
from rankproof.model.cases import DTYPES, OPS, REDUCTIONS, Case
from rankproof.model.meaning import buffer_counts
from rankproof.units import KIB, MIB, plural, rough_size

_LARGEST = 128 * KIB
_FEW_RANKS = 8
_OPS = ("all_reduce", "all_gather", "send_recv")
_DTYPES, _DTYPES_AT_SCALE = ("int32", "float32"), ("int32", "bfloat16")
_SIZES_AT_SCALE = (4, 140, KIB + 4)
# Far enough past the size at which a fault begins for it to have room, and no multiple of a vector.
_PAST_ONSET = 132
_STRIKES_WANTED = 6
_MOST_CALLS = 200_000
# A call's inputs are copied once, and a fault works on up to three copies of an output.
_SPARE_BUFFERS = 4


def fit_plan(options: Options, cluster: Cluster, faults: Sequence[PlantedFault]) -> Options:
    """An ordinary plan, cut down to take seconds, that reaches the sizes and makes the calls that the faults need."""
    options = replace(options, ranks=cluster.size)
    if options.replay:
        return options
    faults = [fault for fault in faults if fault.entry.mechanism is not None]
    fitted = _narrow(options, cluster, faults, rare=False)
    if options.repeat is None and options.duration is None and _repeat_needed(fitted, cluster, faults):
        fitted = _narrow(options, cluster, faults, rare=True)
        return replace(fitted, repeat=_repeat_needed(fitted, cluster, faults))
    return fitted


def spell_choices(asked: Options, fitted: Options) -> str:
    """The flags that `fit_plan` added."""
    flags = {"ranks": "-n", "reductions": "--reduce", "max_size": "--max-size"}
    words = []
    for name in ("ranks", "ops", "dtypes", "reductions", "sizes", "max_size", "repeat"):
        if (value := getattr(fitted, name)) != getattr(asked, name):
            value = rough_size(value).replace(" ", "") if name == "max_size" else value
            words += [flags.get(name, f"--{name}"), ",".join(map(str, value)) if isinstance(value, tuple) else value]
    return " ".join(map(str, words))


def _narrow(options: Options, cluster: Cluster, faults: Sequence[PlantedFault], *, rare: bool) -> Options:
    """Fill in the ops, dtypes, reductions and sizes. A `rare` fault gets few cases, so that each is called often."""
    crowded, jaccl = cluster.size > _FEW_RANKS, cluster.transport != DIRECT

    def named(key: str, usual: Iterable[str], order: Iterable[str]) -> tuple[str, ...]:
        asked = [getattr(fault.settings, key) for fault in faults]
        wanted = set().union(*asked, () if rare and all(asked) else usual)
        return tuple(name for name in order if name in wanted)

    if options.ops is None and (faults or jaccl):
        options = replace(options, ops=named("op", _OPS if faults else JACCL_OPS, OPS))
    if options.dtypes is None and (faults or crowded):
        usual = _DTYPES[:1] if rare else _DTYPES_AT_SCALE if crowded else _DTYPES
        bytewise = any(size % 4 for size in options.sizes or ()) or (options.max_size or 4) < 4
        options = replace(options, dtypes=named("dtype", [*usual, "uint8"] if bytewise else usual, DTYPES))
    if options.reductions is None and (faults or crowded) and options.profile != "deep":
        options = replace(options, reductions=named("reduce", ["sum"], REDUCTIONS))
    if options.sizes is not None or options.max_size is not None:
        return options
    onsets = [onset_of(fault) for fault in faults]
    if not (crowded or rare):
        return replace(options, max_size=max([_LARGEST, *(1 << onset.bit_length() for onset in onsets)]))
    item = max(4, *(DTYPES[name].size for name in options.dtypes or ()))
    sizes = [min(onset + _PAST_ONSET, f.settings.upto or inf) for onset, f in zip(onsets, faults, strict=True)]
    if not rare:
        sizes += _SIZES_AT_SCALE
    return replace(options, sizes=tuple(sorted({max(1, int(size) // item) * item for size in sizes})))


def onset_of(fault: PlantedFault) -> int:
    """The size up to which a fault may be unable to show, in whole elements of any dtype."""
    settings = fault.settings
    offsets = (abs(offset.amount) for offset in (settings.start, settings.by) if not offset.percent)
    # The ring cuts a message into a slice for each wire and direction, and only a slice above 1 MiB has a third frame.
    frames = max(0, (settings.frame or 0) - 1) * settings.wires * (2 * MIB if settings.on == RING else MIB)
    wires = (512 * KIB if settings.on == MESH else 64 * KIB) if settings.names_frames else 0
    return ceil(max(fault.entry.shows_by, settings.above or 0, *offsets, frames, wires) / 16) * 16


def _repeat_needed(options: Options, cluster: Cluster, faults: Sequence[PlantedFault]) -> int | None:
    """The calls of each case with which every fault strikes several times, if the plan's own are too few."""
    waits = {f: f.settings.after + _STRIKES_WANTED * f.settings.every / f.settings.rate for f in faults}
    if all(wait == _STRIKES_WANTED for wait in waits.values()):
        return None
    plan = [trial for trial in plan_sweep(options, cluster) if why_unsupported(trial.case, cluster) is None]
    repeats = []
    for fault, wait in waits.items():
        fitting = [trial.calls for trial in plan if fault.fits(trial.case)]
        if 0 < sum(fitting) < wait:
            repeats.append(min(ceil(wait / len(fitting)), max(3, _MOST_CALLS // len(plan))))
    return max(repeats, default=None)


def check_fits(options: Options, cluster: Cluster, faults: Sequence[PlantedFault], available: int) -> None:
    """Raise `UsageError` if the largest case needs more memory than is available."""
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
