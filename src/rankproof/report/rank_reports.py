"""Joins the accounts that single ranks wrote, when they could not reach rank 0, into one report a run."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import msgspec

from rankproof.model.report import Counts, Verdict
from rankproof.model.sweep import Cell, Picture
from rankproof.report.stored import (
    Document,
    StoredFinding,
    StoredReport,
    SweepEvidence,
    SweepRun,
    count_line,
    parse_report,
    severity,
)
from rankproof.units import Spans, merge_spans, name_ranks, plural

_OTHER_WORDINGS = 3
_OWN_TITLE = re.compile(r", as rank \d+ alone saw it")

_Run = list[StoredReport]


@dataclass(frozen=True)
class _Testimony:
    """A finding, and the rank whose account has it; None for rank 0's report on all ranks."""

    rank: int | None
    finding: StoredFinding

    @property
    def evidence(self) -> SweepEvidence:
        return self.finding.sweep or SweepEvidence()


def join_accounts(reports: Sequence[StoredReport]) -> list[StoredReport]:
    """One report for each run. A report that no rank's account belongs to comes back as it is."""
    runs = [[report] for report in reports]
    # Files are gathered from several hosts, and renamed, so the ties are tried from the closest to the loosest.
    for tie in (_same_file_name_and_folder, _same_file_name, _same_settings):
        runs = _join_by(tie, runs)
    return [run[0] if len(run) == 1 and run[0].only_rank is None else _join(run) for run in runs]


def _sweep(report: StoredReport) -> SweepRun:
    return report.sweep or SweepRun()


def _settings(report: StoredReport) -> Hashable:
    sweep = _sweep(report)
    return report.command, sweep.backend, sweep.profile, sweep.seed


def _stem(report: StoredReport) -> str:
    return re.sub(r"\.rank\d+$", "", PurePath(report.files[0]).stem)


def _same_file_name_and_folder(run: _Run) -> Hashable:
    # Not the number of ranks: one that never joined its job may not know it.
    return _settings(run[0]), _stem(run[0]), PurePath(run[0].files[0]).parent


def _same_file_name(run: _Run) -> Hashable:
    return _settings(run[0]), _stem(run[0]), _sweep(run[0]).ranks


def _same_settings(run: _Run) -> Hashable:
    # No rank writes its own account of a run that passed, so only its name can tie one to it.
    passed = any(report.only_rank is None and report.verdict == "pass" for report in run)
    return _settings(run[0]), _sweep(run[0]).ranks, passed


def _join_by(tie: Callable[[_Run], Hashable], runs: list[_Run]) -> list[_Run]:
    tied: dict[Hashable, list[_Run]] = {}
    for run in runs:
        tied.setdefault(tie(run), []).append(run)
    joined: list[_Run] = []
    for group in tied.values():
        together = [report for run in group for report in run]
        # A rank that speaks twice means two runs, and nothing tells which of them the others belong to.
        joined += [together] if len({report.only_rank for report in together}) == len(together) else group
    return joined


def _join(run: _Run) -> StoredReport:
    run = sorted(run, key=lambda report: -1 if report.only_rank is None else report.only_rank)
    # Every rank counts the same cases, so counts are never added: the account that saw most go wrong stands.
    fullest = max(run, key=lambda report: (report.counts.failed, report.counts.passed))
    ranks = max(max(_sweep(report).ranks, (report.only_rank or 0) + 1) for report in run)
    heard = {report.only_rank for report in run if report.only_rank is not None}
    # Rank 0 stores a report as it goes. One that knows nothing of how the job ended speaks for no rank.
    outdated = run[0].only_rank is None and not _saw_a_halt(run[0]) and any(map(_saw_a_halt, run))
    current = run[1:] if outdated else run
    silent = [] if current[0].only_rank is None else [rank for rank in range(ranks) if rank not in heard]
    floor: Verdict = "inconclusive" if silent else "pass"
    verdict = max(floor, *(report.verdict for report in run), key=severity)
    findings = _join_findings([[_Testimony(report.only_rank, each) for each in report.findings] for report in run])
    warnings = _join_findings([[_Testimony(report.only_rank, each) for each in report.warnings] for report in run])
    grid = _join_grids(run)
    counts = _count(grid) if all(_count(_sweep(each).grid) == each.counts for each in run) else fullest.counts
    doubts = _speak_as_one((each.only_rank, each.summary) for each in current if each.verdict == "inconclusive")
    summary = [plural(len(findings), "finding")] if findings else []
    summary += [f"{name_ranks(silent)} never reported"] if silent else []
    summary += doubts[:1] if doubts and not findings else [count_line(counts)]
    changes = {
        "verdict": verdict,
        "summary": "; ".join(summary),
        "title": _OWN_TITLE.sub("", fullest.title),
        "counts": counts,
        "findings": findings,
        "warnings": warnings,
        "notes": _notes(run, heard, doubts if findings else doubts[1:]),
        "tables": fullest.tables if counts == fullest.counts else (),
        "ranks": ranks,
        "only_rank": None,
        "never_reported": silent,
        "roster": _join_rosters(run),
        "grid": grid,
    }
    document = {name: value for report in (*run, fullest) for name, value in report.document.items()}
    document |= msgspec.json.decode(msgspec.json.encode(changes))
    return parse_report(document, tuple(file for report in run for file in report.files))


def _saw_a_halt(report: StoredReport) -> bool:
    return any(finding.kind in ("hang", "crash") for finding in report.findings)


