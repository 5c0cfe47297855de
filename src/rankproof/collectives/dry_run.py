"""`sweep --dry-run`: the plan for any back end and number of ranks, with no library, hardware or launch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rankproof.backends.catalog import traits_of
from rankproof.backends.mlx.hostfile import choose_transports, read_hostfile
from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import Trial
from rankproof.collectives.options import Options, check_number
from rankproof.collectives.plan.choice import plan_sweep
from rankproof.collectives.plan.footprint import buffer_memory
from rankproof.collectives.plan.huge import is_huge
from rankproof.collectives.plan.profiles import why_unsupported
from rankproof.collectives.sim.catalog import read_fault
from rankproof.collectives.sim.cluster import build_cluster
from rankproof.collectives.sim.defaults import fit_plan
from rankproof.collectives.sim.settings import MAX_RANKS
from rankproof.collectives.user.capabilities import UserCapabilities
from rankproof.collectives.user.loading import keywords_of
from rankproof.model.cases import DTYPES, OPS, REDUCTIONS, Case
from rankproof.model.meaning import delivered_count
from rankproof.model.report import Counts, Table
from rankproof.model.sweep import LeftOut, Planned, PlanReport
from rankproof.units import MIB, exact_size, plural, rough_size

# Planning takes time in proportion to the ranks, and must stay quick.
_MOST_RANKS = 1 << 14
# The payloads' tables, the piece in which the right answer is made, and the arena's spare bytes.
_BESIDES_ON_A_GPU = 200 * MIB


def plan_only(options: Options) -> PlanReport:
    """The plan, as a report. Without a host file, `options.backend` must have been chosen."""
    sweeps = list(_sweeps(options))
    options, ranks = sweeps[0][0], sweeps[0][1].size
    trials: list[Trial] = []
    reasons: Counter[str] = Counter()
    for own, capabilities in sweeps if ranks > 1 else ():
        if options.calls:
            capabilities = UserCapabilities(capabilities, own, {call.op: keywords_of(call.op) for call in own.calls})
        for trial in plan_sweep(own, capabilities):
            if (reason := why_unsupported(trial.case, capabilities)) is None:
                trials.append(trial)
            else:
                reasons[reason] += 1
    plan, left_out = _rows(trials, ranks), tuple(LeftOut(*item) for item in reasons.most_common())
    moved, calls = sum(row.bytes for row in plan), sum(row.calls for row in plan)
    huge = {trial.case for trial in trials if is_huge(trial.case, options, ranks)}
    buffers = max((buffer_memory(trial.case, ranks, options) for trial in trials if trial.case not in huge), default=0)
    backend = ",".join(own.backend for own, _ in sweeps)
    return PlanReport(
        verdict="inconclusive",
        title=f"plan of a {options.profile} sweep of {backend}, {plural(ranks, 'rank')}, seed {options.seed}",
        summary=(
            f"nothing was run; the plan has {plural(len(trials), 'case')} in {plural(calls, 'call')}, and leaves out "
            f"{reasons.total():,}; {rough_size(moved)} to move and check; {rough_size(buffers)} of buffers per rank"
        ),
        counts=Counts(unsupported=reasons.total()),
        tables=tuple(_tables(plan, left_out)),
        notes=tuple(_notes(options, ranks, huge)),
        backend=backend,
        ranks=ranks,
        profile=options.profile,
        seed=options.seed,
        simulated=options.simulated,
        skipped=len(trials),
        plan=plan,
        left_out=left_out,
        bytes_to_move=moved,
        memory_per_rank=buffers + _besides_buffers(options),
    )


def _sweeps(options: Options) -> Iterator[tuple[Options, Capabilities]]:
    """The sweeps to plan: one, unless a host file's cabling allows several transports."""
    if options.hostfile:
        file = read_hostfile(Path(options.hostfile), options.ranks)
        for name in choose_transports(file, options.backend):
            yield replace(options, backend=name), traits_of(name).capabilities(len(file.hosts), None)
    elif options.simulated:
        faults = [read_fault(spec) for spec in options.faults]
        cluster = build_cluster(
            faults, None if options.ranks is None else check_number("-n", options.ranks, 1, MAX_RANKS)
        )
        yield fit_plan(options, cluster, faults), cluster
    else:
        ranks = check_number("the number of ranks (-n)", 2 if options.ranks is None else options.ranks, 1, _MOST_RANKS)
        yield options, options.traits.capabilities(ranks, options.device)


