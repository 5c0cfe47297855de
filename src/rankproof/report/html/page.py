"""The page: the verdict, then for each run its findings and the evidence of what was checked."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from rankproof.model.grad import GradReport, topology_table
from rankproof.model.perf import PerfReport
from rankproof.model.report import Report
from rankproof.model.sweep import SweepReport
from rankproof.report.html.fields import draw_other_fields, draw_table
from rankproof.report.html.findings import draw_findings
from rankproof.report.html.gradients import draw_checks, draw_parameters, draw_weights
from rankproof.report.html.grid import draw_grid
from rankproof.report.html.links import draw_links
from rankproof.report.html.plots import draw_plots
from rankproof.report.html.roster import draw_roster
from rankproof.report.markup import Multiline, tag
from rankproof.report.merging import overview
from rankproof.report.perf_table import as_table
from rankproof.report.stored import StoredReport
from rankproof.units import rough_size
from rankproof.version import __version__

_MARKS = {"pass": "✓", "fail": "✕", "inconclusive": "?"}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_DRAWN = {field.name for field in fields(Report)} | {"merged_from"}
_DRAWN_OF_SWEEPS = {"grid", "links", "roster", "simulated", "only_rank", "calls", "bytes_checked", "seconds"}
_ROWS_OF_GRAD = ("checks", "weights", "parameters", "placements")


def render_html(runs: Sequence[StoredReport]) -> bytes:
    whole, alone = overview(runs), len(runs) == 1
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{whole.verdict.upper()}: {whole.title or whole.summary} · rankproof"),
        tag("link", rel="icon", href="data:,"),
        tag("style", Multiline(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))),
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
    sweep = report if isinstance(report, SweepReport) else None
    culprit = report.culprit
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
                tag("time", report.date) if report.date else None,
            ),
            tag(heading, tag("span.verdict", report.verdict.upper()), " ", culprit or report.title),
            tag("p.summary", report.title) if culprit else None,
            tag("p.summary", report.summary),
        ),
        tag("dl.figures", (tag("div", tag("dt", name), tag("dd", value)) for value, name in figures)),
    )


def _contents(runs: Sequence[StoredReport]) -> Element:
    rows = (
        tag(
            "tr",
            tag(f"td.outcome.{run.report.verdict}", f"{_MARKS[run.report.verdict]} {run.report.heading}"),
            tag("td", tag("a", run.name, href=f"#report-{number}")),
            tag("td", run.report.command),
            tag("td", run.report.summary),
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
        _banner(run.report, "h1" if alone else "h2"),
        draw_findings(run, anchor),
        _evidence(run),
        id=anchor,
    )


def _evidence(run: StoredReport) -> Iterator[Element]:
    """Draw what was checked. Whatever has no drawing of its own is listed at the end, as it is stored."""
    report, drawn = run.report, set(_DRAWN)
    if isinstance(report, SweepReport):
        drawn |= _DRAWN_OF_SWEEPS
        if isinstance(report, PerfReport) and report.rows:
            drawn.add("switches")
            yield _section("Bandwidth and latency by size", *draw_plots(report))
        elif report.grid:
            yield _section("Cases by op and size", draw_grid(report.grid))
        if report.links:
            yield _section("Links between ranks", draw_links(report.links, report.roster.get("host", {})))
    tables = [_section(table.title or "What was checked", draw_table(table)) for table in report.tables]
    if isinstance(report, PerfReport) and report.rows:
        table = as_table(report)
        tables.append(_section(table.title, draw_table(table)))
    if isinstance(report, GradReport) and _knows_every_column(run):
        drawn.update((*_ROWS_OF_GRAD, "batches"))
        yield from _rows_of_grad(report)
        # They repeat those rows.
        tables = [tag("details.rest", tag("summary", "The terminal's tables"), tables)] if tables else []
    if report.notes:
        yield _section("Notes", tag("ul.notes", (tag("li", note) for note in report.notes)))
    yield from tables
    if isinstance(report, SweepReport) and report.roster:
        yield _section("Hosts, devices and versions", draw_roster(report.roster))
    yield _section("About this report", _provenance(run), draw_other_fields(run.document, drawn))


def _rows_of_grad(report: GradReport) -> Iterator[Element]:
    if report.checks:
        yield _section("Checks", draw_checks(report.checks))
    if report.placements:
        yield _section("Topology", draw_table(topology_table(report.placements, report.batches)))
    if report.weights:
        yield _section("Weight of each rank and microbatch", draw_weights(report.weights))
    if report.parameters:
        yield _section("Scale and residual of each parameter", draw_parameters(report.parameters))


def _knows_every_column(run: StoredReport) -> bool:
    """Whether `grad`'s typed rows hold all that the stored ones do. A newer release's may have more columns."""
    return all(
        stored.keys() == vars(row).keys()
        for name in _ROWS_OF_GRAD
        for stored, row in zip(run.document.get(name, ()), getattr(run.report, name), strict=True)
    )


def _provenance(run: StoredReport) -> Element | None:
    report = run.report
    facts = {
        "read from": list(run.files),
        "written by": report.version and f"rankproof {report.version}",
        "date": report.date,
        "command line": report.command_line,
        f"{report.launcher or ''} job".strip(): report.job_id,
    }
    return draw_other_fields({name: value for name, value in facts.items() if value}, ())


def _section(title: str, *content: Element | None) -> Element:
    return tag("section.card", tag("h2", title), content)
