"""`perf`'s report as nccl-tests prints its own, so that their parsers read it: a line is a row, or starts with `#`."""

import io
from collections.abc import Iterable, Iterator
from typing import TextIO

from rankproof.model.perf import TYPE_NAMES, PerfReport, PerfRow, Timing
from rankproof.model.report import Report, Table
from rankproof.report.terminal import open_console, print_outcome
from rankproof.text import printable
from rankproof.units import members, name_ranks, plural

DRAIN_REASON_LENGTH = 200
"""The most characters in the last line. Slurm's database keeps 255 bytes of a node's reason."""

_WIDTHS = (12, 12, 8, 6, 6, *(7, 6, 6, 6) * 2)
_COLUMNS = ("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)
_UNITS = ("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2)
_HOSTS_LISTED = 16


class PerfPrinter:
    """Prints the rows of interim reports as they come, and then the rest of the final one."""

    def __init__(self) -> None:
        self._printed = 0

    def has_news(self, report: PerfReport) -> bool:
        return report.dropped_rows + len(report.rows) > self._printed

    def print_rows(self, report: PerfReport, file: TextIO) -> None:
        lines = [] if self._printed else [*_head(report)]
        if report.dropped_rows > self._printed:
            lines.append(f"# not shown: {plural(report.dropped_rows - self._printed, 'earlier row')}")
        new_rows = report.rows[max(0, self._printed - report.dropped_rows) :]
        _print((*lines, *(_line(_cells(row)) for row in new_rows)), file)
        self._printed = max(self._printed, report.dropped_rows + len(report.rows))

    def print_report(self, report: Report, file: TextIO) -> None:
        """It may be a plain report, of a run that was interrupted before it had a table."""
        if isinstance(report, PerfReport) and report.rows:
            self.print_rows(report, file)
            _print(_foot(report), file)
        elif report.title:
            _print([f"# {report.title}"], file)
        print_outcome(report, open_console(text := io.StringIO()))
        *lines, last = (f"# {line}".rstrip() for line in text.getvalue().split("\n")[:-1])
        _print([*lines, _as_drain_reason(last)], file)


def as_table(report: PerfReport) -> Table:
    """The rows for the views that draw tables themselves."""
    rows = tuple(tuple(map(str, _cells(row))) for row in report.rows)
    return Table("Each size, out of place and then in place, in bytes, microseconds and GB/s", _COLUMNS, rows)


def _print(lines: Iterable[str], file: TextIO) -> None:
    file.write("".join(f"{printable(line)}\n" for line in lines))
    file.flush()


def _as_drain_reason(line: str) -> str:
    line = line.encode("ascii", "backslashreplace").decode()
    return line if len(line) <= DRAIN_REASON_LENGTH else line[: DRAIN_REASON_LENGTH - 3] + "..."


def _head(report: PerfReport) -> Iterator[str]:
    settings, hosts = report.settings, report.roster.get("host", {})
    step = f"{settings.stepfactor}(factor)" if settings.stepfactor > 1 else f"{settings.stepbytes}(bytes)"
    yield f"# rankproof {report.version}: {report.title}"
    yield (
        f"# minBytes {settings.minbytes} maxBytes {settings.maxbytes} step: {step} "
        f"warmup iters: {settings.warmup_iters} iters: {settings.iters} validation: {settings.check}"
    )
    for host, ranks in sorted(hosts.items(), key=lambda item: item[1])[:_HOSTS_LISTED]:
        yield f"#  {name_ranks(members(ranks))} on {host}"
    if len(hosts) > _HOSTS_LISTED:
        yield f"#  and {len(hosts) - _HOSTS_LISTED:,} more hosts, which --json lists"
    yield "#"
    yield f"#{'out-of-place':>74}{'in-place':>31}"
    yield from (f"#{_line(cells)[1:]}" for cells in (_COLUMNS, _UNITS))


def _foot(report: PerfReport) -> Iterator[str]:
    wrong = sum(bool(timing.wrong) for row in report.rows for timing in row.timings.values())
    # Scripts look for "0 OK", so a run that hung, crashed or was cut short must not say it.
    is_sound = report.exit_status == 0 or (report.findings and all(found.kind == "slow" for found in report.findings))
    outcome = "OK" if is_sound else "FAILED" if report.findings else "INCOMPLETE"
    yield f"# Out of bounds values : {wrong} {outcome}"
    is_gated = report.settings.min_busbw is not None or report.settings.baseline is not None
    gate = "FAILED" if report.breaches else "OK" if is_gated and is_sound else ""
    yield f"# Avg bus bandwidth    : {report.average_busbw:g} {gate}".rstrip()
    if report.notes:
        yield "#"


def _cells(row: PerfRow) -> tuple[object, ...]:
    what = (row.size, row.count, TYPE_NAMES.get(row.dtype, row.dtype), row.reduce or "none")
    return (*what, -1 if row.root is None else row.root, *_half(row.out_of_place), *_half(row.in_place))


def _half(timing: Timing | None) -> tuple[object, ...]:
    if timing is None:
        return ("N/A",) * 4
    wrong = "N/A" if timing.wrong is None else timing.wrong
    return _fitted(timing.time_us, 7), _fitted(timing.algbw, 6), _fitted(timing.busbw, 6), wrong


def _fitted(figure: float, width: int) -> str:
    """With as many of two decimals as fit the column."""
    return next((text for digits in (2, 1) if len(text := f"{figure:.{digits}f}") <= width), f"{figure:.0f}")


def _line(cells: Iterable[object]) -> str:
    return "  ".join(f"{cell!s:>{width}}" for cell, width in zip(cells, _WIDTHS, strict=True)).rstrip()
