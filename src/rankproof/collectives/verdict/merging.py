"""One report of several launches: under forced algorithms, or over several transports."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rankproof.backends.traits import Algorithm as Launch
from rankproof.collectives.diagnose.causes import varied_axes
from rankproof.collectives.ledger import Ledger, OpAccount, Tally
from rankproof.collectives.options import Options
from rankproof.collectives.verdict.conclude import conclude
from rankproof.model.report import Counts, Finding, Table, Verdict
from rankproof.model.sweep import SweepFinding, SweepReport
from rankproof.units import plural

DEFAULT_CHOICE = Launch("the default choice", (), (), ())


@dataclass(frozen=True)
class AlgorithmRun:
    launch: Launch
    ledger: Ledger
    report: SweepReport

    @property
    def is_unavailable(self) -> bool:
        """Whether the library refused the algorithm. NCCL returns from an empty call before it chooses one."""
        return self.ledger.complete and not self.ledger.checked and not self.report.findings


def merge_algorithms(runs: list[AlgorithmRun], missed: int, options: Options, notes: list[str]) -> SweepReport:
    assert options.ranks is not None
    total = _add_ledgers([run.ledger for run in runs if run.launch is DEFAULT_CHOICE or not run.is_unavailable])
    total.complete &= not missed
    report = conclude(total, options, options.ranks)
    findings = tuple(_once_each((run.launch, each) for run in runs for each in run.report.findings))
    warnings = {(each.title, each.summary): each for run in runs for each in run.report.warnings}
    notes += [f"{plural(missed, 'algorithm')} did not run"] * bool(missed)
    forced = [run for run in runs if run.launch is not DEFAULT_CHOICE]
    if unavailable := [run.launch.name for run in forced if run.is_unavailable]:
        notes.append(f"the library moved no data under {', '.join(unavailable)}, so nothing counts from there")
    if options.traits.algorithms and options.traits.algorithms.may_fall_back(report.libraries):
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
        if earlier is None or launch is DEFAULT_CHOICE:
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
    """One report of launches on the same hosts. Its grid and links are those of the worst."""
    if len(reports) == 1:
        return reports[0]
    order: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")
    counts = [each.counts for each in reports]
    return replace(
        min(reports, key=lambda each: order.index(each.verdict)),
        title="; ".join(each.title for each in reports),
        summary="; ".join(f"{each.backend}: {each.summary}" for each in reports),
        backend=",".join(each.backend for each in reports),
        counts=Counts(*(sum(getattr(each, name) for each in counts) for name in ("passed", "failed", "unsupported"))),
        findings=tuple(replace(f, title=f"{f.title}  on {each.backend}") for each in reports for f in each.findings),
        warnings=tuple(dict.fromkeys(warning for each in reports for warning in each.warnings)),
        notes=tuple(f"{each.backend}: {note}" for each in reports for note in each.notes),
        tables=tuple(replace(table, title=each.backend) for each in reports for table in each.tables),
        skipped=sum(each.skipped for each in reports),
        calls=sum(each.calls for each in reports),
        bytes_checked=sum(each.bytes_checked for each in reports),
        seconds=sum(each.seconds for each in reports),
    )
