"""Reports as JUnit XML: a suite a run, and a failure a finding. Only a pass is green."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, indent, tostring

from rankproof.model.report import Finding
from rankproof.report.markup import tag
from rankproof.report.stored import StoredReport
from rankproof.units import plural

_TOTALS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(runs: Sequence[StoredReport]) -> bytes:
    root = _with_totals(tag("testsuites", map(_suite, runs), name="rankproof"))
    del root.attrib["skipped"]  # Jenkins' xUnit schema allows it on a suite only.
    indent(root)
    xml: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return xml + b"\n"


def _suite(run: StoredReport) -> Element:
    facts = {"verdict": run.verdict, "title": run.title, "version": run.version} | vars(run.counts)
    lines = [*(f"warning: {_text(each)}" for each in run.warnings), *(f"note: {note}" for note in run.notes)]
    suite = tag(
        "testsuite",
        tag("properties", (tag("property", name=name, value=value) for name, value in facts.items() if value != "")),
        _cases(run),
        tag("system-out", "\n".join((*lines, f"{run.verdict.upper()}: {run.summary}"))),
        name=run.name,
        time=f"{run.sweep.seconds if run.sweep else 0:.3f}",
    )
    return _with_totals(suite)


def _cases(run: StoredReport) -> Iterator[Element]:
    def case(name: str, outcome: Element | None = None) -> Element:
        return tag("testcase", outcome, classname=f"rankproof.{run.command or 'report'}", name=name)

    # CI systems fold cases of one name into one, so each finding has its number.
    for number, finding in enumerate(run.findings, start=1):
        failure = tag("failure", _text(finding), type=finding.kind, message=finding.summary)
        yield case(f"finding {number}: {_name(finding)}", failure)
    for number, warning in enumerate(run.warnings, start=1):
        if known := warning.document.get("known"):
            yield case(f"warning {number}: {_name(warning)}", tag("skipped", _text(warning), message=f"known: {known}"))
    grid = run.sweep.grid if run.sweep else ()
    for op in dict.fromkeys(cell.op for cell in grid):
        cells = [cell for cell in grid if cell.op == op]
        if any(cell.failed for cell in cells):
            continue
        lacking = f"the back end lacks {plural(sum(cell.unsupported for cell in cells), 'case')}"
        yield case(op, None if any(cell.passed for cell in cells) else tag("skipped", message=lacking))
    if run.verdict == "pass":
        yield case("verdict")
    elif run.verdict == "inconclusive":
        yield case("verdict", tag("error", "\n".join(run.notes), type="inconclusive", message=run.summary))
    elif not run.findings:
        yield case("verdict", tag("failure", "\n".join(run.notes), type="fail", message=run.summary))


def _name(finding: Finding) -> str:
    return finding.kind + (f" in {' '.join(finding.title.split())}" if finding.title else "")


def _text(finding: Finding) -> str:
    return "\n".join((f"{finding.kind}: {finding.summary}", *finding.details))


def _with_totals(element: Element) -> Element:
    element.set("tests", str(len(element.findall(".//testcase"))))
    for total, outcome in _TOTALS.items():
        element.set(total, str(len(element.findall(f".//testcase/{outcome}"))))
    return element
