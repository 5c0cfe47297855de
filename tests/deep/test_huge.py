"""Sizes past 2^31 and 2^32 bytes."""

import pytest
from support.command import needs, rankproof
from support.nccl import on_nccl
from support.shim import plant

from rankproof.backends.mlx.capabilities import MlxCapabilities
from rankproof.backends.mpi.capabilities import MpiCapabilities
from rankproof.collectives.options import Options
from rankproof.collectives.plan.huge import huge_trials
from rankproof.jobs.memory import available_memory
from rankproof.model.cases import OPS
from rankproof.model.meaning import round_bytes
from rankproof.units import GIB

BROADCAST = ("sweep", "--profile", "deep", "--ops", "broadcast", "--dtypes", "uint8", "--pace", "steady")


def huge(**options):
    return [trial.case for trial in huge_trials(Options(profile="deep", **options), MpiCapabilities(3))]


def test_each_op_has_a_buffer_just_past_each_limit():
    found = [(case.op, *divmod(round_bytes(case, 3), 2 * GIB)) for case in huge()]
    assert [(op, limit) for op, limit, _ in found] == [(op, limit) for limit in (1, 2) for op in OPS]
    assert all(0 < past < 1024 for _, _, past in found)


def test_sizes_and_max_size_leave_them_out():
    assert huge(sizes=(64,)) == huge(max_size=GIB) == []


@pytest.mark.slow
def test_where_memory_is_short_they_are_counted_as_skipped():
    result = rankproof(*BROADCAST, "--backend", "nccl", env=on_nccl(free_bytes=GIB), timeout=1200)
    assert (result.status, result.report["skipped"]) == (0, 2), result
    assert "2 cases past 2 GiB did not run" in result.stdout


@pytest.mark.slow
def test_a_broadcast_that_loses_its_tail_past_2_gib_is_caught():
    needs(available_memory() > 10 * GIB, "10 GiB of free memory")
    fault = plant("tail", op="broadcast", above=2 * GIB)
    result = rankproof(*BROADCAST, "--backend", "mpi", env=fault, timeout=1200)
    assert (result.status, result.findings[0]["kind"]) == (1, "unwritten"), result
    assert result.findings[0]["count"] > 2 * GIB


@pytest.mark.parametrize("library", [MlxCapabilities("mlx-ring", 2), MpiCapabilities(2, is_mpi_4=False)])
def test_a_library_that_counts_in_32_bits_gets_a_wider_dtype(library):
    cases = [trial.case for trial in huge_trials(Options(profile="deep", ops=("all_reduce",)), library)]
    assert [(case.size // (2 * GIB), case.itemsize) for case in cases] == [(1, 2), (2, 4)]
