"""Sweeps under forced algorithms. A library reads its choice once, so each takes a launch of its own."""

import os
from collections.abc import Callable
from dataclasses import replace

from rankproof.collectives.job.local import sweep_locally
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.algorithms import choose_algorithms
from rankproof.collectives.verdict.conclude import conclude
from rankproof.collectives.verdict.merging import DEFAULT_CHOICE, AlgorithmRun, merge_algorithms
from rankproof.model.report import Report
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress

_LEAST_EXPLAIN_SECONDS = 2.0


def sweep_algorithms(options: Options, progress: Progress, interrupts: Callable[[], int]) -> SweepReport:
    """Launch once with the library's own choice and once for each algorithm; or once, as a replay token forces."""
    if options.algorithms is None:
        return _launch(options, progress, interrupts)[1]
    forced, notes = choose_algorithms(options)
    algorithms = [DEFAULT_CHOICE, *forced]
    runs: list[AlgorithmRun] = []
    relay = _ProgressOfLaunches(progress, len(algorithms))
    for algorithm in algorithms:
        relay.name, relay.done = algorithm.name, len(runs)
        spent = sum(run.ledger.explain_seconds for run in runs)
        variables = algorithm.choice + algorithm.switches
        own = replace(
            options,
            ops=algorithm.ops or options.ops,
            forced=tuple((name, value) for name, value in variables if name not in os.environ),
            duration=options.duration and options.duration / len(algorithms),
            explain_time=max(options.explain_time - spent, min(options.explain_time, _LEAST_EXPLAIN_SECONDS)),
        )
        runs.append(AlgorithmRun(algorithm, *_launch(own, relay, interrupts)))
        if interrupts() or _was_interrupted(runs[-1].ledger):
            break
        if runs[-1].report.findings:
            relay.failed = merge_algorithms(runs, len(algorithms) - len(runs), options, notes)
            progress.keep(relay.failed)
    return merge_algorithms(runs, len(algorithms) - len(runs), options, notes)


def _launch(options: Options, progress: Progress, interrupts: Callable[[], int]) -> tuple[Ledger, SweepReport]:
    assert options.ranks is not None
    ledger = sweep_locally(options, progress, interrupts)
    report = conclude(ledger, options, options.ranks)
    if not options.forced:
        return ledger, report
    line = f"with {' '.join(f'{name}={value}' for name, value in options.forced)}"
    findings = [
        replace(finding, forced=dict(options.forced), details=(line, *finding.details)) for finding in report.findings
    ]
    return ledger, replace(report, findings=tuple(findings))


def _was_interrupted(ledger: Ledger) -> bool:
    return any(halt.kind == "interrupt" for halt in ledger.halts) or not (ledger.complete or ledger.halts)


class _ProgressOfLaunches(Progress):
    """Shows many launches as one piece of work."""

    def __init__(self, progress: Progress, launches: int) -> None:
        self._progress, self._launches = progress, launches
        self._said: set[str] = set()
        self.name, self.done = "", 0
        self.failed: Report | None = None
        """The report of the launches so far, if they have a finding, which no later interim report may replace."""

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._progress.say(text)

    def update(self, label: str, done: float, total: float) -> None:
        self._progress.update(f"{self.name}: {label}", self.done + done / total, self._launches)

    def keep(self, report: Report) -> None:
        if self.failed is None:
            self._progress.keep(report)
