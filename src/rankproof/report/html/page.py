"""The page: the verdict, then for each run its findings and the evidence of what was checked."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from rankproof.model.report import Report
from rankproof.report.html.fields import draw_other_fields, draw_table
from rankproof.report.html.findings import draw_findings
from rankproof.report.html.gradients import draw_parameters, draw_weights
from rankproof.report.html.grid import draw_grid
from rankproof.report.html.links import draw_links
from rankproof.report.html.roster import draw_roster
from rankproof.report.markup import tag
from rankproof.report.merging import overview
from rankproof.report.stored import StoredReport, SweepRun
from rankproof.units import rough_size
from rankproof.version import __version__

_MARKS = {"pass": "✓", "fail": "✕", "inconclusive": "?"}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_DRAWN = {field.name for field in fields(Report)} | {"merged_from"}
_DRAWN_OF_SWEEPS = {"grid", "links", "roster", "simulated", "only_rank", "calls", "bytes_checked", "seconds"}


def render_html(runs: Sequence[StoredReport]) -> bytes:
    whole, alone = overview(runs), len(runs) == 1
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{whole.verdict.upper()}: {whole.title or whole.summary} · rankproof"),
        tag("link", rel="icon", href="data:,"),
        tag("style", files(__package__).joinpath("page.css").read_text(encoding="utf-8")),
    )
    main = tag(
        "main",
        None if alone else (_banner(whole, "h1"), _contents(runs)),
        (_run(run, f"report-{number}", alone) for number, run in enumerate(runs, start=1)),
    )
    footer = tag("footer", f"Drawn by rankproof {__version__}")
    page = tostring(tag("html", head, tag("body", main, footer), lang="en"), encoding="unicode", method="html")
    return f"<!DOCTYPE html>\n{page}\n".encode()


def _banner(report: Report, heading: str) -> Element:
    sweep = report.sweep if isinstance(report, StoredReport) else None
    figures = [(f"{number:,}", name) for name, number in vars(report.counts).items()]
    if sweep and sweep.calls:
        figures.append((rough_size(sweep.bytes_checked), f"in {sweep.calls:,} calls, {sweep.seconds:,.1f} s"))
    return tag(
        f"header.banner.{report.verdict}",
        tag("div.mark", _MARKS[report.verdict], aria_hidden="true"),
        tag(
            "div.headline",
            tag(
                "p.eyebrow",
                f"rankproof {report.command}",
                tag("span.chip", "simulated") if sweep and sweep.simulated else None,
            ),
            tag(heading, tag("span.verdict", report.verdict.upper()), " ", report.title),
            tag("p.summary", report.summary),
        ),
        tag("dl.figures", (tag("div", tag("dt", name), tag("dd", value)) for value, name in figures)),
    )


def _contents(runs: Sequence[StoredReport]) -> Element:
    rows = (
        tag(
            "tr",
            tag(f"td.outcome.{run.verdict}", f"{_MARKS[run.verdict]} {run.verdict.upper()}"),
            tag("td", tag("a", run.name, href=f"#report-{number}")),
            tag("td", run.command),
            tag("td", run.summary),
        )
        for number, run in enumerate(runs, start=1)
    )
    head = tag(
        "thead", tag("tr", (tag("th", name, scope="col") for name in ("verdict", "report", "command", "summary")))
    )
    return tag("nav.card.scrolls", tag("table", head, tag("tbody", rows)), aria_label="Reports")


def _run(run: StoredReport, anchor: str, alone: bool) -> Element:
    return tag(
        "article.run",
        None if alone else tag("p.source", run.name),
        _banner(run, "h1" if alone else "h2"),
        draw_findings(run, anchor),
        _evidence(run, run.sweep or SweepRun()),
        id=anchor,
    )


def _evidence(run: StoredReport, sweep: SweepRun) -> Iterator[Element]:
    if sweep.grid:
        yield _section("Cases by op and size", draw_grid(sweep.grid))
    if sweep.links:
        yield _section("Links between ranks", draw_links(sweep.links, sweep.roster.get("host", {})))
    if run.grad and run.grad.weights:
        yield _section("Weight of each rank and microbatch", draw_weights(run.grad.weights))
    if run.grad and run.grad.parameters:
        yield _section("Scale and residual of each parameter", draw_parameters(run.grad.parameters))
    if run.notes:
        yield _section("Notes", tag("ul.notes", (tag("li", note) for note in run.notes)))
    for table in run.tables:
        # The terminal's tables of weights and residuals are excerpts of what is drawn above.
        if not (run.grad and {"weight", "residual"}.intersection(table.columns)):
            yield _section(table.title or "What was checked", draw_table(table))
    if sweep.roster:
        yield _section("Hosts, devices and versions", draw_roster(sweep.roster))
    origin = {"read from": list(run.files)} | ({"written by": f"rankproof {run.version}"} if run.version else {})
    drawn = _DRAWN | (_DRAWN_OF_SWEEPS if run.sweep else set(vars(run.grad) if run.grad else ()))
    yield _section("About this report", draw_other_fields(origin, ()), draw_other_fields(run.document, drawn))


def _section(title: str, *content: Element | None) -> Element:
    return tag("section.card", tag("h2", title), content)
