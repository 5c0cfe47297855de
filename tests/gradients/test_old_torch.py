"""The ways round what old releases of torch lack, on the installed release with those things taken away."""

from pathlib import Path

import pytest
import torch
from support.command import ROOT
from support.grad_batch import check_all, kinds, passed

from rankproof.errors import UsageError
from rankproof.gradients.api import Options, check_script
from rankproof.interception.releases import require_torch
from rankproof.progress import Progress

SCRIPTS, EXAMPLES = Path(__file__).parent / "scripts", ROOT / "examples" / "training"

AS_TORCH_2_4 = """
import sys, torch, torch.distributed as dist, torch.distributed.fsdp
from rankproof.gradients.watch import losses, old_torch, passes

def store(*args, use_libuv=True, **kwargs):
    assert not use_libuv, "The libuv TCPStore backend does not support initialization with an listen fd"
    return real_store(*args, use_libuv=False, **kwargs)

torch.__version__ = type(torch.__version__)("2.4.1")
real_store, dist.TCPStore = dist.TCPStore, store
torch._C._jit_get_custom_class_schemas = list
del torch._C._autograd.SavedTensor.unpack_hook
losses.describes_outputs = old_torch.describes_outputs = passes.describes_outputs = lambda node: False
sys.modules["torch.distributed._composable.fsdp._fsdp_param_group"] = sys.modules.pop(
    "torch.distributed.fsdp._fully_shard._fsdp_param_group"
)
"""
EXPECT_BFLOAT16 = """
from rankproof.gradients import api

def conclude(options, traces, *args, conclude=api.conclude):
    assert traces[0].backwards[1].eps == torch.finfo(torch.bfloat16).eps
    return conclude(options, traces, *args)

api.conclude = conclude
"""
CORRECT = ("loop.py autocast dropout smooth", "loop.py by-hand unused", "parallel.py join_epochs")


@pytest.fixture(scope="module")
def reports():
    lines = [*CORRECT, "loop.py checkpointed-loss", "mishaps.py reduction"]
    jobs = {line: {"script": SCRIPTS / line.split()[0], "args": line.split()[1:]} for line in lines}
    jobs |= {name: {"script": EXAMPLES / name / "bug.py"} for name in ("mean_of_means", "fsdp_unused")}
    jobs = {key: {**fields, "prepare": AS_TORCH_2_4} for key, fields in jobs.items()}
    jobs["loop.py autocast dropout smooth"]["prepare"] += EXPECT_BFLOAT16
    return check_all(jobs)


@pytest.mark.parametrize("line", CORRECT)
@pytest.mark.slow
def test_a_correct_script_passes_with_its_loss_read(reports, line):
    assert (reports[line]["verdict"], {"collectives", "weights"} <= passed(reports[line])) == ("pass", True)


@pytest.mark.slow
def test_the_replay_allows_for_the_precision_of_the_graph(reports):
    assert "replay" in passed(reports["loop.py autocast dropout smooth"])


@pytest.mark.slow
def test_reading_a_checkpointed_loss_does_not_compute_it_again(reports):
    assert reports["loop.py checkpointed-loss"]["verdict"] == "pass"


@pytest.mark.slow
def test_known_bugs_are_found(reports):
    assert kinds(reports["mean_of_means"]) == ["mean-of-means"]
    assert kinds(reports["fsdp_unused"]) == ["different-parameters"]
    assert "differ in reduction" in reports["mishaps.py reduction"]["summary"]


def test_a_release_that_is_too_old_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.3.1+cu121")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with pytest.raises(UsageError, match=r"torch 2\.4 or later, and this Python has 2\.3\.1\+cu121"):
        check_script(Options(script=__file__), Progress())


@pytest.mark.parametrize("version", ["2.4.0a0+f70bd71a48.nv24.06", "2.10.0", "3.0.0.dev20270101"])
def test_a_vendors_build_or_a_later_release_is_not_refused(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    require_torch()
