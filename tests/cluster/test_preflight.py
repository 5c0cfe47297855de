"""`preflight` inside real programs, which the pytest plugin starts."""

import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.command import BIN
from support.launchers import QUIET_MPI
from support.shim import plant

import rankproof

PROGRAM = """
import rankproof
from mpi4py import MPI
from rankproof.collectives.preflight import PreflightError
try:
    rankproof.preflight(timeout=TIMEOUT)
except PreflightError as error:
    (finding,) = error.report.findings
    total = MPI.COMM_WORLD.allreduce(1)
    print(f"raised {finding.kind} {finding.ranks} {finding.op in str(error)} {total};", flush=True)
"""


def program(fault, timeout):
    command = [BIN / "mpiexec.gforker", "-n", "2", sys.executable, "-c", PROGRAM.replace("TIMEOUT", str(timeout))]
    return subprocess.run(command, env=os.environ | QUIET_MPI | fault, capture_output=True, text=True, timeout=200)


@pytest.mark.on_ranks(2, backend="gloo")
def test_a_bug_of_ours_before_the_first_call_is_an_inconclusive_report(this_rank, monkeypatch):
    monkeypatch.setattr("rankproof.collectives.preflight.open_exchange", None)
    with pytest.raises(rankproof.PreflightError, match="a bug in rankproof") as raised:
        rankproof.preflight()
    assert raised.value.report.verdict == "inconclusive"


def check_twice(this_rank, *group):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), dict(os.environ), threading.active_count()

    before = state()
    for _ in range(2):
        report = rankproof.preflight(*group)
        assert (report.verdict, report.ranks, report.backend) == ("pass", this_rank.size, this_rank.backend)
        assert report.counts.passed >= 30
    assert state() == before


@pytest.mark.on_ranks(3, backend="mpi")
@pytest.mark.slow
def test_an_mpi4py_program_keeps_its_posted_receive_and_may_check_a_subgroup(this_rank):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    waiting = world.irecv()
    check_twice(this_rank)
    world.send("mine", (this_rank.rank + 1) % 3)
    assert waiting.wait() == "mine"
    report = rankproof.preflight(world.Split(this_rank.rank // 2))
    assert (report.verdict, report.ranks) == (("pass", 2) if this_rank.rank < 2 else ("inconclusive", 1))


@pytest.mark.on_ranks(2, backend="gloo")
def test_a_torch_program_keeps_its_group_and_random_state(this_rank):
    import torch

    state = torch.get_rng_state()
    check_twice(this_rank)
    assert torch.equal(torch.get_rng_state(), state)
    torch.distributed.all_reduce(total := torch.ones(1))
    assert total == 2


@pytest.mark.on_ranks(3, backend="mlx-ring")
@pytest.mark.slow
def test_an_mlx_program_keeps_its_group_and_random_state(this_rank):
    import mlx.core as mx

    mx.random.seed(1)
    expected = mx.random.uniform().item()
    mx.random.seed(1)
    assert rankproof.preflight().verdict == "pass"
    assert mx.random.uniform().item() == expected
    assert mx.distributed.all_sum(mx.ones(1)).item() == 3


def test_a_fault_raises_on_every_rank_and_the_group_still_works():
    ran = program(plant("bit", op="all_reduce", rank=1, above=32768), 60)
    assert ran.stdout.count("raised bit-flip (1,) True 2;") == 2, ran


def test_a_hang_ends_the_program_with_its_finding():
    ran = program(plant("hang", op="all_gather", rank=1), 3)
    assert ran.returncode == 1 and "hang: this call did not return" in ran.stderr and "all_gather" in ran.stderr, ran


def test_without_a_group_it_says_what_to_call_first():
    ran = subprocess.run([sys.executable, "-c", "import rankproof; rankproof.preflight()"], capture_output=True)
    assert b"UsageError: this program has no process group yet" in ran.stderr
