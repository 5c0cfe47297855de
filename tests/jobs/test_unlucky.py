"""Signals, kills, closed pipes and full disks, in the commands that start processes."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from support.command import ROOT, Running, needs, rankproof
from support.launchers import LAUNCHERS, QUIET_MPI, can_make_namespaces, under

from rankproof import sweep
from rankproof.progress import Progress

ONE_CASE = ("sweep", "--ops", "all_reduce", "--dtypes", "int32", "--reduce", "sum", "--sizes", "4KiB")
SOAK = (*ONE_CASE, "--duration", "5m")
EXAMPLES = ROOT / "examples" / "training"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def wait_until(running, condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert running.process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def soak(how, env=None):
    """A soak on two ranks that is under way."""
    options = under(how, 2) if how in LAUNCHERS else {"env": QUIET_MPI | (env or {})}
    running = Running(*SOAK, *(() if how in LAUNCHERS else ("--backend", how)), **options)
    wait_until(running, lambda: running.json.exists() and json.loads(running.json.read_text()).get("calls"))
    return running


def ranks_of(running):
    """The Python processes that the command started, the last first."""
    pythons = [process for process in running.processes() if "python" in process.cmdline()[0]]
    return sorted((process for process in pythons if process.pid != running.process.pid), key=lambda p: -p.pid)


def signal_all(running, number):
    """As a scheduler does, and in the worst order: the command itself is the last to hear."""
    for process in sorted(running.processes(), key=lambda process: -process.pid):
        with suppress(psutil.Error):
            process.send_signal(number)


def check_interrupted(result):
    assert (result.report["verdict"], result.findings) == ("inconclusive", []), result
    assert "Traceback" not in result.stderr, result


@pytest.mark.parametrize(
    ("how", "number"),
    [
        ("mpi", signal.SIGTERM),
        ("mlx-ring", signal.SIGHUP),
        ("gforker", signal.SIGTERM),
        slow("gloo", signal.SIGINT),
        slow("jax", signal.SIGTERM),
        slow("torchrun", signal.SIGTERM),
        slow("hydra", signal.SIGTERM),
        slow("open-mpi", signal.SIGTERM),
        slow("mlx.launch", signal.SIGTERM),
    ],
)
def test_a_signal_to_every_process_of_a_sweep_is_no_crash(how, number):
    running = soak(how)
    signal_all(running, number)
    result = running.wait()
    assert (result.report["verdict"], result.findings) == ("inconclusive", []), result
    assert result.status == 3 or how in LAUNCHERS


@pytest.mark.parametrize("backend", ["mpi", slow("gloo")])
def test_a_request_to_stop_that_reaches_only_one_rank_stops_the_sweep_in_order(backend):
    running = soak(backend)
    ranks_of(running)[0].terminate()
    check_interrupted(result := running.wait())
    assert result.status == 3 and result.report["bytes_checked"] > 0


def test_a_signal_while_a_rank_waits_for_the_others_is_an_interrupt():
    job = under("gforker", 2)
    absent = ["sh", "-c", 'if [ "$PMI_RANK" = 1 ]; then exec sleep 60; fi; exec "$@"', "sh"]
    running = Running(*ONE_CASE, **job | {"launcher": [*job["launcher"], *absent]})
    wait_until(running, lambda: any("libmpi" in part.path for rank in ranks_of(running) for part in rank.memory_maps()))
    ranks_of(running)[0].terminate()
    check_interrupted(result := running.wait())
    assert "interrupted" in result.report["summary"]


def test_a_rank_killed_by_a_signal_that_has_no_name_is_a_crash():
    running = soak("mlx-ring")
    ranks_of(running)[0].send_signal(35)
    result = running.wait()
    assert result.status == 1 and "was killed by signal 35" in result.findings[0]["summary"], result


@pytest.mark.parametrize("backend", ["mpi", slow("gloo")])
def test_neither_a_stopped_rank_nor_a_temporary_folder_outlives_a_kill(backend, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    running = soak(backend, {"TMPDIR": str(temporary)})
    assert os.listdir(temporary)
    ranks_of(running)[0].suspend()
    running.process.kill()
    check_interrupted(running.wait())
    assert os.listdir(temporary) == []


def test_no_temporary_folder_outlives_slurms_warning_signal_to_every_process(tmp_path_factory):
    running = soak("mpi", {"TMPDIR": str(temporary := tmp_path_factory.mktemp("t"))})
    signal_all(running, signal.SIGUSR1)
    running.wait()
    assert os.listdir(temporary) == []


def with_small_tmpdir(size, folder):
    """The keyword arguments that give a command a temporary folder of this size, in a mount namespace of its own."""
    needs(can_make_namespaces(), "mount namespaces (root and util-linux)")
    mounting = f'mount -t tmpfs -o size={size} tmpfs "$TMPDIR" && exec "$@"'
    return {"launcher": ["unshare", "--mount", "sh", "-c", mounting, "sh"], "env": QUIET_MPI | {"TMPDIR": str(folder)}}


@pytest.mark.parametrize(("size", "status"), [("8k", 2), ("128k", 3)])
def test_a_temporary_folder_that_fills_up_is_said_to_and_is_no_finding(size, status, tmp_path_factory):
    result = rankproof(*ONE_CASE, "--backend", "mpi", **with_small_tmpdir(size, tmp_path_factory.mktemp("t")))
    assert result.status == status and "No space left" in result.stdout + result.stderr, result
    assert "Traceback" not in result.stderr and "FAIL" not in result.stdout, result


def test_grad_blames_no_script_for_a_full_temporary_folder(tmp_path_factory):
    result = rankproof(
        "grad", EXAMPLES / "mean_of_means/ok.py", **with_small_tmpdir("4k", tmp_path_factory.mktemp("t"))
    )
    check_interrupted(result)
    assert result.status == 3 and "No space left" in result.stdout, result


def test_a_script_that_prints_to_a_closed_pipe_still_passes(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "rankproof", "grad", "--json", "r.json", EXAMPLES / "mean_of_means/ok.py"]
    with open(writer, "wb") as closed:
        status = subprocess.run(command, cwd=tmp_path, stdout=closed, stderr=closed, timeout=300).returncode
    assert (status, json.loads((tmp_path / "r.json").read_text())["verdict"]) == (0, "pass")


def paused_script(folder, condition, example):
    """An example that sleeps at its start where `condition` holds, once it has made the file `asleep`."""
    pause = f"import os, time\nif {condition}:\n    os.mkdir({str(folder / 'asleep')!r})\n    time.sleep(600)\n"
    (script := folder / "train.py").write_text(pause + (EXAMPLES / example).read_text())
    return script


@pytest.mark.parametrize(
    ("condition", "number"), [("os.environ['WORLD_SIZE'] == '1'", 9), slow("os.environ['RANK'] == '1'", 2)]
)
def test_a_killed_replay_or_an_interrupted_rank_gives_no_verdict(condition, number, tmp_path):
    dying = f"import os\nif {condition}:\n    os.kill(os.getpid(), {number})\n"
    (script := tmp_path / "train.py").write_text(dying + (EXAMPLES / "gather_no_grad/bug.py").read_text())
    check_interrupted(rankproof("grad", script))


def test_a_request_to_stop_is_no_fault_of_a_contracts_function(tmp_path):
    (tmp_path / "mine.py").write_text("import os\ndef mean(values):\n    os.kill(os.getpid(), 15)")
    check_interrupted(rankproof("contract", "replica-mean", "mine:mean", cwd=tmp_path))


class Signalling(Progress):
    """Sends this process SIGTERM once a launch has all its results."""

    def update(self, label, done, total):
        if done >= 1:
            signal.raise_signal(signal.SIGTERM)


def test_a_signal_as_one_algorithms_launch_ends_stops_the_rest():
    narrow = {"ops": "all_reduce", "dtypes": "int32", "reduce": "sum", "sizes": 4}
    report = sweep(backend="mpi", algorithms="all", progress=Signalling(), **narrow)
    assert (report.verdict, len(report.tables[-1].rows)) == ("inconclusive", 1)


def test_a_long_temporary_path_is_used_although_no_socket_fits_in_it(tmp_path):
    (long := tmp_path / ("x" * 100)).mkdir()
    running = soak("mpi", {"TMPDIR": str(long)})
    (folder,) = long.iterdir()
    running.process.kill()
    running.wait()
    assert not folder.exists() and not os.path.exists(f"/tmp/{folder.name}")


def test_a_wrong_script_does_not_pass_when_its_replay_is_interrupted(tmp_path):
    running = Running("grad", paused_script(tmp_path, "os.environ['WORLD_SIZE'] == '1'", "gather_no_grad/bug.py"))
    assert any("a second time" in line for line in running.process.stderr)
    running.process.terminate()
    check_interrupted(result := running.wait())
    assert result.status == 3


@pytest.mark.parametrize("launcher", [None, slow("torchrun")])
@pytest.mark.slow
def test_a_signal_to_every_process_of_grad_is_no_crash(launcher, tmp_path):
    script = paused_script(tmp_path, "os.environ['RANK'] == '1'", "mean_of_means/ok.py")
    running = Running("grad", script, **(under(launcher, 2) if launcher else {}))
    wait_until(running, (tmp_path / "asleep").exists)
    signal_all(running, signal.SIGTERM)
    result = running.wait()
    assert (result.report["verdict"], result.findings) == ("inconclusive", []), result
    assert result.status == 3 or launcher
