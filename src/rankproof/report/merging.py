"""Any number of stored reports as one, with the worst of their verdicts."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import msgspec

from rankproof.model.merge import Mention, MergedReports, merge_reports, severity
from rankproof.model.report import Finding, Report, Table
from rankproof.report.rank_reports import join_rank_reports
from rankproof.report.stored import Document, StoredReport
from rankproof.units import plural

T = TypeVar("T")

_VERDICT_WORDS = {"fail": "failed", "inconclusive": "inconclusive", "pass": "passed"}
_RUNS_NAMED = 3


def merge_runs(reports: Sequence[StoredReport]) -> list[StoredReport]:
    """Return one report for each run, the worst first. A run that an earlier merge holds too counts once."""
    runs = join_rank_reports([stored for stored in reports if "merged_from" not in stored.document])
    if copies := [stored for stored in reports if "merged_from" in stored.document]:
        originals = {_content(run) for run in runs}
        seen = set()
        for copy in copies:
            content = _content(copy)
            if content not in originals and (content, copy.files) not in seen:
                seen.add((content, copy.files))
                runs.append(copy)
    return sorted(runs, key=lambda run: -severity(run.report.verdict))


def overview(runs: Sequence[StoredReport]) -> Report:
    """Make one report of all the runs, for people. Each finding's title says which run it is from.

    Its date is the latest run's, and not the merge's, so that merging the same runs again gives the same report.
    """
    reports = [run.report for run in runs]
    if len(reports) == 1:
        return reports[0]
    merged: MergedReports[Finding] = merge_reports(reports)
    verdicts = Counter(report.verdict for report in reports)
    summary = f"{plural(len(runs), 'report')}: "
    summary += ", ".join(f"{count:,} {_VERDICT_WORDS[verdict]}" for verdict, count in verdicts.items())
    if merged.findings:
        summary += f"; {plural(len(merged.findings), 'finding')}"
    if culprit := next(filter(None, (report.culprit for report in reports)), None):
        summary = f"{culprit}; {summary}"
    rows = tuple((run.report.heading, run.name, run.report.command or "-", run.report.summary) for run in runs)
    launcher, job_id = _shared([(report.launcher, report.job_id) for report in reports]) or (None, None)
    return Report(
        command="report",
        verdict=merged.verdict,
        summary=summary,
        counts=merged.counts,
        findings=tuple(_with_run_name(mention, runs) for [mention] in merged.findings),
        warnings=tuple(_with_run_name(mention, runs) for [mention] in merged.warnings),
        notes=tuple(f"{_name_runs(indices, runs)}: {note}" for note, indices in merged.notes.items()),
        tables=(Table("", ("verdict", "report", "command", "summary"), rows),),
        date=max(report.date for report in reports),
        command_line=_shared([report.command_line for report in reports]) or "",
        launcher=launcher,
        job_id=job_id,
    )


def merged_document(runs: Sequence[StoredReport]) -> Document:
    """Make the JSON of the merge. One run keeps its own shape; several lie whole under `reports`."""
    documents = [run.document | {"merged_from": run.files} for run in runs]
    if len(runs) == 1:
        return documents[0]
    whole: Document = msgspec.to_builtins(replace(overview(runs), findings=(), warnings=()))
    for name in ("findings", "warnings"):
        whole[name] = [item | {"report": at} for at, run in enumerate(runs) for item in run.document.get(name, ())]
    return whole | {"reports": documents}


def _content(run: StoredReport) -> str:
    return json.dumps({name: value for name, value in run.document.items() if name != "merged_from"}, sort_keys=True)


def _shared(values: Sequence[T]) -> T | None:
    return values[0] if len(set(values)) == 1 else None


def _with_run_name(mention: Mention[Finding], runs: Sequence[StoredReport]) -> Finding:
    finding = mention.finding
    return replace(finding, title=f"{runs[mention.report].name}: {finding.title or finding.kind}")


def _name_runs(indices: Sequence[int], runs: Sequence[StoredReport]) -> str:
    if len(indices) > _RUNS_NAMED:
        return plural(len(indices), "report")
    return ", ".join(runs[index].name for index in indices)
