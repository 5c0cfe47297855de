"""Which rows and halves a table has, on the timing model."""

import io
from dataclasses import replace

from support.perf import perf_report, row
from support.timing import TimedModel, perf_on

from rankproof.collectives.options import Options
from rankproof.collectives.user.backend import UserBackend
from rankproof.collectives.user.loading import UserFunction
from rankproof.model.cases import Case
from rankproof.report.perf_table import PerfPrinter


def test_endless_cycles_end_with_the_first_that_fails():
    model = TimedModel(2, raises=lambda trial: len(model.trials) == 10)
    report = perf_on(model, run_cycles=0)
    assert report.exit_status == 1 and "-N 0 ended with the first cycle that failed" in report.notes


def test_endless_cycles_keep_only_their_latest_rows(monkeypatch):
    monkeypatch.setattr("rankproof.collectives.perf.measure.MOST_ROWS_KEPT", 5)

    def interrupt(ledger):
        model.is_interrupted = ledger.position >= 19

    report = perf_on(model := TimedModel(2), run_cycles=0, publish=interrupt)
    assert (len(report.rows), report.dropped_rows) == (6, 14) and report.summary.endswith("until then 20 rows")


def test_each_row_is_printed_once_or_said_to_be_missed():
    rows, printer, text = [row(size, 5) for size in range(1, 10)], PerfPrinter(), io.StringIO()
    for start, stop in ((0, 3), (2, 5), (7, 9)):
        printer.print_rows(perf_report(*rows[start:stop], dropped_rows=start), text)
    assert [int(line.split()[0]) for line in text.getvalue().splitlines() if line[0] != "#"] == [1, 2, 3, 4, 5, 8, 9]
    assert "# not shown: 2 earlier rows" in text.getvalue()


def test_a_librarys_broadcast_has_one_buffer_and_a_function_has_not():
    case, library = Case("broadcast", "float32", 4), TimedModel(2)
    own = UserBackend(library, Options(), {"broadcast": UserFunction("print", print, ())})
    assert library.has_one_buffer(case) and not own.has_one_buffer(case)
    assert own.why_unsupported(replace(case, in_place=True))


def test_two_halves_with_equal_figures_are_still_two():
    (timed,) = perf_on(TimedModel(2)).rows
    assert timed.in_place == timed.out_of_place and len(timed.timings) == 2