def _rows(trials: Sequence[Trial], ranks: int) -> tuple[Planned, ...]:
    series: dict[tuple[str, str, str | None], list[Trial]] = {}
    for trial in trials:
        series.setdefault((trial.case.op, trial.case.dtype, trial.case.reduce), []).append(trial)
    rows = []
    for (op, dtype, reduction), members in series.items():
        # Half of a mixed burst's calls are the partner's.
        kinds = [(trial, {trial.case, trial.case.swapped()}) for trial in members]
        calls = [(case, trial.calls * case.depth // len(cases)) for trial, cases in kinds for case in cases]
        moved = sum(count * delivered_count(case, case.group_size(ranks)) * case.itemsize for case, count in calls)
        largest = max(trial.case.size for trial in members)
        rows.append(Planned(op, dtype, reduction, len(members), sum(count for _, count in calls), moved, largest))
    dtypes, reductions = list(DTYPES), [None, *REDUCTIONS]
    return tuple(
        sorted(rows, key=lambda row: (OPS.index(row.op), dtypes.index(row.dtype), reductions.index(row.reduce)))
    )


def _tables(plan: Sequence[Planned], left_out: Sequence[LeftOut]) -> Iterator[Table]:
    for field, names, other in (("op", OPS, "dtype"), ("dtype", DTYPES, "op")):
        rows = []
        for name in names:
            if mine := [row for row in plan if getattr(row, field) == name]:
                rows.append((name, *_totals(mine, other)))
        if rows:
            yield Table("", (field, "cases", f"{other}s", "reductions", "largest size", "to move"), tuple(rows))
    if left_out:
        yield Table("", ("left out", "cases"), tuple((row.reason, f"{row.cases:,}") for row in left_out))


def _totals(rows: Sequence[Planned], field: str) -> tuple[str, ...]:
    return (
        f"{sum(row.cases for row in rows):,}",
        str(len({getattr(row, field) for row in rows})),
        str(len({row.reduce for row in rows if row.reduce}) or "-"),
        exact_size(max(row.largest for row in rows)),
        rough_size(sum(row.bytes for row in rows)),
    )


def _is_on_gpu(options: Options) -> bool:
    return options.traits.is_on_gpu(options.device)


def _besides_buffers(options: Options) -> int:
    return _BESIDES_ON_A_GPU if _is_on_gpu(options) else options.traits.base_memory


def _notes(options: Options, ranks: int, huge: set[Case]) -> Iterator[str]:
    if ranks == 1:
        yield "one rank exchanges nothing, so there is nothing to plan: give at least 2 (-n 2)"
    if not options.simulated:
        more = rough_size(_besides_buffers(options)) + (" of its GPU's memory" if _is_on_gpu(options) else "")
        yield f"besides its buffers and what the library takes, a rank needs about {more}"
        yield "this is the plan for a current release of the library; an older one may lack more"
    if huge:
        most = rough_size(max(buffer_memory(case, ranks, options) for case in huge))
        yield f"{plural(len(huge), 'case')} past 2 GiB take up to {most} per rank, and run only if twice that is free"
    if options.calls:
        yield "no function was imported: this is the plan for one that takes every reduction, root and size"
    if options.duration:
        yield "--duration cycles through these cases until the time is up, so the figures are for one pass"
    if options.algorithms:
        yield "--algorithms runs part of this plan again under each algorithm, which is not counted here"
