"""One report on several checkpoints."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankproof.checkpoints import limits
from rankproof.checkpoints.runs.steps import Standing, Step
from rankproof.checkpoints.runs.survey import AuditedTarget
from rankproof.checkpoints.verdict import count_findings, within
from rankproof.model.audit import AuditedPath, AuditReport, ShardFinding
from rankproof.model.merge import MergedReports, merge_reports, severity
from rankproof.model.report import Counts, Table, Verdict
from rankproof.text import some
from rankproof.units import plural, rough_size


def conclude_all(paths: Sequence[str], audited: Sequence[AuditedTarget]) -> AuditReport:
    """The worst verdict of all."""
    report = _combine(paths, audited)
    audited = [target for target in audited if not target.has_no_verdict]
    noun = "step" if all(target.step for target in audited) else "checkpoint"
    by_verdict = {
        word: [_label(target, paths) for target in audited if target.verdict == verdict]
        for verdict, word in (("fail", "failed"), ("inconclusive", "inconclusive"))
    }
    total = plural(len(audited), noun)
    troubles = [f"{len(names):,} of {total} {word} ({some(names, 3)})" for word, names in by_verdict.items() if names]
    summary = "; ".join(troubles) or f"{total}, each sound"
    newest = next((target for target in reversed(audited) if target.is_candidate and target.is_good), None)
    if len(paths) == 1:
        summary += f"; the newest step to resume from is {newest.path}" if newest else "; no step to resume from"
        report = replace(report, latest_good=newest.path if newest else None)
    return replace(report, summary=summary)


def conclude_latest(paths: Sequence[str], audited: Sequence[AuditedTarget], passed_over: Sequence[Step]) -> AuditReport:
    """A pass if the last that was audited is good. What is wrong with the newer ones then only warns."""
    report, good = _combine(paths, audited), audited[-1]
    report = replace(report, notes=(*report.notes, *_why_passed_over(passed_over)))
    if not good.is_good:
        verdict: Verdict = "inconclusive" if report.verdict == "inconclusive" else "fail"
        unfinished = tuple(found for found in report.warnings if found.kind == "unfinished" and verdict == "fail")
        return replace(
            report,
            verdict=verdict,
            summary=f"no step to resume from, among {len(audited):,}",
            findings=(*report.findings, *unfinished),
            warnings=tuple(found for found in report.warnings if found not in unfinished),
        )
    path, skipped = good.path, [_label(target, paths) for target in audited[:-1]]
    return replace(
        report,
        verdict="pass",
        summary=f"resume from {path}" + (f", and not from the newer {some(skipped, 3)}" if skipped else ""),
        counts=sum((own.counts for own in good.reports), Counts()),
        findings=(),
        warnings=(*report.findings, *report.warnings)[: limits.FINDINGS],
        latest_good=path,
    )


def _why_passed_over(steps: Sequence[Step]) -> Iterator[str]:
    if names := [step.names[0] for step in steps if step.standing is Standing.NUMBERED]:
        yield f"not considered, since they are named unlike the rest: {some(names)}"
    if names := [step.names[0] for step in steps if step.standing is Standing.NOT_AHEAD]:
        yield f"not considered, since no stored step shows it to be newer than the numbered ones: {some(names)}"


def _combine(paths: Sequence[str], audited: Sequence[AuditedTarget]) -> AuditReport:
    reports = [report for target in audited for report in target.reports]
    homes = [_prefix(home, paths) for target in audited for home in target.homes]
    owners = [target for target in audited for _ in target.reports]
    itself = [report for report in reports if [report.path] == paths and report.tensors]
    merged: MergedReports[ShardFinding] = merge_reports(reports)
    judged = [target for target in audited if not target.has_no_verdict]
    notes = [_note(note, [owners[at] for at in places], audited, paths) for note, places in merged.notes.items()]
    rows = [_row(target) for target in judged]
    formats = list(dict.fromkeys(report.format for report in reports if report.format))
    cells = [
        (_label(target, paths), row.verdict.upper(), row.summary) for target, row in zip(judged, rows, strict=True)
    ]
    findings: list[ShardFinding] = []
    warnings: list[ShardFinding] = []
    for home, report in zip(homes, reports, strict=True):
        findings += [within(home, found) for found in report.findings if isinstance(found, ShardFinding)]
        warnings += [within(home, found) for found in report.warnings if isinstance(found, ShardFinding)]
    return AuditReport(
        command="audit",
        verdict=max((row.verdict for row in rows), key=severity),
        title=f"{some(paths)}: {some(formats) or 'no weights'}",
        summary="",
        counts=merged.counts,
        findings=tuple(findings[: limits.FINDINGS]),
        warnings=tuple(warnings[: limits.FINDINGS]),
        notes=tuple(notes),
        tables=(Table("", ("checkpoint", "verdict", ""), tuple(cells)),),
        path=paths[0],
        format=", ".join(formats),
        tensors=sum(report.tensors for report in reports),
        shards=sum(report.shards for report in reports),
        files=sum(report.files for report in reports),
        bytes=sum(report.bytes for report in reports),
        sealed=all(report.sealed for report in itself or reports),
        unread=tuple(home + name for home, report in zip(homes, reports, strict=True) for name in report.unread),
        checkpoints=tuple(rows),
    )


def _prefix(home: str, paths: Sequence[str]) -> str:
    """What goes before the names of the files in `home`. With one path, they are relative to that."""
    prefix = "" if home == "." else f"{home.rstrip('/')}/"
    return prefix.removeprefix(f"{paths[0]}/") if len(paths) == 1 else prefix


def _note(note: str, holders: list[AuditedTarget], audited: Sequence[AuditedTarget], paths: Sequence[str]) -> str:
    """Say whose note it is, unless all have it. A run's own folder need not."""
    members = {target.path for target in audited if target.step or len(paths) > 1}
    if members and members <= {target.path for target in holders}:
        return note
    return f"{some(list(dict.fromkeys(_label(target, paths) for target in holders)), 2)}: {note}"


def _label(target: AuditedTarget, paths: Sequence[str]) -> str:
    if len(paths) > 1:
        return target.path
    return target.step.names[0] if target.step else "the folder itself"


def _row(target: AuditedTarget) -> AuditedPath:
    reports, verdict = target.reports, target.verdict
    if verdict == "fail":
        summary = count_findings([found for report in reports for found in report.findings])
    elif verdict == "pass":
        size = rough_size(sum(report.bytes for report in reports))
        summary = f"{plural(sum(report.tensors for report in reports), 'tensor')} ({size})"
        if kinds := dict.fromkeys(found.kind for report in reports for found in report.warnings):
            summary += f", with warnings ({', '.join(kinds)})"
    else:
        summary = next(report.summary for report in reports if report.verdict == verdict)
    return AuditedPath(
        path=target.path, step=target.step.number if target.step else None, verdict=verdict, summary=summary
    )
