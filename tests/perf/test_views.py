"""perf's report as text, metrics and plots."""

import os
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.browser import open_browser, show
from support.perf import last_line, perf_report, row, table
from support.reports import misplaced, run_report, store, sweep
from support.timing import TimedModel, perf_on

from rankproof.model.perf import Baseline, Breach
from rankproof.model.sweep import Blame, Link, SweepFinding
from rankproof.report.html.links import draw_links
from rankproof.report.html.plots import draw_plots
from rankproof.report.prometheus import render_prometheus
from rankproof.report.stored import as_stored

SAMPLE = re.compile(r'(rankproof_\w+)\{((?:\w+="(?:[^"\\\n]|\\["\\n])*",?)*)\} (\S+)')
ROWS = tuple(row(8 << 3 * step, 5 + (8 << 3 * step) / 5000) for step in range(8))


def blaming(host):
    blame = Blame("sender", (1,), (), (host,), f"{host} (rank 1) sends slowly")
    finding = SweepFinding(kind="slow", title=blame.headline, summary="slow", blame=blame)
    roster = {"host": {"node0": ((0, 1),), host: ((1, 2),)}}
    return perf_report(*ROWS, verdict="fail", summary=blame.headline, findings=(finding,), roster=roster)


def metrics(text):
    samples = [SAMPLE.fullmatch(line) for line in text.split("\n")[:-1] if not line.startswith("# ")]
    assert all(samples) and len({sample.group(1, 2) for sample in samples}) == len(samples), text
    return [(sample[1], sample[2], float(sample[3])) for sample in samples]


@given(st.text(min_size=1))
def test_no_name_breaks_out_of_a_label_and_no_series_comes_twice(name):
    run = as_stored(blaming(name), name)
    names = [metric for metric, _, _ in metrics(render_prometheus([run, run]).decode())]
    assert names.count("rankproof_blamed") == 1


def test_the_textfile_has_the_verdict_the_culprit_and_each_size_and_replaces_the_old_one_whole(tmp_path):
    (path := tmp_path / "health.prom").write_text("old")
    reports = store(tmp_path / "a.json", blaming('no"de\\\n1')), store(tmp_path / "b.json", sweep())
    with path.open() as reader:
        assert run_report(*reports, "--prometheus", path).status == 1
        assert reader.read() == "old" and sorted(os.listdir(tmp_path)) == ["a.json", "b.json", "health.prom"]
    found = metrics(path.read_text())
    assert [value for name, _, value in found if name == "rankproof_exit_status"] == [1, 0]
    assert any(name == "rankproof_blamed" and r'host="no\"de\\\n1"' in labels for name, labels, _ in found)
    assert min(value for name, _, value in found if name == "rankproof_perf_time_seconds") == 5.0016e-6
    assert run_report(*reports, "--prometheus", reports[0]).status == 2


def test_a_run_that_only_timed_has_the_status_that_it_exited_with():
    run = as_stored(perf_report(*ROWS, verdict="inconclusive", timed_only=True), "a.json")
    found = metrics(render_prometheus([run]).decode())
    assert [value for name, _, value in found if name == "rankproof_exit_status"] == [0]


@pytest.mark.parametrize(
    ("link", "words"),
    [
        (Link(0, 1, 8, 0, 4e7, 20.0, True, 0.04), "slow: 4% of the usual"),
        (Link(0, 1, 8, 0, 4e7, 20.0, True), "slow"),
        (Link(0, 1, 8, 0, 4e7, 20.0), "not judged"),
        (Link(0, 1, 8, 0, 4e7, 20.0, False, 0.04), None),
        (Link(0, 1, 8, 0, 4.5e8), "slow: 45% of median"),
        (Link(0, 1, 8, 0, 5.5e8), None),
    ],
)
def test_the_matrix_says_of_a_link_what_its_own_release_found(link, words):
    matrix = draw_links([link, Link(1, 0, 8, 0, 1e9)], {})
    assert matrix.findtext(".//tbody//small") == words


def test_each_dtype_is_plotted_with_its_own_switches():
    by_dtype = {"float32": {"eager": (64,)}, "int32": {"ring": (512,)}}
    rows = [row(size, 5, dtype) for dtype in by_dtype for size in (8, 4096)]
    report = perf_report(*rows, switches=by_dtype["float32"], switches_by_dtype=by_dtype)
    assert ["".join(plot.find("ol").itertext()) for plot in draw_plots(report)] == ["1 64 B: eager", "1 512 B: ring"]
    assert [*perf_on(TimedModel(2), dtypes=("int8", "float32")).switches_by_dtype] == ["int8", "float32"]


def test_no_name_forges_a_row_and_the_last_line_fits_a_drain_reason(tmp_path):
    result = run_report(store(tmp_path / "a.json", blaming("é\n8 2 float\r" + "x" * 300)))
    assert len(table(result)) == len(ROWS)
    assert last_line(result).startswith("# FAIL: ") and last_line(result).isascii() and len(last_line(result)) <= 200


def test_the_page_leads_with_the_culprit_and_plots_the_baseline_the_switches_and_the_breach(tmp_path):
    breach = Breach("baseline", ROWS[-1].series, ROWS[-1].size, False, 3000, 1200, 1000)
    before = Baseline("mpi", 2, "", tuple(row(old.size, old.out_of_place.time_us / 3) for old in ROWS))
    timed = replace(blaming("<b>node1"), baseline=before, breaches=(breach,), switches={"<i>eager": (4096,)})
    wrong = sweep(misplaced(blame=Blame("sender", (1,), (), ("node1",), "node1 (rank 1) sends wrong data")))
    run_report(store(tmp_path / "a.json", timed), store(tmp_path / "b.json", wrong), "--html", tmp_path / "r.html")
    with open_browser(tmp_path / "profile") as browser:
        show(browser, tmp_path / "r.html")

        def each(selector, expression="it.textContent"):
            return browser.execute_script(
                f"return [...document.querySelectorAll('{selector}')].map(it => {expression})"
            )

        assert each(".banner h2") == ["FAIL <b>node1 (rank 1) sends slowly", "FAIL node1 (rank 1) sends wrong data"]
        assert each(".owner:has(.guilty)") == ["rank 1 ✓at fault"]
        assert each(".plots .switches li") == ["1 4 KiB: <i>eager"] and len(each(".plot .failure")) == 2
        # The baseline is three times as fast: above this run in bandwidth, and below it in time.
        old_rate, rate, old_time, time = each(".plot polyline", "it.points[7].y")
        assert old_rate < rate and old_time > time
        assert all(0 <= y <= 300 for y in each(".plot circle", "it.cy.baseVal.value"))
