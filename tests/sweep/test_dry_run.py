import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import rankproof

from rankproof import UsageError, sweep
from rankproof.backends.catalog import CATALOG
from rankproof.model.cases import OPS, PIECED_OPS, REDUCING_OPS, ROOTED_OPS, Case
from rankproof.model.meaning import delivered_count, flows


@pytest.mark.parametrize("backend", ["mpi", "gloo", "mlx-ring", "sim"])
@pytest.mark.slow_except("sim", "mlx-ring")
def test_the_plan_is_what_the_real_sweep_then_runs(backend):
    flags = (
        "sweep",
        "--backend",
        backend,
        "-n",
        3 if backend in ("mpi", "sim") else 2,
        "--profile",
        "quick",
        "--sizes",
        "48",
    )
    flags += ("--dtypes", "int32,bfloat16,int16,bool,complex64")
    planned, ran = rankproof(*flags, "--dry-run"), rankproof(*flags)
    assert (planned.status, ran.status) == (0, 0), (planned, ran)
    plan = planned.report["plan"]
    for op in OPS:
        passed = sum(cell["passed"] for cell in ran.report["grid"] if cell["op"] == op)
        assert sum(row["cases"] for row in plan if row["op"] == op) == passed, op
    assert sum(row["calls"] for row in plan) == ran.report["calls"]
    assert planned.report["bytes_to_move"] == ran.report["bytes_checked"]
    assert sum(row["cases"] for row in planned.report["left_out"]) == ran.report["counts"]["unsupported"]


def test_every_back_end_is_planned_without_loading_any_framework():
    code = (
        "import sys, rankproof\n"
        f"for name in {[*CATALOG]}:\n"
        "    assert rankproof.sweep(backend=name, ranks=512, profile='quick', dry_run=True).plan\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "mlx", "jax", "mpi4py"}.isdisjoint(loaded)


def test_a_dry_run_exits_with_0_but_is_never_a_pass(tmp_path):
    result = rankproof("sweep", "--backend", "nccl", "-n", 6, "--dry-run")
    assert (result.status, result.report["verdict"], result.report["counts"]["passed"]) == (0, "inconclusive", 0)
    assert result.stdout.splitlines()[-1].startswith("DRY RUN: nothing was run") and "no int16" in result.stdout
    assert not [row for row in result.report["plan"] if row["dtype"] == "int16" or row["reduce"] == "bor"]
    (stored := tmp_path / "plan.json").write_text(json.dumps(result.report))
    assert rankproof("report", stored, "--html", tmp_path / "plan.html").status == 3


def test_memory_follows_the_size_and_a_plan_too_large_for_this_machine_is_still_shown():
    report = sweep(backend="mpi", ranks=1024, ops="all_gather", dtypes="uint8", sizes="1GiB", dry_run=True)
    assert 1025 << 30 < report.memory_per_rank < 1026 << 30


def test_a_host_file_is_planned_for_each_transport_that_its_cabling_allows(tmp_path):
    hosts = [
        {"ssh": f"mac{n}", "ips": ["192.0.2.1"], "rdma": [None if m == n else "en2" for m in range(3)]}
        for n in range(3)
    ]
    (path := tmp_path / "hosts.json").write_text(json.dumps(hosts))
    report = sweep(hostfile=path, profile="quick", dry_run=True)
    assert (report.backend, report.ranks) == ("mlx-jaccl,mlx-jaccl-ring", 3)


def test_inside_a_job_it_plans_for_that_job_unless_told_otherwise(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert [sweep(ranks=n, sizes=4, dry_run=True).ranks for n in (None, 3)] == [16, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "nccl", "ranks": 10**6}, "from 1 to 16,384"),
        ({"backend": "nccl", "device": "cpu"}, "--device cpu is for gloo, not nccl"),
        ({"backend": "gloo", "algorithms": "all"}, "no switch"),
        ({"backend": "mpi", "fault": "bit-flip"}, "add --backend sim"),
    ],
)
def test_it_refuses_what_the_sweep_would(arguments, message):
    with pytest.raises(UsageError, match=message):
        sweep(**arguments, dry_run=True)


@given(st.sampled_from(OPS), st.integers(2, 13), st.integers(0, 40), st.booleans(), st.integers(0, 12))
def test_the_bytes_to_move_are_those_of_all_the_outputs(op, size, count, uneven, root):
    reduction, root = "sum" if op in REDUCING_OPS else None, root % size if op in ROOTED_OPS else 0
    case = Case(op, "uint8", count, reduction, root, uneven=uneven and op in PIECED_OPS)
    assert delivered_count(case, size) == sum(flow.count for rank in range(size) for flow in flows(case, size, rank))
