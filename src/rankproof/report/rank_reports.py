"""Joins the reports that single ranks wrote, when they could not reach rank 0, into one report for each run.

First the reports are sorted into runs, by their settings and file names. Then each run's reports are merged. All its
ranks ran the same cases, so counts are never added, and a cause that several ranks saw is one finding.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import msgspec

from rankproof.model.hosts import Hosts
from rankproof.model.merge import Mention, merge_reports, severity
from rankproof.model.report import Counts
from rankproof.model.sweep import Blame, Cell, Picture, SweepFinding, SweepReport
from rankproof.report.saving import render_json, run_name
from rankproof.report.stored import Document, StoredReport, parse_report
from rankproof.units import Spans, merge_spans, name_ranks, plural

# Thousands of ranks may each say one thing in words of their own, so only this many of them are quoted.
_RANKS_QUOTED = 3

_Cause = list[Mention[SweepFinding]]


@dataclass(frozen=True)
class _SweepFile(StoredReport):
    """A stored report that is known to be a sweep's."""

    report: SweepReport


_Files = list[_SweepFile]


def join_rank_reports(reports: Sequence[StoredReport]) -> list[StoredReport]:
    """Return one report for each run, in the order given. One that no rank's report belongs to comes back as it is."""
    runs = [[_SweepFile(one.report, one.document, one.files)] for one in reports if isinstance(one.report, SweepReport)]
    # Files are gathered from several hosts, and renamed, so the keys are tried from the closest to the loosest.
    for key in (_file_name_and_folder, _file_name, _settings_alone):
        runs = _group_by(key, runs)
    joined = [run[0] if len(run) == 1 and run[0].report.only_rank is None else _join(run) for run in runs]
    joined += [stored for stored in reports if not isinstance(stored.report, SweepReport)]
    places = {file: place for place, stored in enumerate(reports) for file in stored.files}
    return sorted(joined, key=lambda run: min(places[file] for file in run.files))


def _settings(report: SweepReport) -> Hashable:
    return report.command, report.backend, report.profile, report.seed


def _file_name_and_folder(run: _Files) -> Hashable:
    # Not the number of ranks: one that never joined its job may not know it.
    path = PurePath(run[0].files[0])
    return _settings(run[0].report), run_name(path), path.parent


def _file_name(run: _Files) -> Hashable:
    return _settings(run[0].report), run_name(PurePath(run[0].files[0])), run[0].report.ranks


def _settings_alone(run: _Files) -> Hashable:
    # No rank writes its own report of a run that passed, so only its name can tie one to it.
    passed = any(file.report.only_rank is None and file.report.verdict == "pass" for file in run)
    return _settings(run[0].report), run[0].report.ranks, passed


