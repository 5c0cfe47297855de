"""An exception in rankproof's own code is inconclusive wherever it is raised, and one in the script's is a crash."""

import sys
from pathlib import Path

import pytest
from support.command import ROOT, rankproof
from support.grad_batch import check_all, kinds, passed

from rankproof.gradients.records import End, Trace, Watcher, WatcherFault, frame_record
from rankproof.jobs.environment import free_ports

SCRIPTS, EXAMPLES = Path(__file__).parent / "scripts", ROOT / "examples" / "training"
CHECKS = {"collectives", "names", "replicas", "weights", "clipping", "replay", "samples", "finite"}
# The derivative check runs only where the replay does not.
RERUN_OTHERWISE = CHECKS - {"replay"} | {"derivative"}

PLANT = """
import itertools, os, pkgutil
owner, name = "rankproof.gradients.{target}".rsplit(".", 1)
owner = pkgutil.resolve_name(owner)
original, calls = getattr(owner, name), itertools.count()

def planted(*args, **kwargs):
    if {when}:
        raise {error}
    return original(*args, **kwargs)

setattr(owner, name, planted)
"""
LATER_ON_RANK_1 = "os.environ['RANK'] == '1' and next(calls) > 0"
# Where a fault is planted, when it strikes, and the checks that still pass.
FAULTS = {
    "job.ranks.dist.TCPStore": ("os.environ['RANK'] == '0'", set()),
    "watch.calls.listen": ("True", set()),
    "watch.calls.describe": (LATER_ON_RANK_1, set()),
    "watch.updates.Updates._describe": (LATER_ON_RANK_1, set()),
    "watch.passes.Passes._backward": (LATER_ON_RANK_1, set()),  # No guard is around this one.
    "watch.passes.Passes._before_forward": (LATER_ON_RANK_1, {"collectives", "finite"}),
    "watch.edits.GradientEdits._measured": (LATER_ON_RANK_1, {"collectives", "samples", "finite"}),
    "watch.losses.Term": (LATER_ON_RANK_1, {"collectives", "names", "replicas", "samples", "finite"}),
    "watch.loaders.Loaders.install": ("True", CHECKS - {"samples", "replay"}),
    "watch.loaders._Pass": ("True", CHECKS - {"samples", "replay"}),
    "watch.recorder.Recorder._watch_fsdp": ("True", CHECKS - {"names"}),
    "watch.replay_inputs.InputRecorder.batch": ("True", RERUN_OTHERWISE),
    "watch.replay_inputs._draw_ahead": ("True", RERUN_OTHERWISE),
    "watch.replay_inputs.InputPlayer._restore": ("True", RERUN_OTHERWISE),
    "watch.hazards.Hazards.before_backward": ("True", CHECKS - {"replay"}),
    "watch.script.protect_outputs": ("True", CHECKS - {"replay"}),
    "watch.probe.WeightMover.place": ("True", CHECKS - {"replay"}),
    "checks.clipping._factors": ("True", CHECKS - {"clipping"}),
    "checks.evidence.line_up": ("True", set()),
}
SCRIPTS_OWN = {
    "bad-shape": "cannot be multiplied",
    "bad-root": "invalid root rank",
    "bad-gradient": "must match the size",
    "bad-closure": "ZeroDivisionError",
    "bad-sampler": "ZeroDivisionError",
}


def plant(target, when="True", error="KeyError('planted')"):
    return PLANT.format(target=target, when=when, error=error)


def job(script, *args, **fields):
    return {"script": SCRIPTS / script, "args": args, "steps": 3, **fields}


