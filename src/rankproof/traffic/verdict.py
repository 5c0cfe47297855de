"""The report of a guarded job: what was checked, how closely, and what was not."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec.structs import replace as replace_fields

from rankproof.model.guard import CallCoverage, GuardFinding, GuardReport
from rankproof.model.merge import severity
from rankproof.model.report import Counts, Table, Verdict
from rankproof.traffic.checks.tallies import WEIGHTS
from rankproof.traffic.explain.replicas import CHANGES_OF_A_REPLICA
from rankproof.traffic.totals import JobTotals
from rankproof.units import plural, rough_size


def make_report(
    ranks: int,
    totals: JobTotals,
    findings: Sequence[GuardFinding] = (),
    warnings: Sequence[GuardFinding] = (),
    doubt: str = "",
) -> GuardReport:
    """`doubt` says why the job cannot pass, even with no finding."""
    rows = sorted(totals.coverage, key=lambda row: (row.op == WEIGHTS, row.op, row.strength == "none", row.detail))
    checked = [row for row in rows if row.strength != "none"]
    traffic = [row for row in checked if row.op != WEIGHTS]
    passed, unchecked = _calls(checked), _calls(rows) - _calls(checked) + totals.lost
    if totals.failed:
        doubt = doubt or f"{plural(totals.failed, 'check')} failed, and another rank has the finding in its report"
    if totals.lost:
        doubt = doubt or f"for {plural(totals.lost, 'call')}, some rank's checksums never came"
    if not traffic:
        doubt = doubt or "no call between ranks was checked"
    verdict: Verdict = "fail" if findings else "inconclusive" if doubt else "pass"
    lead = doubt
    if findings:
        lead = findings[0].title + (f", in step {findings[0].step}" if findings[0].step else "")
    notes = list(totals.notes)
    if totals.steps > CHANGES_OF_A_REPLICA and all(row.op != WEIGHTS for row in rows):
        notes.append("no replicas were compared: no parameter was seen to stay equal on several ranks")
    if totals.failed > len(findings):
        notes.append(f"{plural(totals.failed, 'check')} failed; a fault that repeats at one line is listed once")
    return GuardReport(
        verdict=verdict,
        summary="; ".join(filter(None, (lead, *_describe_work(rows, totals.steps)))),
        title=f"guard of {plural(ranks, 'rank')}",
        counts=Counts(passed, totals.failed, unchecked),
        findings=tuple(findings),
        warnings=tuple(warnings),
        notes=tuple(notes),
        tables=(Table("", ("op", "calls", "bytes", "checked"), tuple(map(_table_row, rows))),) if rows else (),
        ranks=ranks,
        steps=totals.steps,
        calls=_calls(traffic),
        bytes_checked=sum(row.bytes for row in traffic),
        coverage=tuple(rows),
    )


def read_report(path: Path) -> GuardReport:
    """A report that a rank of this release has just written."""
    return msgspec.json.decode(path.read_bytes(), type=GuardReport).with_own_provenance()


def best_of_each_job(reports: Iterable[GuardReport]) -> list[GuardReport]:
    """One report for each job, of those that its ranks wrote, oldest first.

    Another rank reports while rank 0 is frozen. That may wake, and write a report that knows less.
    """
    jobs: dict[str, list[GuardReport]] = defaultdict(list)
    for report in reports:
        jobs[report.group_id].append(report)
    return [max(job, key=lambda report: (len(report.findings), report.is_final)) for job in jobs.values()]


def combine_jobs(reports: Sequence[GuardReport]) -> GuardReport:
    """One report for the jobs that a script has started, as for the trials of a search."""
    if len(reports) == 1:
        return reports[0]
    totals = JobTotals()
    for report in reports:
        totals += JobTotals(coverage=report.coverage, failed=report.counts.failed)
    number, worst = max(enumerate(reports, start=1), key=lambda pair: severity(pair[1].verdict))
    whole = make_report(
        max(report.ranks for report in reports),
        replace_fields(totals, steps=sum(report.steps for report in reports)),
        [finding for report in reports for finding in report.findings],
        [warning for report in reports for warning in report.warnings],
    )
    summary = f"in {len(reports)} jobs, {whole.summary}"
    if worst.verdict != "pass":
        summary = f"{worst.summary}; that was job {number} of {len(reports)}"
    return replace(
        whole,
        verdict=worst.verdict,
        summary=summary,
        counts=replace(whole.counts, unsupported=sum(report.counts.unsupported for report in reports)),
        notes=tuple(dict.fromkeys(note for report in reports for note in report.notes)),
        is_final=all(report.is_final for report in reports),
        was_stopped=any(report.was_stopped for report in reports),
        stood_down=any(report.stood_down for report in reports),
    )


def ended_by(report: GuardReport, reason: str, status: int) -> GuardReport:
    """The last report of a job that a supervisor saw end badly, perhaps before its ranks could say so."""
    if not report.findings and not (report.is_final and report.verdict == "inconclusive"):
        summary = "; ".join((reason, *_describe_work(report.coverage, report.steps)))
        report = replace(report, verdict="inconclusive", summary=summary)
    return replace(report, is_final=True, script_status=status)


def _calls(rows: Sequence[CallCoverage]) -> int:
    return sum(row.calls for row in rows)


def _describe_work(rows: Sequence[CallCoverage], steps: int) -> list[str]:
    traffic = [row for row in rows if row.op != WEIGHTS]
    ways = {"exact": "exactly", "rounding": "up to rounding", "agreement": "only for equal results"}
    counts = {words: _calls([row for row in traffic if row.strength == way]) for way, words in ways.items()}
    parts = []
    if checked := sum(counts.values()):
        size = rough_size(sum(row.bytes for row in traffic if row.strength != "none"))
        span = f" in {plural(steps, 'step')}" if steps else ""
        shares = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
        verb = "was" if checked == 1 else "were"
        parts.append(f"{plural(checked, 'call')} of {size} {verb} right{span} ({shares})")
    if compared := _calls([row for row in rows if row.op == WEIGHTS and row.strength != "none"]):
        parts.append(f"replicas were equal in {plural(compared, 'comparison')}")
    if missed := _calls([row for row in rows if row.op == WEIGHTS]) - compared:
        parts.append(f"{plural(missed, 'comparison')} of replicas could not be made")
    if unchecked := _calls(traffic) - checked:
        parts.append(f"{plural(unchecked, 'call')} not checked")
    return parts


def _table_row(row: CallCoverage) -> tuple[str, ...]:
    how = {
        "exact": "exactly",
        "rounding": f"{row.detail}: to an error of {row.resolution:.2g} times a typical input element",
        "agreement": f"only for equal results: {row.detail}",
        "none": f"no: {row.detail}",
    }[row.strength]
    op = "replicas' weights" if row.op == WEIGHTS else row.op
    return op, f"{row.calls:,}", rough_size(row.bytes) if row.strength != "none" else "", how