def _group_by(key: Callable[[_Files], Hashable], runs: list[_Files]) -> list[_Files]:
    groups: dict[Hashable, list[_Files]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    joined: list[_Files] = []
    for group in groups.values():
        together = [file for run in group for file in run]
        # A rank that reports twice means two runs, and nothing tells which of them the others belong to.
        joined += [together] if len({file.report.only_rank for file in together}) == len(together) else group
    return joined


def _join(run: _Files) -> StoredReport:
    """Merge one run's reports. The changes are laid over their documents, so that unknown fields survive."""
    run = sorted(run, key=lambda file: -1 if file.report.only_rank is None else file.report.only_rank)
    reports = [file.report for file in run]
    merged = merge_reports(reports, _likeness, _likeness, exclusive=True)
    fullest = max(run, key=lambda file: (file.report.counts.failed, file.report.counts.passed))
    ranks = max(max(report.ranks, (report.only_rank or 0) + 1) for report in reports)
    heard = {report.only_rank for report in reports if report.only_rank is not None}
    current = _without_interim_report(reports)
    silent = [] if current[0].only_rank is None else [rank for rank in range(ranks) if rank not in heard]
    grid = _join_grids(reports)
    grids_are_complete = all(_count(report.grid) == report.counts for report in reports)
    counts = _count(grid) if grids_are_complete else fullest.report.counts
    doubts = list(dict.fromkeys(report.summary for report in current if report.verdict == "inconclusive"))

    summary = []
    if merged.findings:
        summary.append(plural(len(merged.findings), "finding"))
    if silent:
        summary.append(f"{name_ranks(silent)} never reported")
    summary.append(doubts.pop(0) if doubts and not merged.findings else counts.describe())

    changes = {
        "verdict": max(merged.verdict, "inconclusive" if silent else "pass", key=severity),
        "summary": "; ".join(summary),
        "counts": counts,
        "findings": [_describe(cause, run, "findings") for cause in merged.findings],
        "warnings": [_describe(cause, run, "warnings") for cause in merged.warnings],
        "notes": _join_notes(run, heard, doubts, merged.notes),
        "tables": fullest.report.tables if counts == fullest.report.counts else (),
        "ranks": ranks,
        "only_rank": None,
        "never_reported": silent,
        "roster": _join_rosters(reports),
        "grid": grid,
    }
    if fullest.report.backend:
        changes["title"] = replace(fullest.report, ranks=ranks, only_rank=None).describe_run()
    document = {name: value for file in (*run, fullest) for name, value in file.document.items()}
    document |= msgspec.json.decode(render_json(changes))
    return _with_culprit_first(parse_report(document, tuple(name for file in run for name in file.files)))


def _with_culprit_first(stored: StoredReport) -> StoredReport:
    """Open the last line with the culprit, which is known only once the findings are merged."""
    report = stored.report
    if not isinstance(report, SweepReport) or not report.culprit:
        return stored
    summary = f"{report.culprit}; {report.summary}"
    return StoredReport(replace(report, summary=summary), stored.document | {"summary": summary}, stored.files)


def _without_interim_report(reports: list[SweepReport]) -> list[SweepReport]:
    """Leave out the report that rank 0 stored as it went, if that knows nothing of the halt that ended the job."""
    saw_a_halt = [any(finding.kind in ("hang", "crash") for finding in report.findings) for report in reports]
    is_outdated = reports[0].only_rank is None and not saw_a_halt[0] and any(saw_a_halt)
    return reports[1:] if is_outdated else reports


def _join_notes(run: _Files, heard: set[int], doubts: list[str], notes: dict[str, list[int]]) -> list[str]:
    """Give each note once. Of the notes that only one rank has, give those of the first few such ranks."""
    joined = [f"{name_ranks(heard)} wrote {'its own report' if len(heard) == 1 else 'their own reports'}, merged here"]
    first = run[0].report
    if first.only_rank is None and first.verdict == "pass" and any(file.report.verdict != "pass" for file in run):
        joined.append(
            f"{run[0].name} passed, but the ranks' own reports did not: delete whichever is of an earlier run"
        )
    quoted = sorted({authors[0] for authors in notes.values() if len(authors) == 1})[:_RANKS_QUOTED]
    joined += doubts[:_RANKS_QUOTED]
    kept = [note for note, authors in notes.items() if len(authors) > 1 or authors[0] in quoted]
    joined += kept
    if left_out := len(doubts[_RANKS_QUOTED:]) + len(notes) - len(kept):
        joined.append(f"the other ranks' own files have {plural(left_out, 'more note')}")
    return joined


def _likeness(first: SweepFinding, later: SweepFinding) -> int:
    """Findings of one kind in the same op may be one cause, and those that say the same are the likeliest to be."""
    if first.kind != later.kind or {first.op, *first.ops}.isdisjoint({later.op, *later.ops}):
        return 0
    return 2 if first.summary == later.summary else 1


def _describe(cause: _Cause, run: _Files, field: str) -> Document:
    """Write one finding for all the ranks that saw a cause. `field` is the list that it is from."""
    findings = [mention.finding for mention in cause]
    first = findings[0]
    ranks = sorted({rank for finding in findings for rank in finding.ranks})
    missing = sorted({rank for finding in findings for rank in finding.missing})
    # Words about one case must not be put in the mouth of a rank that saw another.
    same_case = [mention for mention in cause if _case(mention.finding) == _case(first)]
    other_cases = [_with_case(finding) for finding in findings if _case(finding) != _case(first)]
    summary, *other_words = dict.fromkeys(mention.finding.summary for mention in same_case)

    details = list(first.details)
    waiting = sorted({rank for mention in same_case for rank in mention.finding.ranks})
    if first.kind == "hang" and other_words and waiting:
        # Each rank knew only that it was stuck itself.
        summary = f"the job hung at this call on {name_ranks(waiting)}"
        if missing:
            summary += f"; {name_ranks(missing)} never arrived"
        details.insert(0, f"the first to report said: {first.summary}")
        other_words, named = [], waiting
    else:
        named = sorted(first.ranks)
    details += [f"also: {text}" for text in [*other_words, *dict.fromkeys(other_cases)][:_RANKS_QUOTED]]
    if ranks != named:
        details.append(f"in all, seen by {name_ranks(ranks)}")

    document: Document = {}
    for mention in reversed(cause):
        document |= run[mention.report].document[field][mention.index]
    totals = {
        "ranks": ranks,
        "missing": missing,
        "ops": list(dict.fromkeys(op for finding in findings for op in finding.ops)),
        "dtypes": list(dict.fromkeys(dtype for finding in findings for dtype in finding.dtypes)),
        "cases": max(finding.cases for finding in findings),
    }
    document |= {name: value for name, value in totals.items() if value}
    if blame := _blame_for_absence(cause, run, missing):
        document |= {"blame": blame, "title": f"{blame.headline}, {'in ' if first.op else ''}{first.title}"}
    return document | {"summary": summary, "details": details, "pictures": _join_pictures(same_case, run)}


def _blame_for_absence(cause: _Cause, run: _Files, missing: list[int]) -> Blame | None:
    """One rank alone cannot tell which side is cut off. Several that miss the same silent ranks can."""
    first, heard = cause[0].finding, {file.report.only_rank for file in run}
    if (first.blame and first.blame.ranks) or len(cause) < 2 or not missing or not heard.isdisjoint(missing):
        return None
    roster, ranks = _join_rosters(file.report for file in run), max(file.report.ranks for file in run)
    return Hosts.of(roster, ranks).blame_missing(tuple(missing), died=first.kind == "crash")


def _case(finding: SweepFinding) -> Hashable:
    return finding.op, finding.dtype, finding.count, finding.case


def _with_case(finding: SweepFinding) -> str:
    replay = f"; rankproof replay {finding.replay}" if finding.replay else ""
    return f"{finding.summary} ({finding.title}{replay})"


def _join_pictures(cause: _Cause, run: _Files) -> list[Picture]:
    """Draw each buffer as its own rank saw it. A rank alone cannot know that another's was right, whatever it drew."""
    pictures: dict[int, Picture] = {}
    for mention in cause:
        for picture in mention.finding.pictures:
            if any(piece.kind != "right" for piece in picture.pieces):
                pictures[picture.rank] = picture
            elif run[mention.report].report.only_rank in (None, picture.rank):
                pictures.setdefault(picture.rank, picture)
    return [pictures[rank] for rank in sorted(pictures)]


def _join_grids(reports: Iterable[SweepReport]) -> list[Cell]:
    """Count in each cell the most cases that any rank ran, and the most that any rank failed."""
    cells: dict[tuple[str, int], Cell] = {}
    for cell in (cell for report in reports for cell in report.grid):
        known = cells.get((cell.op, cell.size), cell)
        failed = max(known.failed, cell.failed)
        ran = max(known.passed + known.failed, cell.passed + cell.failed)
        unsupported = max(known.unsupported, cell.unsupported)
        cells[cell.op, cell.size] = replace(known, passed=ran - failed, failed=failed, unsupported=unsupported)
    return list(cells.values())


def _count(grid: Iterable[Cell]) -> Counts:
    return sum((cell.counts for cell in grid), Counts())


def _join_rosters(reports: Iterable[SweepReport]) -> dict[str, dict[str, Spans]]:
    roster: dict[str, dict[str, Spans]] = {}
    for report in reports:
        for fact, values in report.roster.items():
            holders = roster.setdefault(fact, {})
            for value, ranks in values.items():
                if holders.get(value) != ranks:
                    holders[value] = merge_spans(holders.get(value, ()) + ranks)
    return roster
