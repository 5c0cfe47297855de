"""Real jobs under each launcher, healthy and with one rank in trouble."""

import json
import signal
import sys
import time

import pytest
from support.command import BIN, Running, rankproof
from support.launchers import LAUNCHERS, QUIET_MPI, isolated, sabotage, under

ONE_CASE = ("--ops", "all_reduce", "--dtypes", "int32", "--reduce", "sum", "--sizes", "4KiB")
TROUBLED = ("sweep", *ONE_CASE, "--repeat", 20, "--timeout", 1.5)
SOAK = ("sweep", *ONE_CASE, "--duration", "5m")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run(how, *args, env):
    """Three ranks, under a launcher or launched by rankproof itself on a back end."""
    if how in LAUNCHERS:
        return Running(*args, **under(how, 3, env=env))
    return Running(*args, "--backend", how, "-n", 3, env=QUIET_MPI | env)


def wait_for_calls(running):
    """Until the interim report shows that the sweep is under way."""
    deadline = time.monotonic() + 200
    while not (running.json.exists() and json.loads(running.json.read_text()).get("calls")):
        assert running.process.poll() is None and time.monotonic() < deadline
        time.sleep(0.2)


def facts(finding):
    return finding["kind"], finding["ranks"], finding["missing"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_quick_passes_under_each_launcher_and_the_verdict_is_the_last_line(launcher):
    result = rankproof(
        "sweep", "--profile", "quick", "--sizes", "4,64KiB", "--dtypes", "int32,float32", **under(launcher, 2)
    )
    assert (result.status, result.report["verdict"], result.report["ranks"]) == (0, "pass", 2), result
    assert result.report["counts"]["passed"] >= 40
    assert "PASS" in result.stdout.strip().splitlines()[-1]


@pytest.mark.parametrize(
    "how", ["mpi", slow("mlx-ring"), slow("gloo"), "gforker", slow("torchrun"), slow("mlx.launch")]
)
def test_a_killed_rank_is_named_and_leaves_no_orphan(how):
    result = run(how, *TROUBLED, env=sabotage([1], "SIGKILL")).wait()
    (finding,) = result.findings
    assert facts(finding) == ("crash", [1], [1]), result
    assert (finding["op"], finding["count"]) == ("all_reduce", 1024)
    assert result.status == (0 if how == "mlx.launch" else 1)


@pytest.mark.parametrize("launcher", ["hydra", slow("open-mpi")])
def test_a_launcher_that_kills_the_survivors_at_once_leaves_no_older_pass(launcher, tmp_path):
    (old := tmp_path / "old.json").write_text('{"schema": 1, "verdict": "pass"}')
    result = rankproof(*TROUBLED, "--json", old, with_json=False, **under(launcher, 3, env=sabotage([1], "SIGKILL")))
    assert result.status != 0
    assert json.loads(old.read_text())["verdict"] in ("inconclusive", "fail")


@pytest.mark.parametrize(
    "how", ["mpi", slow("gloo"), slow("gforker"), slow("hydra"), slow("open-mpi"), slow("torchrun"), "mlx.launch"]
)
def test_a_stopped_rank_is_the_one_that_never_arrived(how):
    result = run(how, *TROUBLED, env=sabotage([1], "SIGSTOP")).wait()
    (finding,) = result.findings
    assert facts(finding) == ("hang", [0, 2], [1]), result
    assert "in call 5 of this case, after 4 calls in all" in finding["details"]
    assert result.status == (0 if how == "mlx.launch" else 1)
    assert result.stdout.count("rank 1 never arrived") == 1


@pytest.mark.parametrize("how", ["gforker", slow("torchrun")])
@pytest.mark.slow
def test_the_last_rank_reports_when_rank_0_is_stopped(how):
    result = run(how, *TROUBLED, env=sabotage([0], "SIGSTOP")).wait()
    assert (result.status, [facts(each) for each in result.findings]) == (1, [("hang", [1, 2], [0])]), result


@pytest.mark.slow
def test_only_rank_0_is_blamed_when_the_side_channel_dies_with_it():
    result = run("mlx.launch", *TROUBLED, env=sabotage([0], "SIGKILL")).wait()
    assert [facts(each) for each in result.findings] == [("crash", [0], [0])], result


@pytest.mark.parametrize("how", ["mpi", "gforker"])
@pytest.mark.slow_except("mpi")
def test_a_hang_names_its_case_and_keeps_the_wrong_bytes_seen_before_it(how):
    result = run(how, *TROUBLED, env=sabotage([2], "flip", call=3, then=("hang", 5))).wait()
    assert result.status == 1
    assert [facts(each) for each in result.findings] == [("bit-flip", [2], []), ("hang", [0, 1, 2], [])], result


@pytest.mark.parametrize("how", ["mpi", slow("gforker"), slow("torchrun"), slow("mlx.launch")])
def test_an_error_on_one_rank_is_reported_with_its_call(how):
    (finding,) = run(how, *TROUBLED, env=sabotage([2], "raise")).wait().findings
    assert facts(finding) == ("error", [2], [])
    assert "the link went down" in finding["summary"]
    assert "in call 5 of this case, after 4 calls in all" in finding["details"]


@pytest.mark.parametrize(
    ("how", "number"),
    [
        ("mpi", signal.SIGINT),
        slow("gloo", signal.SIGTERM),
        slow("torchrun", signal.SIGTERM),
        slow("hydra", signal.SIGINT),
    ],
)
def test_a_signal_ends_a_soak_with_the_report_so_far(how, number):
    running = run(how, *SOAK, env={})
    wait_for_calls(running)
    running.process.send_signal(number)
    result = running.wait()
    assert (result.report["verdict"], result.findings) == ("inconclusive", []), result
    assert "interrupted" in result.report["summary"] and result.report["bytes_checked"] > 0
    assert result.status == 3 or how in LAUNCHERS


def test_killing_rankproof_itself_ends_its_ranks_and_leaves_no_pass(tmp_path_factory):
    short_folder = str(tmp_path_factory.mktemp("t"))
    running = run("mpi", *SOAK, env={"TMPDIR": short_folder})
    wait_for_calls(running)
    running.process.kill()
    assert running.wait().report["verdict"] == "inconclusive"


def one_differs(*flags, env=""):
    """Three ranks under mpiexec, the last of which gets more flags or variables."""
    script = f'if [ "$PMI_RANK" = 2 ]; then exec env {env} "$@" {" ".join(flags)}; fi; exec "$@"'
    launcher = [BIN / "mpiexec.gforker", "-n", 3, "sh", "-c", script, "sh"]
    return rankproof("sweep", *ONE_CASE, launcher=launcher, env=QUIET_MPI)


def test_ranks_with_different_seeds_are_told_so():
    result = one_differs("--seed", "7")
    (finding,) = result.findings
    assert (result.status, finding["kind"], finding["ranks"]) == (1, "disagreement", [2])
    assert "--seed is 0 on ranks 0, 1 (" in finding["summary"] and "but 7 on rank 2 (" in finding["summary"]


def test_a_different_transport_variable_is_a_warning_and_no_secret_is_reported():
    result = one_differs(env="NCCL_ALGO=Ring NCCL_AUTH_TOKEN=hunter2 UCX_PROXY=http://me:hunter2@proxy")
    assert result.status == 0
    assert any("NCCL_ALGO is unset on ranks 0, 1" in each["summary"] for each in result.report["warnings"])
    assert "hunter2" not in json.dumps(result.report) + result.stdout
    assert {"host", "device", "software:MPICH"} <= result.report["roster"].keys()


@pytest.mark.parametrize(
    ("flags", "words"), [(("-n", "5"), "-n is 5"), (("--sizes", "4096GiB"), "of memory"), (("--ops", "nope"), None)]
)
def test_a_rank_that_cannot_run_does_not_hang_the_others(flags, words):
    result = one_differs(*flags)
    assert result.status != 0 and (result.report is None or result.report["verdict"] == "inconclusive"), result
    if words:
        assert result.status == 2
        assert "on rank 2 (" in result.stderr and words in result.stderr


def test_mlx_starts_on_the_open_mpi_wheel():
    python = under("open-mpi", 2)["python"]
    result = rankproof("sweep", "--backend", "mlx-mpi", *ONE_CASE, launcher=isolated(), python=python)
    assert (result.status, result.report["ranks"]) == (0, 2), result


def test_ranks_start_when_the_environment_is_not_on_the_path():
    result = rankproof("sweep", "--backend", "mpi", *ONE_CASE, env={"PATH": "/usr/bin:/bin"}, python=sys.executable)
    assert result.status == 0, result
