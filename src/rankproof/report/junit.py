"""Reports as JUnit XML: a suite for each run, and a failure for each finding. Only a pass is green."""

from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, indent, tostring

from rankproof.model.report import Finding, Report, finding_lines
from rankproof.model.sweep import SweepFinding, SweepReport
from rankproof.report.markup import Multiline, tag
from rankproof.report.stored import StoredReport
from rankproof.text import printable
from rankproof.units import plural

_TOTALS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(runs: Sequence[StoredReport]) -> bytes:
    root = _with_totals(tag("testsuites", map(_suite, runs), name="rankproof"))
    del root.attrib["skipped"]  # Jenkins' xUnit schema allows it on a suite only.
    indent(root)
    xml: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return xml + b"\n"


def _suite(run: StoredReport) -> Element:
    report = run.report
    facts = {
        "verdict": report.verdict,
        "title": report.title,
        "version": report.version,
        "command_line": report.command_line,
        "launcher": report.launcher or "",
        "job_id": report.job_id or "",
        **vars(report.counts),
    }
    lines = []
    for warning in report.warnings:
        first, *details = finding_lines(warning)
        lines += [f"warning: {first}", *(f"  {line}" for line in details)]
    lines += [f"note: {note}" for note in report.notes]
    suite = tag(
        "testsuite",
        tag("properties", (tag("property", name=name, value=value) for name, value in facts.items() if value != "")),
        _cases(report),
        tag("system-out", _block([*lines, f"{report.heading}: {report.summary}"])),
        name=run.name,
        time=f"{report.seconds if isinstance(report, SweepReport) else 0:.3f}",
        # JUnit's timestamps have no time zone.
        timestamp=report.date.removesuffix("Z") or None,
    )
    return _with_totals(suite)


def _cases(report: Report) -> Iterator[Element]:
    def case(name: str, outcome: Element | None = None) -> Element:
        return tag("testcase", outcome, classname=f"rankproof.{report.command or 'report'}", name=name)

    # CI systems fold cases of one name into one, so each finding has its number.
    for number, finding in enumerate(report.findings, start=1):
        failure = tag("failure", _block(finding_lines(finding)), type=finding.kind, message=finding.summary)
        yield case(f"finding {number}: {_name(finding)}", failure)
    for number, warning in enumerate(report.warnings, start=1):
        if isinstance(warning, SweepFinding) and warning.known:
            skipped = tag("skipped", _block(finding_lines(warning)), message=f"known: {warning.known}")
            yield case(f"warning {number}: {_name(warning)}", skipped)
    grid = report.grid if isinstance(report, SweepReport) else ()
    for op in dict.fromkeys(cell.op for cell in grid):
        cells = [cell for cell in grid if cell.op == op]
        if any(cell.failed for cell in cells):
            continue
        lacking = f"the back end lacks {plural(sum(cell.unsupported for cell in cells), 'case')}"
        yield case(op, None if any(cell.passed for cell in cells) else tag("skipped", message=lacking))
    if report.verdict == "pass":
        yield case("verdict")
    elif report.verdict == "inconclusive":
        yield case("verdict", tag("error", _block(report.notes), type="inconclusive", message=report.summary))
    elif not report.findings:
        yield case("verdict", tag("failure", _block(report.notes), type="fail", message=report.summary))


def _name(finding: Finding) -> str:
    return finding.kind + (f" in {' '.join(finding.title.split())}" if finding.title else "")


def _block(lines: Iterable[str]) -> Multiline:
    return Multiline("\n".join(map(printable, lines)))


def _with_totals(element: Element) -> Element:
    element.set("tests", str(len(element.findall(".//testcase"))))
    for total, outcome in _TOTALS.items():
        element.set(total, str(len(element.findall(f".//testcase/{outcome}"))))
    return element
