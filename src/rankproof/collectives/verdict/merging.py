"""One report of several launches: under forced algorithms, or over several transports."""

import operator
from dataclasses import dataclass, replace

from rankproof.backends.traits import Algorithm
from rankproof.collectives.diagnose.causes import varied_axes
from rankproof.collectives.ledger import CaseCounter, Ledger, OpAccount
from rankproof.collectives.options import Options
from rankproof.collectives.verdict.conclude import UNDECIDED, conclude, summarize
from rankproof.model.merge import Mention, MergedReports, merge_reports
from rankproof.model.report import Finding, Table
from rankproof.model.sweep import SweepFinding, SweepReport
from rankproof.text import some
from rankproof.units import plural

DEFAULT_CHOICE = Algorithm("the default choice", (), (), ())


@dataclass(frozen=True)
class AlgorithmRun:
    """One launch of `--algorithms`, and what came of it."""

    launch: Algorithm
    ledger: Ledger
    report: SweepReport

    @property
    def is_unavailable(self) -> bool:
        """Whether the library refused the algorithm. NCCL returns from an empty call before it chooses one."""
        return self.ledger.complete and not self.ledger.checked and not self.report.findings


def merge_algorithms(runs: list[AlgorithmRun], missed: int, options: Options, notes: list[str]) -> SweepReport:
    """Make one report of the default choice and the forced algorithms. `missed` counts launches that never ran."""
    assert options.ranks is not None
    total = _add_ledgers([run.ledger for run in runs if run.launch is DEFAULT_CHOICE or not run.is_unavailable])
    total.complete &= not missed
    report = conclude(total, options, options.ranks)
    merged = merge_reports([run.report for run in runs], _is_default_fault, _is_same_warning)
    notes = [*report.notes, *notes]
    if missed:
        notes.append(f"{plural(missed, 'algorithm')} did not run")
    forced = [run for run in runs if run.launch is not DEFAULT_CHOICE]
    if unavailable := [run.launch.name for run in forced if run.is_unavailable]:
        notes.append(f"the library moved no data under {', '.join(unavailable)}, so nothing counts from there")
    if options.traits.algorithms and options.traits.algorithms.may_fall_back(report.libraries):
        notes.append("where a forced algorithm does not suit a call, the library may use another without a word")
    report = replace(
        report,
        title=f"{report.title}, {plural(len(forced) - len(unavailable), 'forced algorithm')}",
        tables=(*report.tables, _table(runs)),
        notes=tuple(notes),
        findings=tuple(_name_algorithms(cause, runs) for cause in merged.findings),
        warnings=tuple(cause[0].finding for cause in merged.warnings),
    )
    return replace(report, verdict="fail", summary=summarize(report)) if report.findings else report


def _add_ledgers(ledgers: list[Ledger]) -> Ledger:
    """Add up the ledgers' counts, and leave out their failures."""
    total = Ledger(next((ledger.roster for ledger in ledgers), None))
    total.complete = bool(ledgers) and all(ledger.complete for ledger in ledgers)
    for ledger in ledgers:
        total.planned += ledger.planned
        total.seconds += ledger.seconds
        total.checked += ledger.checked
        total.reasons += ledger.reasons
        total.open_results = ledger.open_results | total.open_results
        total.halts += [halt for halt in ledger.halts if halt.kind in UNDECIDED]
        for op, account in ledger.ops.items():
            _add_account(total.ops.setdefault(op, OpAccount()), account)
    return total


def _add_account(total: OpAccount, account: OpAccount) -> None:
    total.dtypes |= account.dtypes
    total.reductions |= account.reductions
    total.sizes |= account.sizes
    total.calls += account.calls
    for bits, tally in account.by_size.items():
        so_far = total.by_size.setdefault(bits, CaseCounter())
        so_far.passed += tally.passed
        so_far.failed += tally.failed
        so_far.unsupported += tally.unsupported


def _name_algorithms(cause: list[Mention[SweepFinding]], runs: list[AlgorithmRun]) -> SweepFinding:
    """Tell a cause once, and name the forced algorithms that had it too."""
    first, *others = cause
    names = list(dict.fromkeys(runs[mention.report].launch.name for mention in others))
    if not names:
        return first.finding
    return first.finding.with_details(f"also under {plural(len(names), 'forced algorithm')} ({some(names)})")


def _is_default_fault(first: SweepFinding, later: SweepFinding) -> bool:
    """Whether a forced algorithm only repeats a fault that the default choice has, and so is not its cause."""
    if first.forced:
        return False
    if first.case is None or later.case is None or first.known or later.known:
        return first.known is not None and first.known == later.known
    needs = all(getattr(first.case, axis) == getattr(later.case, axis) for axis in varied_axes(first.case))
    return needs and first.kind == later.kind and {*later.ops} <= {*first.ops} and {*later.dtypes} <= {*first.dtypes}


def _is_same_warning(first: Finding, later: Finding) -> bool:
    """Whether two launches warn of one thing. `--allow-known` turns a known bug into a warning in each of them."""
    if isinstance(first, SweepFinding) and isinstance(later, SweepFinding):
        return first.known == later.known
    return (first.title, first.summary) == (later.title, later.summary)


def _table(runs: list[AlgorithmRun]) -> Table:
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


def combine_transports(reports: list[SweepReport]) -> SweepReport:
    """Make one report of launches on the same hosts. Its grid and links are those of the worst."""
    if len(reports) == 1:
        return reports[0].with_own_provenance()
    merged: MergedReports[SweepFinding] = merge_reports(reports, warnings_alike=operator.eq)
    worst = next(report for report in reports if report.verdict == merged.verdict)
    return replace(
        worst.with_own_provenance(),
        title="; ".join(report.title for report in reports),
        summary="; ".join(f"{report.backend}: {report.summary}" for report in reports),
        backend=",".join(report.backend for report in reports),
        counts=merged.counts,
        findings=tuple(
            replace(mention.finding, title=f"{mention.finding.title}  on {reports[mention.report].backend}")
            for [mention] in merged.findings
        ),
        warnings=tuple(cause[0].finding for cause in merged.warnings),
        notes=tuple(
            f"{', '.join(reports[index].backend for index in indices)}: {note}"
            for note, indices in merged.notes.items()
        ),
        tables=tuple(replace(table, title=report.backend) for report in reports for table in report.tables),
        skipped=sum(report.skipped for report in reports),
        calls=sum(report.calls for report in reports),
        bytes_checked=sum(report.bytes_checked for report in reports),
        seconds=sum(report.seconds for report in reports),
    )
