"""Sweeps under forced algorithms. A library reads its choice once, so each takes a launch of its own."""

import os
from dataclasses import replace

from rankproof.collectives.job.supervisor import supervise
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.forcing import check_forced
from rankproof.collectives.plan.launches import Launch, asks_for_ll128, check_algorithms, list_launches
from rankproof.collectives.verdict.conclude import conclude
from rankproof.collectives.verdict.merging import (
    DEFAULT_CHOICE,
    AlgorithmRun,
    merge_algorithms,
)
from rankproof.errors import UsageError
from rankproof.model.report import Report
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress
from rankproof.units import plural

_LEAST_EXPLAIN_SECONDS = 2.0


def prepare_joined(options: Options) -> None:
    """Call before the library starts."""
    if options.algorithms:
        raise UsageError(
            "--algorithms launches the ranks once for each algorithm, so it cannot join a job: run it without a "
            "launcher, or set one algorithm's variable yourself and leave the flag out"
        )
    check_forced(options.forced)
    for name, value in options.forced:
        os.environ.setdefault(name, value)


def sweep_algorithms(options: Options, progress: Progress) -> SweepReport:
    if options.algorithms is None:
        check_forced(options.forced)
        return _launch(options, progress)[1]
    check_algorithms(options)
    launches, notes = _select(list_launches(options), options)
    share = options.duration and options.duration / (len(launches) + 1)
    runs: list[AlgorithmRun] = []
    relay = _Relay(progress, len(launches) + 1)
    for launch in (DEFAULT_CHOICE, *launches):
        relay.name, relay.done = launch.name, len(runs)
        spent = sum(run.ledger.explain_seconds for run in runs)
        own = replace(
            options,
            ops=launch.ops or options.ops,
            forced=tuple((name, value) for name, value in launch.choice + launch.switches if name not in os.environ),
            duration=share,
            explain_time=max(options.explain_time - spent, min(options.explain_time, _LEAST_EXPLAIN_SECONDS)),
        )
        try:
            runs.append(AlgorithmRun(launch, *_launch(own, relay)))
        except KeyboardInterrupt:
            break
        if _was_interrupted(runs[-1].ledger):
            break
    return merge_algorithms(runs, len(launches) + 1 - len(runs), options, notes)


def _launch(options: Options, progress: Progress) -> tuple[Ledger, SweepReport]:
    assert options.ranks is not None
    ledger = supervise(options, progress, dict(options.forced))
    report = conclude(ledger, options, options.ranks)
    if not options.forced:
        return ledger, report
    line = f"with {' '.join(f'{name}={value}' for name, value in options.forced)}"
    findings = (replace(each, forced=dict(options.forced), details=(line, *each.details)) for each in report.findings)
    return ledger, replace(report, findings=tuple(findings))


def _was_interrupted(ledger: Ledger) -> bool:
    return any(halt.kind == "interrupt" for halt in ledger.halts) or not (ledger.complete or ledger.halts)


def _select(launches: list[Launch], options: Options) -> tuple[list[Launch], list[str]]:
    """Leaves out, and says so, those that the user's variables or the profile rule out."""
    theirs = sorted({name for each in launches for name, _ in each.choice + each.switches if name in os.environ})
    notes = [f"you set {name}={os.environ[name]}, so every launch kept that" for name in theirs]
    free = [
        each
        for each in launches
        if all(os.environ.get(name, value).lower() == value.lower() for name, value in each.choice)
    ]
    reached = [each for each in free if options.profile == "deep" or each.is_plain]
    if len(reached) < len(free):
        others = plural(len(free) - len(reached), "algorithm")
        notes.append(f"{others} for non-blocking and uneven calls did not run: --profile deep makes such calls")
    if options.backend == "nccl" and not asks_for_ll128():
        notes.append("LL128 was not forced, since it can corrupt data without NVLink: NCCL_PROTO=LL128 asks for it")
    return reached, notes


class _Relay(Progress):
    """Many launches as one piece of work."""

    def __init__(self, progress: Progress, launches: int) -> None:
        self._progress, self._launches = progress, launches
        self._said: set[str] = set()
        self.name, self.done = "", 0

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._progress.say(text)

    def update(self, label: str, done: float, total: float) -> None:
        self._progress.update(f"{self.name}: {label}", self.done + done / total, self._launches)

    def keep(self, report: Report) -> None:
        self._progress.keep(report)
