"""Every back end's layouts, call forms and groups, on real ranks: by the sweep's calls, and by the scripts' own."""

import os
import subprocess
import sys
from functools import cache

import msgspec
import pytest
from support.command import BIN, ROOT, rankproof
from support.scripts import open_mpi, run_script

from rankproof.backends.catalog import CATALOG
from rankproof.collectives.evidence import Trial
from rankproof.collectives.scripts.program import write_script
from rankproof.collectives.tokens import Replay, encode
from rankproof.jobs.environment import free_ports
from rankproof.model.cases import Case
from rankproof.model.sweep import Library

SAMPLES = {"mpi": (3, 200), "mlx-ring": (3, 100), "gloo": (2, 100), "jax": (2, 25)}
LOOPBACK = {"UCX_TLS": "self,sm", "GLOO_SOCKET_IFNAME": "lo", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}


@cache
def sample(backend):
    ranks, how_many = SAMPLES[backend]
    command = [sys.executable, "-P", ROOT / "tests/support/sample_plan.py", backend, str(ranks), str(how_many)]
    printed = subprocess.run(command, capture_output=True, check=True, env=os.environ | LOOPBACK).stdout
    library, cases = msgspec.json.decode(printed.splitlines()[-1], type=tuple[Library, list[Case]])
    return library, Replay(backend, ranks, tuple(Trial(case, 2, 0, 6 * at) for at, case in enumerate(cases)))


@pytest.mark.parametrize("backend", SAMPLES)
@pytest.mark.slow_except("mpi")
def test_a_healthy_library_passes_in_every_form(backend):
    _, replay = sample(backend)
    result = rankproof("replay", encode(replay))
    assert result.status == 0, result
    assert result.report["counts"]["passed"] > 0.9 * len(replay.trials)


@pytest.mark.parametrize("backend", SAMPLES)
@pytest.mark.slow_except("mpi")
def test_a_script_of_every_form_exits_with_0_on_a_healthy_library(backend, tmp_path):
    library, replay = sample(backend)
    script = write_script("", replay, library, CATALOG[backend].dialect, {})
    ran = run_script(script, tmp_path, env=os.environ | LOOPBACK)
    assert (ran.returncode, ran.stdout.count(": right")) == (0, replay.ranks), ran.stdout + ran.stderr


@pytest.mark.slow
def test_mlx_passes_over_open_mpi_with_its_subgroups():
    flags = ("--profile", "deep", "--ops", "send_recv", "--dtypes", "bfloat16", "--sizes", "70")
    result = rankproof("sweep", "--backend", "mlx-mpi", "-n", 3, *flags, **open_mpi())
    assert result.status == 0, result


@pytest.mark.slow
def test_jax_joins_a_job_that_another_launcher_started():
    flags = ("--backend", "jax", "--profile", "quick", "--dtypes", "int64", "--reduce", "sum", "--sizes", "0,24")
    env = LOOPBACK | {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_ports(1)[0]}"}
    result = rankproof("sweep", *flags, launcher=(BIN / "mpiexec.gforker", "-n", 2), env=env)
    assert (result.status, result.report["ranks"]) == (0, 2), result
    ran = {cell["op"] for cell in result.report["grid"] if cell["passed"]}
    assert ran == {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"}


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["quick", "standard"])
@pytest.mark.parametrize("backend", ["jax", "mlx-mpi"])
def test_the_plain_profiles_pass(backend, profile):
    where = open_mpi() if backend == "mlx-mpi" else {}
    result = rankproof("sweep", "--backend", backend, "--profile", profile, timeout=3600, **where)
    assert result.status == 0, result