def _notes(run: _Run, heard: set[int], doubts: list[str]) -> list[str]:
    notes = [f"{name_ranks(heard)} wrote {'its own report' if len(heard) == 1 else 'their own reports'}, merged here"]
    if run[0].only_rank is None and run[0].verdict == "pass" and any(report.verdict != "pass" for report in run):
        notes.append(f"{run[0].name} passed, but the ranks' own reports did not: delete whichever is of an earlier run")
    said = _speak_as_one((report.only_rank, note) for report in run for note in report.notes)
    return [*notes, *doubts[:_OTHER_WORDINGS], *said]


def _speak_as_one(statements: Iterable[tuple[int | None, str]]) -> list[str]:
    """Each thing once. Sentences that differ only in their speaker's rank become one, about all of those ranks."""
    statements = list(statements)
    times_said = Counter(text for _, text in statements)
    speakers: dict[tuple[str, ...], list[int]] = {}
    for rank, text in statements:
        personal = rank is not None and times_said[text] == 1
        parts = re.split(rf"\brank {rank}\b(?!')", text, maxsplit=1) if personal else [text]
        speakers.setdefault(tuple(parts), []).append(rank or 0)
    return list(dict.fromkeys(name_ranks(ranks).join(parts) for parts, ranks in speakers.items()))


def _join_findings(accounts: list[list[_Testimony]]) -> list[Document]:
    """Findings of one kind in the same op are one cause, unless one account tells them apart."""
    causes: list[list[_Testimony]] = []
    for account in accounts:
        unclaimed = list(causes)
        for testimony in sorted(account, key=lambda each: not any(_same_words(each, old[0]) for old in causes)):
            alike = [cause for cause in unclaimed if _may_be_one(testimony, cause[0])]
            if alike:
                cause = max(alike, key=lambda cause: _same_words(testimony, cause[0]))
                unclaimed = [other for other in unclaimed if other is not cause]
                cause.append(testimony)
            else:
                causes.append([testimony])
    return [_describe(cause) for cause in causes]


def _same_words(one: _Testimony, other: _Testimony) -> bool:
    return one.finding.summary == other.finding.summary


def _may_be_one(one: _Testimony, other: _Testimony) -> bool:
    ops, other_ops = ({each.evidence.op, *each.evidence.ops} for each in (one, other))
    return one.finding.kind == other.finding.kind and not ops.isdisjoint(other_ops)


def _describe(cause: list[_Testimony]) -> Document:
    first, evidence = cause[0], [each.evidence for each in cause]
    ranks = sorted({rank for each in evidence for rank in each.ranks})
    # Words about one case must not be put in the mouth of a rank that saw another.
    same = [each for each in cause if each.finding.title == first.finding.title]
    summary, *others = _speak_as_one((each.rank, each.finding.summary) for each in same)
    others += dict.fromkeys(_other_case(each) for each in cause if each.finding.title != first.finding.title)
    details = [*first.finding.details, *(f"also: {text}" for text in others[:_OTHER_WORDINGS])]
    if ranks != sorted(first.evidence.ranks) and name_ranks(ranks) not in summary:
        details.append(f"in all, seen by {name_ranks(ranks)}")
    lists = {
        "ranks": ranks,
        "missing": sorted({rank for each in evidence for rank in each.missing}),
        "ops": list(dict.fromkeys(op for each in evidence for op in each.ops)),
        "dtypes": list(dict.fromkeys(dtype for each in evidence for dtype in each.dtypes)),
        "cases": max(each.cases for each in evidence),
    }
    document = {name: value for each in reversed(cause) for name, value in each.finding.document.items()}
    document |= {name: value for name, value in lists.items() if value}
    return document | {"summary": summary, "details": details, "pictures": _join_pictures(same)}


def _other_case(testimony: _Testimony) -> str:
    replay = f"; rankproof replay {testimony.evidence.replay}" if testimony.evidence.replay else ""
    return f"{testimony.finding.summary} ({testimony.finding.title}{replay})"


def _join_pictures(cause: list[_Testimony]) -> list[Picture]:
    """A rank alone cannot know that another's buffer was right, whatever it drew."""
    pictures: dict[int, Picture] = {}
    for testimony in cause:
        for picture in testimony.evidence.pictures:
            if any(piece.kind != "right" for piece in picture.pieces):
                pictures[picture.rank] = picture
            elif testimony.rank in (None, picture.rank):
                pictures.setdefault(picture.rank, picture)
    return [pictures[rank] for rank in sorted(pictures)]


def _join_grids(run: _Run) -> list[Cell]:
    cells: dict[tuple[str, int], Cell] = {}
    for cell in (cell for report in run for cell in _sweep(report).grid):
        known = cells.get((cell.op, cell.size), cell)
        failed = max(known.failed, cell.failed)
        ran = max(known.passed + known.failed, cell.passed + cell.failed)
        unsupported = max(known.unsupported, cell.unsupported)
        cells[cell.op, cell.size] = replace(known, passed=ran - failed, failed=failed, unsupported=unsupported)
    return list(cells.values())


def _count(grid: Sequence[Cell]) -> Counts:
    return Counts(*(sum(getattr(cell, name) for cell in grid) for name in ("passed", "failed", "unsupported")))


def _join_rosters(run: _Run) -> dict[str, dict[str, Spans]]:
    roster: dict[str, dict[str, Spans]] = {}
    for report in run:
        for fact, values in _sweep(report).roster.items():
            held = roster.setdefault(fact, {})
            for value, ranks in values.items():
                if held.get(value) != ranks:
                    held[value] = merge_spans(held.get(value, ()) + ranks)
    return roster
