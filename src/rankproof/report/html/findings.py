"""A card for each finding: what is wrong, the picture of it, and what to try next."""

from collections.abc import Iterator
from dataclasses import fields
from urllib.parse import quote
from xml.etree.ElementTree import Element

from rankproof.model.guard import GuardFinding, GuardReport
from rankproof.model.report import Finding
from rankproof.model.sweep import SweepFinding, SweepReport
from rankproof.report.html.fields import draw_other_fields
from rankproof.report.html.pictures import draw_pictures, draw_ranks
from rankproof.report.markup import Multiline, tag
from rankproof.report.stored import Document, StoredReport
from rankproof.units import plural

_OPEN_CARDS = 20
_DRAWN = {field.name for field in fields(Finding)}
_DRAWN_OF_SWEEPS = {"pictures", "script", "replay"}


def draw_findings(run: StoredReport, anchor: str) -> Iterator[Element]:
    """Draw a run's findings and then its warnings, with all but the first few of each folded away."""
    ranks = run.report.ranks if isinstance(run.report, SweepReport | GuardReport) else 0
    for role, findings in (("finding", run.report.findings), ("warning", run.report.warnings)):
        stored = zip(findings, run.document.get(f"{role}s", ()), strict=True)
        cards = [
            _card(finding, document, role, number, anchor, ranks)
            for number, (finding, document) in enumerate(stored, start=1)
        ]
        yield from cards[:_OPEN_CARDS]
        if rest := cards[_OPEN_CARDS:]:
            yield tag("details.rest", tag("summary", plural(len(rest), f"more {role}")), rest)


def _card(finding: Finding, document: Document, role: str, number: int, anchor: str, ranks: int) -> Element:
    sweep = finding if isinstance(finding, SweepFinding) else None
    token = sweep.replay if sweep else None
    details = [line for line in finding.details if sweep is None or line != sweep.replay_line]
    items = [tag("li.block", Multiline(line)) if finding.quotes_output else tag("li", line) for line in details]
    others = draw_other_fields(document, _DRAWN | _DRAWN_OF_SWEEPS if sweep else _DRAWN)
    return tag(
        f"section.card.{role}",
        tag(
            "h2",
            tag("span.ordinal", f"{role.capitalize()} {number}"),
            " ",
            tag("span.kind", finding.kind),
            " ",
            tag("span.where", finding.title),
        ),
        tag("p.what", finding.summary),
        _figures(finding, ranks) if isinstance(finding, SweepFinding | GuardFinding) else None,
        tag("ul.details", items) if items else None,
        tag("p.replay", tag("span", "Replay"), " ", tag("code", f"rankproof replay {token}")) if token else None,
        _script(sweep.script, f"{role}_{number}.py") if sweep and sweep.script else None,
        None if others is None else tag("details", tag("summary", "All fields"), others),
        id=f"{anchor}-{role}-{number}",
    )


def _figures(finding: SweepFinding | GuardFinding, ranks: int) -> Iterator[Element]:
    undrawn = {*finding.ranks, *finding.missing, *(finding.blame.ranks if finding.blame else ())}
    if isinstance(finding, SweepFinding) and finding.pictures:
        undrawn -= {picture.rank for picture in finding.pictures}
        yield draw_pictures(finding, ranks)
    if ranks and undrawn:
        yield draw_ranks(finding, ranks)


def _script(script: str, name: str) -> Element:
    return tag(
        "details",
        tag("summary", "Stand-alone script for a bug report"),
        tag(
            "p",
            tag(
                "a",
                f"Save as {name}",
                download=name,
                href=f"data:text/x-python;charset=utf-8,{quote(script, errors='replace')}",
            ),
        ),
        tag("pre", Multiline(script)),
    )
