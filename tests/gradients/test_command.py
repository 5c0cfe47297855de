"""`rankproof grad` as its user runs it."""

import signal
import sys

import pytest
from support.command import ROOT, Running, rankproof

from rankproof.jobs.environment import free_ports

EXAMPLES = ROOT / "examples" / "training"

SAVING = """
import argparse, os, torch, torch.distributed as dist
from .model import build

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int)
    parser.add_argument("-n")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(build())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    log = open(f"log{rank}.txt", "w")
    log.write(f"{world} ranks, {arguments.n}")
    torch.save(world, f"start{rank}.pt")
    for step in range(arguments.steps):
        model(torch.randn(8, 4).chunk(world)[rank]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(world, f"end{rank}.pt")

if __name__ == "__main__":
    main()
"""


def test_a_module_gets_its_own_arguments_and_the_replay_leaves_its_outputs_alone(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "model.py").write_text("import torch\ndef build(): return torch.nn.Linear(4, 3)")
    (tmp_path / "job" / "train.py").write_text(SAVING)
    result = rankproof("grad", "-n", 2, "-m", "job.train", "--steps", 3, "-n", "mine", cwd=tmp_path)
    assert (result.status, result.report["steps"]) == (0, 3), result
    assert "a second time" in result.stderr
    assert {"name": "replay", "status": "passed"}.items() <= result.report["checks"][5].items()
    assert (tmp_path / "log0.txt").read_text() == "2 ranks, mine"
    for name in ("start0.pt", "end0.pt"):
        assert b"\x80\x02K\x02." in (tmp_path / name).read_bytes()  # The number 2, pickled.
    assert result.stdout.splitlines()[-1].startswith("PASS")


def test_the_replay_stops_before_it_would_delete_a_file(tmp_path):
    (tmp_path / "sibling.py").write_text(
        "import os, pathlib\n"
        "if os.environ['WORLD_SIZE'] == '1': os.remove('kept')\n"
        "else: pathlib.Path('kept').write_text('first run')"
    )
    (tmp_path / "train.py").write_text("import sibling\n" + (EXAMPLES / "divided_twice" / "ok.py").read_text())
    result = rankproof("grad", tmp_path / "train.py", cwd=tmp_path)
    assert result.status == 0, result
    assert (tmp_path / "kept").read_text() == "first run"
    assert "stopped before the script could change kept" in result.report["checks"][5]["detail"]


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ([EXAMPLES / "gather_no_grad" / "bug.py"], "gather-without-gradient"),
        ([ROOT / "tests" / "gradients" / "scripts" / "frameworks.py", "fsdp1", "bug-padded"], "mean-of-means"),
    ],
    ids=["by the replay", "by runs on all its ranks"],
)
@pytest.mark.slow_except("by runs")
def test_it_joins_a_job_that_torchrun_started(script, kind):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    result = rankproof(
        "grad",
        *script,
        launcher=(*torchrun, f"--master-port={free_ports(1)[0]}"),
        python=None,
        env={"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
    )
    assert result.status == 1, result
    assert [finding["kind"] for finding in result.findings] == [kind]
    assert result.stdout.count("FAIL:") == 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 3), (signal.SIGKILL, -9)])
@pytest.mark.slow_except("2-3")
def test_an_interrupted_run_leaves_no_rank_behind(number, status, tmp_path):
    script = ROOT / "tests" / "gradients" / "scripts" / "mishaps.py"
    running = Running("grad", script, "sleeps", env={"TMPDIR": str(tmp_path)})
    assert any("asleep" in line for line in running.process.stderr)
    running.process.send_signal(number)
    assert running.wait().status == status


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["."], "is a folder"),
        (["-m", "json.missing"], "there is no module 'json.missing'"),
        (["-n", 0, __file__], "-n is 0"),
        (["--steps", 0, __file__], "--steps is 0"),
        (["--loss-scale", "nan", __file__], "--loss-scale is nan"),
        (["--private", "", __file__], "--private takes patterns"),
        (["--timeout", "soon", __file__], "not a length of time"),
    ],
)
def test_bad_usage_gets_one_message(args, words):
    result = rankproof("grad", *args)
    assert (result.status, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr
