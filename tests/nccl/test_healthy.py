"""The nccl back end's own code passes on a strict model of NCCL, and the model is as strict as it claims."""

import pytest
from support.command import rankproof
from support.nccl import on_nccl, run_program

from rankproof.model.cases import DTYPES, OPS

NCCL = ("sweep", "--backend", "nccl")

PROVOKE = """
import os, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", os.environ["STORE"], rank=rank, world_size=3)

def attempt(call, *args):
    try:
        call(*args)
    except Exception as error:
        print(error)

def shorts(count):
    return [torch.zeros(2, dtype=torch.int16, device="cuda") for _ in range(count)]

def total():
    dist.all_reduce(one := torch.ones(1, device="cuda"))
    print("total", one.item())

values = torch.tensor([(3.0, -3.0, 0.0)[rank]], device="cuda")
dist.all_reduce(values, dist.ReduceOp.AVG)
print("cancels exactly:", values.item() == 0)
attempt(dist.all_reduce, torch.ones(1))
attempt(dist.all_reduce, *shorts(1))
total()
attempt(dist.all_to_all, shorts(3), shorts(3))
total()
"""


def test_the_model_refuses_fuses_and_leaves_its_group_open_as_nccl_does():
    assert run_program(PROVOKE, 3)[0].splitlines() == [
        "cancels exactly: False",
        "No backend type associated with device type cpu",
        "Input tensor data type is not supported for NCCL process group: Short",
        "total 3.0",
        "Unconvertible NCCL type Short",
        "total 1.0",
    ]


def check_passes(*flags, timeout=300):
    result = rankproof(*NCCL, *flags, env=on_nccl(), timeout=timeout)
    assert result.status == 0, result
    assert "refused" not in result.stdout, "what NCCL lacks must be known without trying"
    return result.report


def test_every_op_dtype_and_reduction_passes_and_nccls_version_is_recorded():
    flags = ("-n", 3, "--profile", "quick", "--sizes", "0,560", "--pace", "steady", "--repeat", 1)
    report, planned = check_passes(*flags), rankproof(*NCCL, *flags, "--dry-run").report
    assert report["counts"]["passed"] == sum(row["cases"] for row in planned["plan"]) > 300
    assert report["roster"]["software:NCCL"] == {"2.27.5": [[0, 3]]}
    assert list(report["roster"]["device"]) == ["cuda:0", "cuda:1", "cuda:2"]


def test_six_ranks_average_exactly_and_send_to_every_peer_on_three_communicators():
    flags = ("--ops", "all_reduce,send_recv", "--dtypes", "float32,bfloat16", "--reduce", "avg", "--sizes", 4096)
    result = rankproof(*NCCL, "-n", 6, "--pace", "steady", *flags, env=on_nccl(most_communicators=3))
    # For each dtype: an average, five distances, and three kinds of special values.
    assert (result.status, result.report["counts"]["passed"]) == (0, 2 * (1 + 5 + 3)), result


def test_deep_passes_in_every_form_of_the_ops_whose_complex_calls_torch_treats_apart():
    flags = ("--profile", "deep", "--ops", "all_gather,gather", "--dtypes", "complex64", "--sizes", 280)
    assert check_passes(*flags, "--repeat", 1, "--pace", "steady")["counts"]["passed"] > 100


@pytest.mark.slow
def test_deep_passes_in_every_form_with_the_types_that_torch_treats_apart():
    flags = ("-n", 2, "--profile", "deep", "--dtypes", "complex64,int16", "--reduce", "sum,bor", "--sizes", 280)
    assert check_passes(*flags, "--repeat", 1, "--pace", "steady")["counts"]["passed"] > 500


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 6])
@pytest.mark.parametrize("profile", ["quick", "standard", "deep"])
def test_every_profile_passes_whole(profile, ranks):
    report = check_passes("-n", ranks, "--profile", profile, timeout=3600)
    assert {cell["op"] for cell in report["grid"] if cell["passed"]} == set(OPS)
    assert report["counts"]["passed"] > 50 * len(DTYPES)
