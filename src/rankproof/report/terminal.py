"""A report as text."""

from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from rankproof.model.report import Finding, Report, Table
from rankproof.text import printable

_SHOWN = 8
_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def open_console(file: TextIO | None = None) -> Console:
    console = Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 160
    return console


def print_report(report: Report, file: TextIO | None = None) -> None:
    """The verdict comes last, so that it is what a log ends with."""
    console = open_console(file)
    if report.title:
        console.print(Text(printable(report.title), "bold"))
    for table in report.tables:
        _print_table(console, table)
    for note in report.notes:
        console.print(Text.assemble(("note: ", "dim"), printable(note)))
    for word, style, findings in (("WARN", "bold yellow", report.warnings), ("FAIL", "bold red", report.findings)):
        for finding in findings[:_SHOWN]:
            _print_finding(console, Text(word, style), finding)
        if len(findings) > _SHOWN:
            console.print(f"\n... and {len(findings) - _SHOWN} more, which --json lists")
    console.print()
    console.print(Text.assemble((report.heading, _STYLES[report.verdict]), ": ", printable(report.summary)))
    console.file.flush()


def _print_table(console: Console, table: Table) -> None:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        drawn.add_column(Text(printable(column)), overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    console.print()
    if table.title:
        console.print(Text(printable(table.title), "bold"))
    for line in console.render_lines(drawn, pad=False):
        console.print("".join(part.text for part in line).rstrip())
    console.print()


def _print_finding(console: Console, word: Text, finding: Finding) -> None:
    console.print()
    console.print(Text.assemble(word, "  ", (printable(finding.title or finding.kind), "bold")))
    for line in (f"{finding.kind}: {finding.summary}", *finding.details):
        console.print("  " + printable(line).replace("\n", "\n  "))
