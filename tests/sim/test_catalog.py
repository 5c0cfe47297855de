"""Every fault of the catalog is caught, named and replayed: in the simulator, and planted beneath real MPI."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest
from support import planted
from support.catalog import ENDS_THE_JOB, RANKS, as_flags, narrow_plan, replay_status
from support.command import BIN, needs
from support.command import rankproof as command

import rankproof
from rankproof.collectives.api import replay
from rankproof.collectives.sim.catalog import CATALOG

KINDS = """unwritten zeroed misplaced stale miscounted wrong-op precision bit-flip overrun input-changed disagreement
    hang crash error unexplained""".split()
RETURNING = [name for name in CATALOG if name not in ENDS_THE_JOB]


def assert_mostly_true(first_kinds):
    wrong = {name: kind for name, kind in first_kinds.items() if kind != CATALOG[name].kind}
    assert len(wrong) <= 0.05 * len(first_kinds), wrong


@cache
def simulated(name):
    return rankproof.sweep(backend="sim", ranks=RANKS, fault=name, **narrow_plan(name))


def test_the_catalog_has_at_least_30_faults_over_every_kind():
    assert len(CATALOG) >= 30
    assert {entry.kind for entry in CATALOG.values()} == set(KINDS)


@pytest.mark.parametrize("name", CATALOG)
def test_a_simulated_fault_is_caught_and_its_token_fails_with_it_and_passes_without(name):
    report = simulated(name)
    assert report.exit_status == 1
    # Ranks that were started differently make no call, so there is none to replay.
    for finding in (finding for finding in report.findings if finding.kind != "disagreement"):
        assert replay_status(finding.replay) == 1
        assert replay_status(finding.replay, with_fault=False) == 0


@pytest.mark.parametrize("name", CATALOG)
def test_a_simulated_fault_is_one_finding_of_its_true_kind(name):
    assert [finding.kind for finding in simulated(name).findings] == [CATALOG[name].kind]


def sweep_beneath_mpi(plans, folder):
    launcher = BIN / "mpiexec.gforker"
    needs(launcher.exists(), "MPICH")
    (folder / "plans").write_text(json.dumps(plans))
    subprocess.run(
        [launcher, "-n", str(RANKS), sys.executable, "-m", "support.planted", folder / "plans", folder / "results"],
        env=os.environ
        | {"PYTHONPATH": planted.python_path()}
        | {"UCX_TLS": "self,sm", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        check=True,
        timeout=3600,
    )
    results = json.loads((folder / "results").read_text())
    assert {name: result for name, result in results.items() if result["status"] != 1} == {}
    replays = {name: result["replays"] for name, result in results.items() if name != "disagreement"}
    assert {name: seen for name, seen in replays.items() if not seen or any(pair != [1, 0] for pair in seen)} == {}
    return {name: result["kinds"][0] for name, result in results.items()}


@pytest.mark.slow
def test_faults_beneath_mpi_are_caught_named_and_replayed(tmp_path):
    assert_mostly_true(sweep_beneath_mpi({name: narrow_plan(name) for name in RETURNING}, tmp_path))


@pytest.mark.parametrize(
    "name", [name if name == "crash" else pytest.param(name, marks=pytest.mark.slow) for name in ENDS_THE_JOB]
)
@pytest.mark.slow
def test_a_fault_that_ends_an_mpi_job_is_named_and_replayed(name):
    timeout = ["--timeout", 3 if CATALOG[name].kind == "hang" else 60]
    flags = ["--backend", "mpi", "-n", RANKS, *as_flags(narrow_plan(name)), *timeout]
    result = command("sweep", *flags, env=planted.beneath_mpi(name))
    assert result.status == 1, result
    assert [finding["kind"] for finding in result.findings] == [CATALOG[name].kind]
    token = result.findings[0]["replay"]
    assert command("replay", token, *timeout, env=planted.beneath_mpi(name)).status == 1
    assert command("replay", token).status == 0


def test_the_wrapper_alone_leaves_mpi_healthy():
    flags = ["--backend", "mpi", "-n", RANKS, "--sizes", "4100", "--dtypes", "float32", "--reduce", "sum,avg"]
    flags += ["--pace", "steady"]
    result = command("sweep", *flags, env=planted.beneath_mpi("stale:above=1MiB"))
    assert result.status == 0, result
    assert result.report["counts"]["unsupported"] == 0


@pytest.mark.slow
def test_with_no_other_flag_95_percent_of_simulated_faults_get_their_true_kind_first():
    first_kinds = {}
    for name in CATALOG:
        result = command("sweep", "--backend", "sim", "--fault", name)
        assert result.status == 1, result
        first_kinds[name] = result.findings[0]["kind"]
        for token in (finding["replay"] for finding in result.findings if finding["kind"] != "disagreement"):
            assert (replay(token).exit_status, replay(token, fault=["none"]).exit_status) == (1, 0), name
    assert_mostly_true(first_kinds)


@pytest.mark.slow
def test_the_quick_profile_names_95_percent_of_the_faults_beneath_mpi(tmp_path):
    # `quick` stops at 1 MiB, just short of one of them.
    plans = {name: {"profile": "quick", "max_size": "2MiB" if name == "mlx-3451" else None} for name in RETURNING}
    assert_mostly_true(sweep_beneath_mpi(plans, tmp_path))
