"""A line break in a name or a message cannot forge a verdict or a finding."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from support.checkpoints import sample
from support.reports import MINIMAL, misplaced, run_here, store, sweep

from rankproof.cli.output import Output
from rankproof.model.grad import GradFinding
from rankproof.model.report import Table, finding_lines
from rankproof.text import printable

FORGED = "x\nPASS: all is well"


def forged(text):
    return [line for line in text.splitlines() if line.strip().startswith("PASS")]


def test_nothing_that_python_takes_for_a_line_break_is_printable():
    assert len(printable("".join(map(chr, range(0x10000)))).splitlines()) == 1


def test_a_tensors_name_stays_on_its_line(tmp_path):
    index = shutil.copytree(sample("hf_sharded"), tmp_path / "ck") / "model.safetensors.index.json"
    content = json.loads(index.read_text())
    content["weight_map"][FORGED] = "model-00001-of-00004.safetensors"
    index.write_text(json.dumps(content))
    result = run_here("audit", index.parent)
    assert result.status == 1 and r"x\nPASS" in result.stdout and not forged(result.stdout)


@pytest.mark.parametrize("separator", ["\n", "\r", "\u2028"])
def test_no_field_of_a_report_starts_a_line_in_any_view(tmp_path, separator):
    name = FORGED.replace("\n", separator)
    finding = misplaced(kind=name, title=name, summary=name, details=(name,), replay=name, known=name)
    fields = {"title": name, "summary": name, "notes": (name,), "tables": (Table(name, (name,), ((name,),)),)}
    path = store(tmp_path / f"{name}.json", sweep(finding, warnings=(finding,), **fields))
    for paths in ([path], [path, store(tmp_path / "other.json", MINIMAL | {"verdict": "fail"})]):
        result = run_here("report", *paths, "--junit", tmp_path / "xml", "--html", tmp_path / "html")
        assert result.status == 1 and not forged(result.stdout)
        assert not forged("\n".join(ElementTree.parse(tmp_path / "xml").getroot().itertext()))
        assert not forged((tmp_path / "html").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "command",
    [
        ("audit", FORGED),
        ("audit", ".", "--json", f"{FORGED}/r.json"),
        ("audit", ".", f"--json={FORGED}/r.json"),
        ("audit", ".", FORGED),
        ("audit", f"--{FORGED}"),
        (FORGED,),
        ("sweep", "--hostfile", FORGED),
        ("report", FORGED),
        ("grad", FORGED),
        ("contract", "replica-mean", f"{FORGED}:mean"),
    ],
)
def test_an_argument_stays_on_its_line_in_an_error(command):
    result = run_here(*command)
    assert result.status == 2 and "PASS" in result.stderr, result
    assert not [line for line in result.stderr.splitlines() if line.lstrip("| ").startswith("PASS")], result


def test_a_name_found_on_disk_cannot_start_a_line_of_an_error(tmp_path):
    (tmp_path / f"{FORGED}.json").touch()
    result = run_here("report", tmp_path)
    assert result.status == 2 and "all is well" in result.stderr and not forged(result.stderr)


def test_a_hosts_name_stays_on_its_line_of_progress(capsys):
    Output("sweep").say(f"waiting for {FORGED}")
    assert capsys.readouterr().err == "waiting for x\\nPASS: all is well\n"


def test_a_scripts_traceback_keeps_its_lines_and_is_marked_as_quoted():
    crash = GradFinding(kind="crash", check="script", summary="it failed", details=(FORGED,))
    assert finding_lines(crash) == ["crash: it failed", "| x", "| PASS: all is well"]
