"""The one merge of reports, whether of launches, transports, ranks or runs.

It works out the verdict and the counts, and which findings are one cause. Its callers say when two findings are alike,
and put the result into words.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from rankproof.model.report import Counts, Finding, Report, Verdict

F = TypeVar("F", bound=Finding)

Likeness = Callable[[F, F], int]
"""How well a later finding (the second) matches the first of a cause. 0 or False means that it is another cause."""

_BY_SEVERITY: tuple[Verdict, ...] = ("pass", "inconclusive", "fail")


@dataclass(frozen=True)
class Mention(Generic[F]):
    """A finding, with the index of the report that lists it and its own index in that list."""

    finding: F
    report: int
    index: int


@dataclass(frozen=True)
class MergedReports(Generic[F]):
    """What several reports say together. Each item of `findings` and `warnings` holds all the mentions of one cause."""

    verdict: Verdict
    counts: Counts
    findings: list[list[Mention[F]]]
    warnings: list[list[Mention[F]]]
    notes: dict[str, list[int]]
    """Each distinct note, and the indices of the reports that have it."""


def severity(verdict: Verdict) -> int:
    """Rank a verdict: a failure outranks a doubt, and a doubt a pass."""
    return _BY_SEVERITY.index(verdict)


def never_alike(first: Finding, later: Finding) -> bool:
    """The likeness of findings from runs that have nothing to do with each other."""
    return False


def merge_reports(
    reports: Sequence[Report],
    findings_alike: Likeness[F] = never_alike,
    warnings_alike: Likeness[F] = never_alike,
    *,
    exclusive: bool = False,
) -> MergedReports[F]:
    """Take the worst verdict, add the counts, and group the findings and the warnings by cause.

    With `exclusive`, a cause takes at most one finding from each report: one that lists two has told them apart.
    """
    notes: dict[str, list[int]] = {}
    for number, report in enumerate(reports):
        for note in dict.fromkeys(report.notes):
            notes.setdefault(note, []).append(number)
    return MergedReports(
        verdict=max((report.verdict for report in reports), key=severity, default="inconclusive"),
        counts=sum((report.counts for report in reports), Counts()),
        findings=_group((report.findings for report in reports), findings_alike, exclusive),
        warnings=_group((report.warnings for report in reports), warnings_alike, exclusive),
        notes=notes,
    )


def _group(lists: Iterable[Sequence[Finding]], likeness: Likeness[F], exclusive: bool) -> list[list[Mention[F]]]:
    causes: list[list[Mention[F]]] = []
    for report, findings in enumerate(lists):
        mentions = [Mention(cast(F, finding), report, index) for index, finding in enumerate(findings)]
        matches = [
            (score, mention, cause)
            for mention in mentions
            for cause in (() if likeness is never_alike else causes)
            if (score := likeness(cause[0].finding, mention.finding))
        ]
        placed: set[int] = set()
        # The best matches go first, so that a loose one cannot take a cause from an exact one.
        for _, mention, cause in sorted(matches, key=lambda match: -match[0]):
            is_taken = exclusive and cause[-1].report == report
            if mention.index not in placed and not is_taken:
                cause.append(mention)
                placed.add(mention.index)
        causes += [[mention] for mention in mentions if mention.index not in placed]
    return causes
