"""How a guarded job starts and ends: launchers, the script's own failures, hangs, and the guard's own bugs."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext

import pytest
from support.command import ROOT, rankproof
from support.guarded import SCRIPTS, environment, final_weights, guarded, start_guarded, unguarded
from support.launchers import isolated, under

import rankproof as package


def own_bug(where):
    bug = json.dumps({"where": where, "error": "TypeError", "ranks": [1]})
    return {"PYTHONPATH": str(ROOT / "tests" / "support" / "own_bug"), "OWN_BUG": bug}


def outcome(result):
    """A rank that is left waiting by another's error is a warning, since the error is the script's to tell."""
    said = [(one["kind"], one["blame"]["ranks"]) for one in (*result.findings, *result.report["warnings"])]
    return result.status, result.report["verdict"], said


@pytest.mark.slow_except("torchrun-weight")
@pytest.mark.parametrize(
    ("launcher", "args", "last_line"),
    [
        ("torchrun", "weight@2 ddp", "FAIL: the replicas' weights differ"),
        ("torchrun", "ddp", "PASS: "),
        ("mlx.launch", "gather:low-bit", "FAIL: rank 1 receives wrong data from rank 0"),
        ("mlx.launch", "", "PASS: "),
    ],
)
def test_under_a_launcher_rank_0_gives_the_verdict_once(launcher, args, last_line):
    script = [SCRIPTS / "train.py", 9] if launcher == "torchrun" else [SCRIPTS / "inference.py"]
    result = rankproof("guard", *script, *args.split(), **under(launcher, 2, env=environment()))
    assert result.stdout.count(last_line) == 1 and result.report["is_final"], result
    assert launcher == "mlx.launch" or result.status == last_line.startswith("FAIL")  # That one loses the status.


@pytest.mark.slow_except("fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_that_the_script_starts_are_guarded_in_each_of_their_jobs(tmp_path, method):
    result = guarded("own_ranks.py", method, ranks=None, cwd=tmp_path)
    assert (result.status, [finding["kind"] for finding in result.findings]) == (1, ["changed-piece"]), result
    assert result.report["calls"] == 3 and not list(tmp_path.glob("saved-*"))
    assert result.report["summary"].endswith("that was job 2 of 2")


@pytest.mark.slow_except("alone")
@pytest.mark.parametrize("company", ["alone", "preflight"])
def test_the_one_line_form_calls_back_on_every_rank_and_leaves_preflight_alone(tmp_path, company):
    command = [*isolated(), sys.executable, SCRIPTS / "own_ranks.py", "fork", "call", company]
    ran = subprocess.run(command, env=os.environ | environment(), cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0 and len(list(tmp_path.glob("saved-*"))) == 3, ran
    assert sorted(line[:33] for line in ran.stdout.splitlines()) == [
        f"callback on rank {rank}: changed-piece" for rank in range(3)
    ]
    report = json.loads((tmp_path / "called.json").read_text())
    assert (report["verdict"], report["calls"], len(report["findings"]), report["is_final"]) == ("fail", 2, 1, True)


@pytest.mark.slow_except("exits", "sleeps")
@pytest.mark.parametrize(
    ("mishap", "flags", "expected"),
    [
        ("exits", (), (7, "inconclusive", [("hang", [1])])),
        ("sleeps", ("--timeout", "1.5s"), (1, "fail", [("hang", [1])])),
        ("all exit", (), (7, "inconclusive", [])),
        ("is slow", (), (0, "pass", [])),
        ("leaves early", (), (1, "fail", [("hang", [1])])),
        ("raises", (), (1, "inconclusive", [("hang", [1])])),
        ("is killed", (), (137, "fail", [("hang", [1])])),
        ("calls another", (), (1, "fail", [("calls-differ", [])])),
        ("first holds the GIL", (), (0, "pass", [])),
        ("has a firewall", (), (0, "inconclusive", [])),
        ("first freezes", ("--timeout", "3s"), (1, "fail", [("hang", [0])])),
    ],
)
def test_the_scripts_output_and_status_get_through_and_an_absent_rank_is_named(mishap, flags, expected):
    result = guarded("mishaps.py", mishap, flags=flags)
    assert outcome(result) == expected, result
    assert all(f"output of rank {rank}" in stream for rank in (0, 1) for stream in (result.stdout, result.stderr))
    for finding in result.findings:
        assert finding["kind"] != "hang" or finding["missing"] == finding["blame"]["ranks"]
        assert "mishaps.py:" in finding["sites"][0]


@pytest.mark.slow
def test_a_callback_may_write_a_file_but_cannot_keep_the_job_from_stopping(tmp_path):
    result = guarded("mishaps.py", "blocks in a callback", flags=("--timeout", "2s"), cwd=tmp_path, timeout=120)
    assert outcome(result) == (1, "fail", [("hang", [1])]) and (tmp_path / "called").exists(), result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "verdict", "script_status"),
    [
        ("exits", "inconclusive", 7),
        ("cleans up", "inconclusive", 7),
        ("catches its exit", "pass", 0),
        ("sums a NaN", "fail", 0),
    ],
)
def test_the_one_line_form_sees_the_scripts_exit_status_and_fails_the_job_for_a_finding(
    tmp_path, mishap, verdict, script_status
):
    with nullcontext() if verdict == "pass" else pytest.raises(subprocess.CalledProcessError):
        unguarded("torchrun", 2, "mishaps.py", f"{mishap} from one line", cwd=tmp_path)
    report = json.loads((tmp_path / "rankproof-guard.json").read_text())
    assert (report["verdict"], report["script_status"]) == (verdict, script_status)


@pytest.mark.slow
@pytest.mark.parametrize(("trial", "status", "verdict"), [("healthy", 0, "pass"), ("damaged", 1, "fail")])
def test_a_launched_process_that_starts_the_ranks_keeps_their_report(tmp_path, trial, status, verdict):
    result = rankproof(
        "guard", "--report-only", SCRIPTS / "trials.py", trial, cwd=tmp_path, **under("torchrun", 1, env=environment())
    )
    assert (result.status, result.report["verdict"], result.report["ranks"]) == (status, verdict, 2), result


@pytest.mark.slow
@pytest.mark.parametrize(("trials", "verdict"), [(["healthy", "failing"], "inconclusive"), (["recovering"], "pass")])
def test_a_script_that_catches_a_failure_keeps_its_own_status(tmp_path, trials, verdict):
    result = guarded("trials.py", *trials, ranks=None, cwd=tmp_path)
    assert (result.status, result.report["verdict"]) == (0, verdict), result


@pytest.mark.slow
def test_a_bug_of_ours_in_a_small_sum_does_not_reach_the_script():
    result = guarded("mishaps.py", "nothing", env=own_bug("traffic.watch.torch.calls:draft_small_sum"))
    assert outcome(result) == (0, "inconclusive", []) and result.report["stood_down"], result


@pytest.mark.slow
def test_the_report_so_far_is_on_disk_and_says_who_waits_for_whom():
    job = start_guarded("mishaps.py", "sleeps")
    try:
        deadline = time.monotonic() + 120
        while not (job.json.exists() and (so_far := json.loads(job.json.read_text()))["warnings"]):
            assert time.monotonic() < deadline
            time.sleep(0.2)
        shown = rankproof("report", job.json)
    finally:
        job.process.send_signal(signal.SIGTERM)
        result = job.wait()
    assert (so_far["is_final"], so_far["calls"], so_far["warnings"][0]["missing"]) == (False, 5, [1])
    assert shown.status == 3 and "rank 1 never came" in shown.stdout
    assert outcome(result) == (3, "inconclusive", [("hang", [1])])


@pytest.mark.slow_except("traffic.job.checker:CallChecker.digest")
@pytest.mark.parametrize(
    "where",
    [
        "traffic.job.checker:CallChecker.digest",
        "traffic.checks.calls:WatchedCall.measure_inputs",
        "traffic.checks.calls:WatchedCall.measure_outputs",
        "traffic.job.rank_guard:RankGuard.draft",
        "traffic.watch.torch.weights:TorchWeights.before_step",
    ],
)
def test_after_a_bug_of_ours_the_guard_stands_down_and_the_job_goes_on(where):
    job = ("inference.py",) if "digest" in where else ("train.py", 9, "ddp")
    result = guarded(*job, env=own_bug(where))
    assert outcome(result) == (0, "inconclusive", []) and result.report["stood_down"], result
    assert "rank 1 stands down" in result.stderr and len(final_weights(result.stdout)) == 2


def test_a_script_that_joins_no_job_is_inconclusive_and_its_json_can_be_piped(tmp_path):
    (script := tmp_path / "alone.py").write_text("import sys; print('said', sys.argv[1:])")
    result = rankproof("guard", "--json", "-", script, "--every", "x", with_json=False)
    assert (result.status, json.loads(result.stdout)["verdict"]) == (3, "inconclusive")
    assert "said ['--every', 'x']" in result.stderr and "give -n RANKS" in result.stderr


def test_the_script_reads_the_commands_standard_input(tmp_path):
    (tmp_path / "echo.py").write_text("print(input().upper())")
    command = [sys.executable, "-m", "rankproof", "guard", "echo.py"]
    assert subprocess.run(command, input="hello", capture_output=True, text=True, cwd=tmp_path).stdout.startswith(
        "HELLO"
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["missing.py"], "missing.py"),
        (["sh", "train.sh"], "guard takes a script"),
        (["--every", 0, SCRIPTS / "train.py"], "--every is 0"),
        (["-n", 0, SCRIPTS / "train.py"], "-n is 0"),
        (["--timeout", "soon", SCRIPTS / "train.py"], "--timeout"),
    ],
)
def test_bad_usage_gets_one_message(args, cause):
    result = rankproof("guard", *args)
    assert (result.status, result.stdout) == (2, "") and cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "arguments", [{"every": 1.5}, {"on_finding": "print"}, {"json": 3}, {"private": "bias"}, {"stop": "no"}]
)
def test_the_function_refuses_a_bad_argument_before_it_hooks_anything(arguments):
    with pytest.raises(package.UsageError, match=next(iter(arguments))):
        package.guard(**arguments)
