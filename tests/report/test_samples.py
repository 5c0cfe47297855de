"""Reports that each command really wrote at schema 1. They must keep opening, so add to them and never rewrite them."""

import json
from html import escape
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.reports import run_report

from rankproof.cli import app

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


def test_the_accounts_of_ranks_that_lost_rank_0_are_one_hang():
    result = run_report(SAMPLES / "stopped.json")
    assert "hang: this call did not return within 3 s on ranks 1, 2; rank 0 never arrived" in result.stdout
    assert (
        result.stdout.splitlines()[-1] == "FAIL: 1 finding; rank 0 never reported; 80 passed, 1 failed, 17 unsupported"
    )


def test_grads_rows_are_drawn_as_weights_and_parameters(tmp_path):
    run_report(SAMPLES / "grad.json", "--html", tmp_path / "html")
    assert (tmp_path / "html").read_text(encoding="utf-8").count('<table class="ratios">') >= 2
