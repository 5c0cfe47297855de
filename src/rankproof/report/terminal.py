"""A report as text."""

from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from rankproof.model.report import Finding, Report, Table, finding_lines
from rankproof.text import printable

_FINDINGS_SHOWN = 8
# A log has no width of its own, and tables are folded to fit this.
_LOG_WIDTH = 160
_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def open_console(file: TextIO | None = None) -> Console:
    """Open a console that takes text as it is, with no markup."""
    console = Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def print_report(report: Report, file: TextIO | None = None, *, most_rows: int | None = None) -> None:
    """Print a report, with at most `most_rows` of each table. The verdict comes last, so that a log ends with it."""
    console = open_console(file)
    if report.title:
        console.print(Text(printable(report.title), "bold"))
    for table in report.tables:
        _print_table(console, _shorten(table, most_rows))
    print_outcome(report, console)


def print_outcome(report: Report, console: Console) -> None:
    """Print the notes, the warnings, the findings and the verdict."""
    for note in report.notes:
        console.print(Text.assemble(("note: ", "dim"), printable(note)))
    for word, style, findings in (("WARN", "bold yellow", report.warnings), ("FAIL", "bold red", report.findings)):
        for finding in findings[:_FINDINGS_SHOWN]:
            _print_finding(console, Text(word, style), finding)
        if len(findings) > _FINDINGS_SHOWN:
            console.print(f"\n... and {len(findings) - _FINDINGS_SHOWN} more, which --json lists")
    console.print()
    console.print(Text.assemble((report.heading, _STYLES[report.verdict]), ": ", printable(report.summary)))
    console.file.flush()


def _shorten(table: Table, most_rows: int | None) -> Table:
    if most_rows is None or len(table.rows) <= most_rows:
        return table
    title = f"{table.title}: {most_rows} of {len(table.rows):,} rows; --json has all"
    return Table(title, table.columns, table.rows[:most_rows])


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
    for line in finding_lines(finding):
        console.print(f"  {line}")
