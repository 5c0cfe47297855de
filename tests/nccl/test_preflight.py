"""`preflight` and the distributed contracts inside a GPU program, in each way that one may start its group."""

import re

import pytest
from support.command import ROOT
from support.nccl import run_program

# Each way makes a default group of its own, since starting a process takes far longer.
PROGRAM = """
import os, sys, torch, torch.distributed as dist, rankproof
from rankproof.backends.gathering import open_gatherer
import numpy as np

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
for way in sys.argv[1:]:
    torch.cuda.set_device(rank if way in ("named", "unnamed") else 0)
    keywords = {"device_id": torch.device("cuda", rank)} if way == "bound" else {}
    name = None if way == "unnamed" else "nccl"
    dist.init_process_group(name, f"{os.environ['STORE']}-{way}", rank=rank, world_size=size, **keywords)
    try:
        report = rankproof.preflight()
        gathered = open_gatherer(dist.group.WORLD).all_gather(np.array([rank], np.uint8))
        print(way, report.verdict, report.backend, len(report.roster["device"]), gathered.tolist() == [*range(size)])
    except rankproof.UsageError as error:
        print(way, error)
    dist.destroy_process_group()
"""


@pytest.mark.slow_except("2")
@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_it_checks_nccl_on_the_programs_gpu_or_says_to_choose_one(ranks):
    ways = ("unnamed", "bound") if ranks == 2 else ("named", "unnamed", "bound")  # The manual's example is "named".
    for printed in run_program(PROGRAM, ranks, *ways, "forgotten"):
        *passes, refusal = printed.splitlines()
        assert passes == [f"{way} pass nccl {ranks} True" for way in ways]
        assert "are on the same GPU" in refusal and "torch.cuda.set_device" in refusal


def test_the_manuals_example_passes_though_nccl_takes_longer_to_connect_than_a_call_may():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/in-your-job.md").read_text(), re.DOTALL)[1]
    start = 'init_process_group("nccl", os.environ["STORE"], rank=int(os.environ["RANK"]), world_size=2)'
    example = example.replace('init_process_group("nccl")', start)
    example = example.replace(
        "rankproof.preflight()", "print(rankproof.preflight(timeout=1, start_timeout=100).verdict)"
    )
    assert run_program(example, 2, connect_seconds=1.5) == ["pass\n"] * 2
