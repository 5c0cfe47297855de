"""The GPU's code, on CPU tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.command import rankproof
from support.launchers import sabotage
from torch.utils._python_dispatch import TorchDispatchMode

from rankproof import UsageError
from rankproof.backends.protocol import View
from rankproof.backends.torch import device as torch_device
from rankproof.backends.torch.calls import as_tensor
from rankproof.backends.torch.device import choose_device
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.payload.stream import Segment
from rankproof.collectives.roster import Roster
from rankproof.collectives.run.device import open_memory
from rankproof.model.cases import DTYPES, Case
from rankproof.units import KIB, MIB, spans_of


def segment_of(dtype, start, length, serial=0):
    whole = Payload(Case("all_gather", dtype, MIB), 0, 2).input(serial, 1)
    return Segment(whole.table, whole.windows, start, length)


@given(st.data(), st.sampled_from(["uint8", "bfloat16", "int32", "complex128"]), st.integers(0, 70), st.integers(0, 99))
def test_the_device_writes_what_the_host_would_and_sees_any_flipped_bit(data, dtype, at, serial):
    segment = segment_of(dtype, data.draw(st.integers(0, 140 * KIB)), data.draw(st.integers(1, 3 * MIB)), serial)
    memory = open_memory("cpu")
    memory.reserve(at + segment.length + 8)
    memory.paint(0, at + segment.length + 8, 0xC1)
    memory.write(at, segment)
    assert memory.read(at, segment.length).tobytes() == segment.read().tobytes()
    assert memory.holds(at, segment)
    assert memory.is_painted(0, at, 0xC1) and memory.is_painted(at + segment.length, 8, 0xC1)
    memory.arena[at + segment.length - 1 - data.draw(st.integers(0, segment.length - 1))] ^= 1
    assert not memory.holds(at, segment)


def test_a_strided_copy_moves_only_its_elements():
    memory = open_memory("cpu")
    memory.reserve(64)
    memory.paint(0, 8, 1)
    memory.paint(8, 56, 0)
    memory.copy(View(None, 0, DTYPES["int16"], (4,), (1,)), View(None, 16, DTYPES["int16"], (4,), (2,)))
    assert memory.read(16, 16).tolist() == [1, 1, 0, 0] * 4
    assert not memory.is_painted(8, 56, 0)


def test_a_fill_is_a_few_kernels_whatever_its_size():
    class Count(TorchDispatchMode):
        kernels = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.kernels += not function.is_view
            return function(*args, **(kwargs or {}))

    memory = open_memory("cpu")
    memory.reserve(32 * MIB)
    memory.write(0, segment_of("int32", 0, 4))
    with Count() as count:
        memory.write(0, segment_of("int32", 4, 31 * MIB))
    assert 1 <= count.kernels <= 6


@pytest.mark.slow
def test_gloo_on_tensors_finds_a_planted_bit_and_passes_the_rest():
    flags = ("--sizes", "140,65540", "--dtypes", "int32,bfloat16", "--profile", "quick", "--explain-time", 2)
    result = rankproof("sweep", "--backend", "gloo", "--device", "cpu", *flags, env=sabotage([1], "flip", call=1))
    assert [(each["kind"], each["ranks"]) for each in result.findings] == [("bit-flip", [1])], result
    assert result.report["counts"]["failed"] == 1 and result.report["counts"]["passed"] > 50
    assert list(result.report["roster"]["device"]) == ["cpu"]


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count, **environ):
        chosen = []
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen[-1])
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
        for name, value in environ.items():
            monkeypatch.setenv(name, str(value))

    return pretend


@pytest.mark.parametrize(
    ("backend", "count", "environ", "expected"),
    [
        ("nccl", 8, {"LOCAL_RANK": 5, "LOCAL_WORLD_SIZE": 8}, "cuda:5"),
        ("nccl", 1, {"SLURM_LOCALID": 3}, "cuda:0"),
        ("gloo", 2, {"LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 4}, "cuda:1"),
    ],
)
def test_each_rank_takes_its_own_gpu(gpus, backend, count, environ, expected):
    gpus(count, **environ)
    assert choose_device(backend, "cuda", set_current=True) == expected


@pytest.mark.parametrize(("count", "words"), [(0, "needs a GPU"), (2, "2 GPUs for 4 ranks")])
def test_nccl_without_a_gpu_a_rank_is_refused(gpus, count, words):
    gpus(count, LOCAL_RANK=0, LOCAL_WORLD_SIZE=4)
    with pytest.raises(UsageError, match=words):
        choose_device("nccl", None, set_current=True)


def test_a_slurm_task_with_gpus_of_its_own_is_not_refused(gpus):
    gpus(2, SLURM_LOCALID=3)
    assert choose_device("nccl", None, set_current=True) == "cuda:1"


@pytest.mark.parametrize(("hosts", "refused"), [("aab", True), ("abc", False)])
def test_one_gpu_twice_is_refused_only_within_a_host(hosts, refused):
    held = {host: spans_of(rank for rank, own in enumerate(hosts) if own == host) for host in hosts}
    objection = Roster(3, (), {"host": held, "gpu": {"GPU-0": ((0, 3),)}}).usage_error()
    assert (objection or "").startswith("ranks 0, 1 (a) are on the same GPU") == refused


@pytest.mark.parametrize(
    ("config", "asked", "expected"),
    [
        ("cpu:gloo,cuda:nccl", None, ("nccl", "cuda:1")),
        ("cpu:gloo,cuda:nccl", "cpu", ("gloo", "cpu")),
        ("cpu:gloo,cuda:gloo", None, ("gloo", "host")),
        ("cuda:gloo", None, ("gloo", "cuda:1")),
    ],
)
def test_a_programs_group_is_checked_by_the_library_that_carries_its_tensors(
    gpus, monkeypatch, config, asked, expected
):
    gpus(2)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group=None: config)
    monkeypatch.setattr(torch_device, "programs_gpu", lambda: "cuda:1")
    assert torch_device.adopt_device(asked) == expected


def test_a_group_for_another_kind_of_device_is_refused(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group=None: "xpu:xccl")
    with pytest.raises(UsageError, match="xpu:xccl"):
        torch_device.adopt_device(None)


def test_a_host_buffer_is_not_copied_to_the_programs_default_device():
    arena = np.zeros(8, np.uint8)
    with torch.device("meta"):
        as_tensor(View(arena, 0, DTYPES["uint8"], (8,), (1,))).fill_(7)
    assert arena.tolist() == [7] * 8
