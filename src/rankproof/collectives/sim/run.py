"""A sweep of the simulator, from options to report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options, check_number, check_together
from rankproof.collectives.roster import Roster, find_disagreement
from rankproof.collectives.run.runner import HaltError
from rankproof.collectives.session import run_session
from rankproof.collectives.sim.catalog import CATALOG, NONE, read_fault
from rankproof.collectives.sim.cluster import Cluster, build_cluster
from rankproof.collectives.sim.defaults import check_fits, fit_plan, spell_choices
from rankproof.collectives.sim.fault import PlantedFault, Stage
from rankproof.collectives.sim.runner import EVERY_RANK_UP_TO, SimRunner
from rankproof.collectives.sim.settings import CLUSTER, HOW, MAX_RANKS, WHEN, WHERE, WHO
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.jobs.memory import available_memory
from rankproof.jobs.signals import catch_interrupts
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress
from rankproof.units import Spans, plural, spans_of

__all__ = ["list_faults", "simulate"]

_MOST_RESUMPTIONS = 25


def simulate(options: Options, progress: Progress) -> SweepReport:
    """Sweep a simulated cluster with the options' faults planted in it."""
    check_together(replace(options, backend="sim"))
    faults = [read_fault(spec) for spec in options.faults]
    cluster = build_cluster(faults, None if options.ranks is None else check_number("-n", options.ranks, 1, MAX_RANKS))
    if cluster.size == 1:
        return replace(lone_rank(options), simulated=True)
    asked, options = options, fit_plan(options, cluster, faults)
    check_fits(options, cluster, faults, available_memory())
    roster = _roster(cluster, faults, options.seed)
    ledger = Ledger(roster=roster)
    with catch_interrupts() as interrupts:
        progress.say(f"simulating {plural(cluster.size, 'rank')} in this process")
        if halt := find_disagreement(roster):
            ledger.add_halt(halt)
        else:
            diagnoser = Diagnoser(cluster.size, options.explain_time)
            _run(
                SimRunner(cluster, faults, diagnoser, options.timeout, lambda: interrupts() > 0),
                options,
                ledger,
                progress,
            )
        report = conclude(ledger, options, cluster.size)
    return replace(report, notes=(*report.notes, *_notes(report, options, faults, spell_choices(asked, options))))


def _run(runner: SimRunner, options: Options, ledger: Ledger, progress: Progress) -> None:
    """`deep` goes on after a halt, as it does by launching real ranks anew."""
    for _ in range(_MOST_RESUMPTIONS):
        try:
            return run_session(runner, options, ledger, lambda: progress.update(ledger.status, ledger.fraction, 1))
        except HaltError as halted:
            if not ledger.complete:
                ledger.add_pending(runner.pending)
            ledger.add_halt(halted.halt)
            if options.profile != "deep" or options.replay or ledger.complete or halted.halt.trial is None:
                break
    return None


def _roster(cluster: Cluster, faults: Sequence[PlantedFault], seed: int) -> Roster:
    odd = np.zeros(cluster.size, bool)
    for fault in faults:
        if fault.stage is Stage.START:
            odd |= fault.is_on(np.arange(cluster.size))
    seeds = {str(seed + flag): spans_of(np.flatnonzero(odd == flag).tolist()) for flag in (0, 1) if flag in odd}
    devices: dict[str, Spans] = {"simulated": ((0, cluster.size),)}
    facts = {"host": cluster.hosts, "device": devices, "plan:--seed": seeds}
    return Roster(cluster.size, (cluster.library,), facts)


def _notes(report: SweepReport, options: Options, faults: Sequence[PlantedFault], chosen: str) -> Iterator[str]:
    for spec, fault in zip(options.faults, faults, strict=True):
        if fault.entry is not NONE:
            yield f"planted {spec}" + ("" if ":" in spec else f": {fault.entry.summary}")
    if chosen and not options.replay:
        yield f"chosen to suit the simulator: {chosen}"
    if report.ranks > EVERY_RANK_UP_TO:
        yield "in each call one rank was computed for all that no fault reaches, and two for all that a fault does"
    if report.verdict == "pass" and not options.replay and any(fault.entry is not NONE for fault in faults):
        yield "the planted fault changed no byte in these cases: widen them, or give --repeat or --duration"


def list_faults() -> str:
    """The text of `--fault list`."""
    entries = (*CATALOG.values(), NONE)
    width = max(len(entry.name) for entry in entries)
    lines = ["Plant one with: rankproof sweep --backend sim --fault NAME[:KEY=VALUE,...]", ""]
    lines.append(f"{'NAME':{width}}  {'KIND':13}  WHAT GOES WRONG [DEFAULT SETTINGS]")
    for entry in entries:
        defaults = f" [{entry.defaults}]" if entry.defaults else ""
        lines.append(f"{entry.name:{width}}  {entry.kind:13}  {entry.summary}{defaults}")
    groups = {"When": WHEN, "On whom": WHO, "Which bytes": WHERE, "The cluster": CLUSTER}
    for title, keys in (groups | {"How, for the faults whose defaults name it": HOW}).items():
        lines += ["", f"{title}:", *(f"  {f'{name}={key.example}':22}{key.meaning}" for name, key in keys.items())]
    return "\n".join([*lines, "", "Join several values with +. The value `any` lifts a default limit."])
