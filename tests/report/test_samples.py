"""Reports that each command really wrote at schema 1. They must keep opening, so add to them and never rewrite them."""

import json
from html import escape
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.reports import run_report

from rankproof.cli import app
from rankproof.model.report import Report
from rankproof.report.reading import read_reports
from rankproof.report.saving import render_json

SAMPLES = Path(__file__).with_name("samples")
WHOLE = sorted(path for path in SAMPLES.glob("*.json") if ".rank" not in path.name)


def load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_every_command_has_a_sample():
    assert {load(path)["command"] for path in WHOLE} == {
        command.callback.__name__ for command in app.registered_commands
    }


@pytest.mark.parametrize("path", WHOLE, ids=lambda path: path.stem)
def test_a_sample_opens_in_every_view(path, tmp_path):
    stored = load(path)
    result = run_report(path, "--html", tmp_path / "html", "--junit", tmp_path / "xml", "--json", tmp_path / "json")
    assert result.status == {"pass": 0, "fail": 1, "inconclusive": 3}[stored["verdict"]]
    assert result.stdout.splitlines()[-1].endswith(stored["summary"])
    page = (tmp_path / "html").read_text(encoding="utf-8")
    assert all(escape(each["summary"], quote=False) in page for each in (stored, *stored["findings"]))
    assert ElementTree.parse(tmp_path / "xml").getroot().get("failures") == str(len(stored["findings"]))
    assert load(tmp_path / "json").items() >= stored.items()


def holds(whole, part):
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.json")), ids=lambda path: path.stem)
def test_the_types_that_write_a_report_read_every_field_of_it(path):
    for stored in read_reports(path):
        written = {name: stored.document[name] for name in stored.document.keys() - {"merged_from", "never_reported"}}
        assert type(stored.report) is not Report
        assert holds(json.loads(render_json(stored.report)), written)


def test_a_report_of_the_first_release_is_given_no_date_or_job(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    report = read_reports(SAMPLES / "sweep.json")[0].report
    assert (report.date, report.command_line, report.job_id) == ("", "", None)


def test_the_date_the_command_line_and_the_job_are_in_the_page_and_in_junit(tmp_path):
    stored = load(SAMPLES / "audit-in-a-job.json")
    run_report(SAMPLES / "audit-in-a-job.json", "--html", tmp_path / "html", "--junit", tmp_path / "xml")
    page = (tmp_path / "html").read_text(encoding="utf-8")
    assert all(text in page for text in (stored["date"], stored["command_line"], "Slurm job", "48213"))
    [suite] = ElementTree.parse(tmp_path / "xml").getroot()
    facts = {fact.get("name"): fact.get("value") for fact in suite.iter("property")}
    assert facts.items() >= {"command_line": stored["command_line"], "launcher": "Slurm", "job_id": "48213"}.items()
    assert suite.get("timestamp") + "Z" == stored["date"]


def test_the_accounts_of_ranks_that_lost_rank_0_are_one_hang():
    result = run_report(SAMPLES / "stopped.json")
    assert "hang: the job hung at this call on ranks 1, 2; rank 0 never arrived" in result.stdout
    assert "\nFAIL  rank 0 stopped responding, in all_reduce" in result.stdout
    assert "this call did not return within 3 s on rank 1" in result.stdout and "alone saw it" not in result.stdout
    assert result.stdout.splitlines()[-1] == (
        "FAIL: rank 0 stopped responding; 1 finding; rank 0 never reported; 80 passed, 1 failed, 17 unsupported"
    )


def test_grads_rows_are_drawn_as_weights_and_parameters(tmp_path):
    run_report(SAMPLES / "grad.json", "--html", tmp_path / "html")
    assert (tmp_path / "html").read_text(encoding="utf-8").count('<table class="ratios">') >= 2
