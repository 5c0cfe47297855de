"""Sweeps under forced algorithms. A library reads its choice once, so each takes a launch of its own."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rankproof.collectives.diagnose.causes import varied_axes
from rankproof.collectives.job.supervisor import supervise
from rankproof.collectives.ledger import Ledger, OpAccount, Tally
from rankproof.collectives.options import Options
from rankproof.collectives.plan.forcing import check_forced
from rankproof.collectives.plan.launches import Launch, asks_for_ll128, check_algorithms, list_launches
from rankproof.collectives.results import SweepFinding, SweepReport
from rankproof.collectives.verdict.conclude import conclude
from rankproof.collectives.verdict.known import release_of
from rankproof.errors import UsageError
from rankproof.findings import Finding, Report, Table
from rankproof.progress import Progress
from rankproof.units import plural

_DEFAULT = Launch("the default choice", (), (), ())
_LEAST_EXPLAIN_SECONDS = 2.0
# Earlier releases run the ring in place of an algorithm that is unavailable.
_NCCL_REFUSES_SINCE = (2, 24)


@dataclass(frozen=True)
class _Run:
    launch: Launch
    ledger: Ledger
    report: SweepReport

    @property
    def is_unavailable(self) -> bool:
        """Whether the library refused the algorithm. NCCL returns from an empty call before it chooses one."""
        return self.ledger.complete and not self.ledger.checked and not self.report.findings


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
    runs: list[_Run] = []
    relay = _Relay(progress, len(launches) + 1)
    for launch in (_DEFAULT, *launches):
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
            runs.append(_Run(launch, *_launch(own, relay)))
        except KeyboardInterrupt:
            break
        if _was_interrupted(runs[-1].ledger):
            break
    return _merge(runs, len(launches) + 1 - len(runs), options, notes)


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


def _merge(runs: list[_Run], missed: int, options: Options, notes: list[str]) -> SweepReport:
    assert options.ranks is not None
    total = _add_ledgers([run.ledger for run in runs if run.launch is _DEFAULT or not run.is_unavailable])
    total.complete &= not missed
    report = conclude(total, options, options.ranks)
    findings = tuple(_once_each((run.launch, each) for run in runs for each in run.report.findings))
    warnings = {(each.title, each.summary): each for run in runs for each in run.report.warnings}
    notes += [f"{plural(missed, 'algorithm')} did not run"] * bool(missed)
    forced = [run for run in runs if run.launch is not _DEFAULT]
    if unavailable := [run.launch.name for run in forced if run.is_unavailable]:
        notes.append(f"the library moved no data under {', '.join(unavailable)}, so nothing counts from there")
    if _falls_back_in_silence(report):
        notes.append("where a forced algorithm does not suit a call, the library may use another without a word")
    report = replace(
        report,
        title=f"{report.title}, {plural(len(forced) - len(unavailable), 'forced algorithm')}",
        tables=(*report.tables, _table(runs)),
        notes=(*report.notes, *notes),
        warnings=tuple(_one_for_each_bug(warnings.values())),
    )
    if not findings:
        return report
    counts = report.counts
    cases = f"{plural(counts.passed, 'case')} passed, {counts.failed:,} failed, {counts.unsupported:,} unsupported"
    return replace(report, verdict="fail", findings=findings, summary=f"{plural(len(findings), 'finding')}; {cases}")


def _falls_back_in_silence(report: SweepReport) -> bool:
    nccl = [release_of(library.version) for library in report.libraries if library.name == "NCCL"]
    return report.backend == "mpi" or any(release < _NCCL_REFUSES_SINCE for release in nccl)


def _add_ledgers(ledgers: list[Ledger]) -> Ledger:
    """Their counts, without their failures."""
    total = Ledger(next((each.roster for each in ledgers), None))
    total.complete = bool(ledgers) and all(each.complete for each in ledgers)
    for ledger in ledgers:
        total.planned += ledger.planned
        total.seconds += ledger.seconds
        total.checked += ledger.checked
        total.reasons += ledger.reasons
        total.open_results = ledger.open_results | total.open_results
        total.halts += [halt for halt in ledger.halts if halt.kind in ("silence", "interrupt")]
        for op, account in ledger.ops.items():
            _add_account(total.ops.setdefault(op, OpAccount()), account)
    return total


def _add_account(total: OpAccount, account: OpAccount) -> None:
    total.dtypes |= account.dtypes
    total.reductions |= account.reductions
    total.sizes |= account.sizes
    total.calls += account.calls
    for bits, tally in account.by_size.items():
        so_far = total.by_size.setdefault(bits, Tally())
        so_far.passed += tally.passed
        so_far.failed += tally.failed
        so_far.unsupported += tally.unsupported


def _once_each(seen: Iterable[tuple[Launch, SweepFinding]]) -> Iterator[SweepFinding]:
    """A fault that the default choice has too is no algorithm's, and is told once."""
    kept: list[tuple[SweepFinding, list[str]]] = []
    for launch, finding in seen:
        earlier = next((names for first, names in kept if not first.forced and _is_same(first, finding)), None)
        if earlier is None or launch is _DEFAULT:
            kept.append((finding, []))
        elif launch.name not in earlier:
            earlier.append(launch.name)
    for finding, names in kept:
        shown = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
        also = [f"also under {plural(len(names), 'forced algorithm')} ({shown})"] * bool(names)
        yield replace(finding, details=(*finding.details[:-1], *also, *finding.details[-1:]))


def _is_same(first: SweepFinding, later: SweepFinding) -> bool:
    if first.case is None or later.case is None or first.known or later.known:
        return first.known is not None and first.known == later.known
    needs = all(getattr(first.case, axis) == getattr(later.case, axis) for axis in varied_axes(first.case))
    return needs and first.kind == later.kind and {*later.ops} <= {*first.ops} and {*later.dtypes} <= {*first.dtypes}


def _one_for_each_bug(warnings: Iterable[Finding]) -> Iterable[Finding]:
    """`--allow-known` turns a known bug into a warning in every launch."""
    return {each.known if isinstance(each, SweepFinding) else id(each): each for each in [*warnings][::-1]}.values()


def _table(runs: list[_Run]) -> Table:
    rows = tuple(
        (
            run.launch.name,
            " ".join(f"{name}={value}" for name, value in run.launch.choice) or "-",
            "unavailable" if run.is_unavailable else f"{run.report.counts.passed:,}",
            f"{run.report.counts.failed:,}",
        )
        for run in runs
    )
    return Table("", ("algorithm", "forced by", "passed", "failed"), rows)
