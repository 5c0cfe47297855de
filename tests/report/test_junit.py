from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.reports import MINIMAL, misplaced, run_report, store, sweep

from rankproof.model.sweep import Cell
from rankproof.report.junit import render_junit
from rankproof.report.stored import parse_report


def junit(folder):
    run_report(folder, "--junit", folder / "r.xml")
    return ElementTree.parse(folder / "r.xml").getroot()


def outcomes(root):
    return {case.get("name"): "".join(child.tag for child in case) for case in root.iter("testcase")}


def test_each_finding_is_a_failure_and_each_other_op_a_case(tmp_path):
    grid = (Cell("all_gather", 4, 3, 2, 0), Cell("reduce", 4, 5, 0, 1), Cell("scatter", 4, 0, 0, 6))
    store(tmp_path / "r.json", sweep(misplaced(), misplaced(), grid=grid))
    root = junit(tmp_path)
    assert outcomes(root) == {
        "finding 1: misplaced in all_gather int32 x 100 (400 B) 3 ranks": "failure",
        "finding 2: misplaced in all_gather int32 x 100 (400 B) 3 ranks": "failure",
        "reduce": "",
        "scatter": "skipped",
    }
    assert [root[0].get(total) for total in ("tests", "failures", "errors", "skipped")] == ["4", "2", "0", "1"]
    failure = root.find(".//failure")
    assert failure.get("type") == "misplaced" and failure.text.endswith("rankproof replay TOKEN")


@pytest.mark.parametrize(("verdict", "outcome"), [("pass", ""), ("fail", "failure"), ("inconclusive", "error")])
def test_only_a_pass_is_green(tmp_path, verdict, outcome):
    store(tmp_path / "r.json", MINIMAL | {"verdict": verdict})
    assert outcomes(junit(tmp_path)) == {"verdict": outcome}


def test_a_known_bug_that_was_allowed_is_skipped_not_failed(tmp_path):
    store(tmp_path / "r.json", sweep(warnings=(misplaced(known="mlx#4443"),)))
    assert sorted(outcomes(junit(tmp_path)).values()) == ["", "", "skipped"]


def test_each_run_is_a_suite(tmp_path):
    store(tmp_path / "a.json", MINIMAL)
    store(tmp_path / "b.json", sweep(misplaced()))
    root = junit(tmp_path)
    assert [suite.get("failures") for suite in root] == ["1", "0"]
    assert (root.get("tests"), root.get("failures")) == ("2", "1")


@given(st.text(st.characters(exclude_categories=()) | st.sampled_from('<&"]>\x00\x1b\ufffe\uffff')))
def test_any_text_gives_well_formed_xml(text):
    finding = {"kind": text, "summary": f"</failure>{text}", "title": text, "details": [text]}
    report = parse_report(MINIMAL | {"verdict": "fail", "findings": [finding], "notes": [text]}, (text,))
    [failure] = ElementTree.fromstring(render_junit([report])).iter("failure")
    assert failure.get("message").startswith("</failure>")
