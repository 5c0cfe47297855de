"""Any number of reports as one, with the worst of their verdicts."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from rankproof.model.report import Counts, Finding, Report, Table
from rankproof.report.rank_reports import join_accounts
from rankproof.report.stored import Document, StoredReport, severity
from rankproof.units import plural

_VERDICT_WORDS = {"fail": "failed", "inconclusive": "inconclusive", "pass": "passed"}


def merge_runs(reports: Sequence[StoredReport]) -> list[StoredReport]:
    """One report a run, the worst first. A run that an earlier merge holds too counts once."""
    runs = join_accounts([report for report in reports if "merged_from" not in report.document])
    if copies := [report for report in reports if "merged_from" in report.document]:
        known = {_identity(run) for run in runs}
        contents = {content for content, _ in known}
        for copy in copies:
            identity = _identity(copy)
            if identity[0] not in contents and identity not in known:
                known.add(identity)
                runs.append(copy)
    return sorted(runs, key=lambda run: -severity(run.verdict))


def overview(runs: Sequence[StoredReport]) -> Report:
    """All the runs as one report, for people. Each finding's title says which run it is from."""
    if len(runs) == 1:
        return runs[0]
    verdicts = Counter(run.verdict for run in runs)
    findings = tuple(_placed(finding, run) for run in runs for finding in run.findings)
    tally = ", ".join(f"{verdicts[verdict]:,} {_VERDICT_WORDS[verdict]}" for verdict in verdicts)
    rows = tuple((run.verdict.upper(), run.name, run.command or "-", run.summary) for run in runs)
    return Report(
        command="report",
        verdict=max(verdicts, key=severity),
        summary=f"{plural(len(runs), 'report')}: {tally}"
        + (f"; {plural(len(findings), 'finding')}" if findings else ""),
        counts=Counts(
            *(sum(getattr(run.counts, name) for run in runs) for name in ("passed", "failed", "unsupported"))
        ),
        findings=findings,
        warnings=tuple(_placed(warning, run) for run in runs for warning in run.warnings),
        notes=_placed_notes(runs),
        tables=(Table("", ("verdict", "report", "command", "summary"), rows),),
    )


def merged_document(runs: Sequence[StoredReport]) -> Document:
    """The JSON of the merge. One run keeps its own shape; several lie whole under `reports`."""
    documents = [run.document | {"merged_from": run.files} for run in runs]
    if len(runs) == 1:
        return documents[0]
    whole: Document = msgspec.to_builtins(overview(runs))
    return whole | {
        "findings": [each.document | {"report": index} for index, run in enumerate(runs) for each in run.findings],
        "warnings": [each.document | {"report": index} for index, run in enumerate(runs) for each in run.warnings],
        "reports": documents,
    }


def _identity(run: StoredReport) -> tuple[bytes, tuple[str, ...]]:
    content = {name: value for name, value in run.document.items() if name != "merged_from"}
    return msgspec.json.encode(content, order="sorted"), run.files


def _placed(finding: Finding, run: StoredReport) -> Finding:
    title = f"{run.name}: {finding.title or finding.kind}"
    return Finding(kind=finding.kind, summary=finding.summary, title=title, details=finding.details)


def _placed_notes(runs: Sequence[StoredReport]) -> tuple[str, ...]:
    names: dict[str, list[str]] = {}
    for run in runs:
        for note in run.notes:
            names.setdefault(note, []).append(run.name)
    return tuple(
        f"{', '.join(held) if len(held) <= 3 else plural(len(held), 'report')}: {note}" for note, held in names.items()
    )