@pytest.fixture(scope="module")
def reports():
    jobs = {
        target: job("loop.py", "dropout", "clip", steps=2, prepare=plant(target, when))
        for target, (when, _) in FAULTS.items()
    }
    jobs["watch.probe.WeightMover.place"]["args"] += ("batchnorm",)
    jobs |= {what: job("mishaps.py", what) for what in SCRIPTS_OWN}
    no_loss, no_rerun = plant("watch.passes.Loss"), plant("watch.script.prepare_rerun")
    jobs["hidden bug"] = job(EXAMPLES / "mean_of_means" / "bug.py", prepare=no_loss)
    jobs["visible bug"] = job(EXAMPLES / "module_bypass" / "bug.py", prepare=no_loss)
    jobs["half squares"] = job("loop.py", "half-squares", prepare=no_rerun)
    jobs["crash after a fault"] = job("mishaps.py", "bad-shape", prepare=no_loss)
    full = plant("watch.recorder.Recorder._write", "next(calls) > 3", "OSError(28, 'No space left on device')")
    jobs["full disk"] = job("loop.py", prepare=full)
    return check_all(jobs)


@pytest.mark.parametrize("target", FAULTS)
def test_a_fault_of_ours_is_inconclusive_and_costs_the_checks_that_needed_the_watcher(reports, target):
    report = reports[target]
    assert (report["verdict"], report["findings"], report["warnings"]) == ("inconclusive", [], [])
    assert report["summary"] == "a bug in rankproof stopped the check (KeyError: 'planted')"
    assert sum("please report it" in note for note in report["notes"]) == 1
    assert passed(report) == FAULTS[target][1]
    unapplied = {check["name"] for check in report["checks"] if check["status"] == "not applied"}
    assert unapplied == (CHECKS | {"derivative"}) - passed(report)


@pytest.mark.parametrize("what", SCRIPTS_OWN)
def test_the_scripts_exception_is_its_own_although_it_passes_through_our_wrappers(reports, what):
    assert (reports[what]["verdict"], kinds(reports[what])) == ("fail", ["crash"])
    assert SCRIPTS_OWN[what] in reports[what]["summary"]


def test_a_bug_that_only_the_broken_watcher_could_see_does_not_pass(reports):
    assert reports["hidden bug"]["verdict"] == "inconclusive"


def test_a_bug_that_the_sound_watchers_show_still_fails(reports):
    assert kinds(reports["visible bug"]) == ["not-reduced"]
    assert any("the loss could not be watched" in note for note in reports["visible bug"]["notes"])


def test_a_doubt_that_one_rank_would_have_settled_is_no_finding_when_that_run_breaks(reports):
    assert (reports["half squares"]["verdict"], reports["half squares"]["findings"]) == ("inconclusive", [])


def test_a_crash_after_a_fault_of_ours_only_warns(reports):
    report = reports["crash after a fault"]
    assert (report["verdict"], kinds(report, "warnings")) == ("inconclusive", ["crash"])


def test_a_full_disk_is_not_the_scripts_failure(reports):
    assert reports["full disk"]["verdict"] == "inconclusive"
    assert "No space left on device" in reports["full disk"]["summary"]


def test_a_record_that_was_cut_short_is_held_back():
    whole = frame_record(WatcherFault.of(Watcher.LOSS, KeyError("\udcff")))
    for length in (0, 2, 9):
        trace = Trace(0)
        trace.feed(whole + frame_record(End(how="cut"))[:length])
        assert (len(trace.faults), trace.end) == (1, None)


def test_a_fault_after_a_ranks_end_costs_nothing():
    trace = Trace(0)
    trace.feed(frame_record(End(how="stopped")) + frame_record(WatcherFault.of(Watcher.SCRIPT, KeyError())))
    assert trace.faults == []


@pytest.mark.slow
def test_under_torchrun_every_rank_ends_inconclusive_when_the_judging_fails(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(plant("checks.evidence.line_up"))
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    result = rankproof(
        "grad",
        EXAMPLES / "divided_twice" / "ok.py",
        launcher=(*torchrun, f"--master-port={free_ports(1)[0]}"),
        python=None,
        env={"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "PYTHONPATH": str(tmp_path)},
    )
    assert (result.report["verdict"], result.findings) == ("inconclusive", []), result


@pytest.mark.slow
def test_an_exception_in_a_compiled_graph_is_the_scripts(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import torch\ntorch.compile(torch.nn.Embedding(2, 2), backend='aot_eager')(torch.tensor([5]))")
    assert kinds(check_all({"compiled": {"script": script}})["compiled"]) == ["crash"]
