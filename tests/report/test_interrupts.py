"""A signal at any moment gives an inconclusive report, in place of any older one, and leaves nothing behind."""

import json
import shutil
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support.checkpoints import sample
from support.command import rankproof
from support.reports import MINIMAL, run_here, store

# Runs a command that signals itself when it first imports a module, or calls a function, of the given name.
DRIVER = """
import os, sys
from rankproof.cli import main

number, moment = int(sys.argv.pop(1)), sys.argv.pop(1)

def strike(frame, event, argument):
    name = frame.f_globals.get("__name__") if frame.f_code.co_name == "<module>" else frame.f_code.co_qualname
    if name == moment.removeprefix("swallowed:"):
        sys.settrace(None)
        try:
            os.kill(os.getpid(), number)
        except BaseException:
            if not moment.startswith("swallowed:"):
                raise

sys.settrace(strike)
main()
"""


@pytest.fixture
def interrupt(tmp_path):
    shutil.copytree(sample("hf_sharded"), tmp_path / "ck")
    store(tmp_path / "runs" / "a.json", MINIMAL)
    store(tmp_path / "r.json", MINIMAL)
    (tmp_path / "train.py").touch()

    def run(number, moment, command, *args, json_file="r.json", launcher=()):
        argv = [*launcher, sys.executable, "-c", DRIVER, str(int(number)), moment, command, "--json", json_file, *args]
        ran = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL)
        assert "Traceback" not in ran.stderr, ran.stderr
        return ran, json.loads((tmp_path / json_file).read_text())

    return run


@pytest.mark.parametrize(
    ("number", "moment", "command"),
    [
        (signal.SIGINT, "typer", ("audit", "ck")),
        (signal.SIGTERM, "typer", ("grad", "train.py")),
        (signal.SIGHUP, "Output.__init__", ("replay", "TOKEN")),
        (signal.SIGTERM, "rankproof.collectives.api", ("sweep", "--backend", "sim")),
        (signal.SIGTERM, "numpy", ("audit", "ck")),
        (signal.SIGHUP, "Output.update", ("audit", "ck")),
        (signal.SIGTERM, "Draft.commit", ("merge", "ck", "out.safetensors")),
        (signal.SIGINT, "Draft.commit", ("seal", "ck")),
        (signal.SIGTERM, "render_json", ("audit", "ck")),
        (signal.SIGTERM, "swallowed:Output.finish", ("audit", "ck")),
        (signal.SIGINT, "case_record", ("contract", "replica-mean")),
        (signal.SIGHUP, "merge_runs", ("report", "runs")),
    ],
)
def test_a_signal_is_inconclusive_and_leaves_no_file(interrupt, tmp_path, number, moment, command):
    before = set(tmp_path.rglob("*"))
    ran, report = interrupt(number, moment, *command)
    assert (ran.returncode, report["verdict"], report["command"]) == (3, "inconclusive", command[0]), ran
    assert ran.stdout.splitlines()[-1].startswith(f"INCONCLUSIVE: {command[0]} was interrupted by {number.name}")
    assert set(tmp_path.rglob("*")) == before


def test_a_signal_while_the_verdict_is_printed_leaves_it_whole(interrupt):
    ran, report = interrupt(signal.SIGTERM, "print_report", "audit", "ck")
    assert (ran.returncode, report["verdict"]) == (0, "pass") and ran.stdout.splitlines()[-1].startswith("PASS")


def test_nohup_is_heeded(interrupt):
    assert interrupt(signal.SIGHUP, "Output.update", "audit", "ck", launcher=["nohup"])[0].returncode == 0


def test_a_rank_that_is_interrupted_before_it_joins_is_inconclusive(interrupt):
    rank = ["env", "PMI_RANK=1", "PMI_SIZE=2"]
    ran, _ = interrupt(signal.SIGTERM, "rankproof.collectives.api", "sweep", launcher=rank)
    assert ran.returncode == 3


def test_a_signal_during_a_functions_call_is_not_its_fault_and_ends_its_process(tmp_path):
    source = "import os, signal, time\ndef mean(values):\n    os.kill(os.getppid(), signal.SIGTERM)\n    time.sleep(99)"
    (tmp_path / "mine.py").write_text(source)
    result = rankproof("contract", "replica-mean", "mine:mean", cwd=tmp_path)
    assert (result.status, result.report["verdict"], result.findings) == (3, "inconclusive", []), result


def test_an_interrupted_merge_of_reports_replaces_every_view_and_can_be_run_again(interrupt, tmp_path):
    flags = ("runs", "--junit", "r.xml", "--html", "r.html")
    interrupt(signal.SIGTERM, "merge_runs", "report", *flags, json_file="runs/all.json")
    assert ElementTree.parse(tmp_path / "r.xml").getroot().get("errors") == "1"
    assert "INCONCLUSIVE" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert run_here("report", tmp_path / "runs/all.json").status == 3
    assert run_here("report", tmp_path / "runs", "--json", tmp_path / "runs/all.json").status == 0


def test_an_interrupted_merge_in_place_keeps_its_earlier_runs(interrupt, tmp_path):
    merge = tmp_path / "all.json"
    run_here("report", store(tmp_path / "old.json", MINIMAL | {"summary": "earlier"}), "--json", merge)
    _, report = interrupt(signal.SIGINT, "merge_runs", "report", "all.json", "runs", json_file="all.json")
    assert report["verdict"] == "inconclusive" and "earlier" in [run["summary"] for run in report["reports"]]
    assert "PASS: 2 reports" in run_here("report", merge, tmp_path / "runs", "--json", merge).stdout
