"""The floors in pyproject.toml are true: rankproof works with exactly the oldest release that each one allows.

What those releases need in turn, such as typer's click, is left to pip, as it is in a user's install.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.checkpoints import SAMPLES, SOUND, read_tensors, sample, truth
from support.command import ROOT, needs, rankproof
from support.guarded import SCRIPTS
from typer.main import get_command

from rankproof.cli import app

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
COMMANDS = get_command(app).commands
TESTED_EXTRAS = {"mpi", "mpich", "torch", "mlx", "jax", "orbax", "remote"}
EXAMPLE = ROOT / "examples" / "training" / "mean_of_means"
JAX_SCATTER_RACE = "https://github.com/jax-ml/jax/issues/40830"


def oldest(requirements, *, unpinned=()):
    """`name==floor` for each requirement that applies to this platform."""
    pins = []
    for requirement in map(Requirement, requirements):
        if requirement.name not in unpinned and (requirement.marker is None or requirement.marker.evaluate()):
            (floor,) = (clause.version for clause in requirement.specifier if clause.operator == ">=")
            pins.append(f"{requirement.name}=={floor}")
    return pins


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def python(self):
        return self.folder / "bin" / "python"

    @property
    def variables(self):
        """No module or launcher may come from the environment that runs the tests."""
        return {"PYTHONPATH": "", "PATH": f"{self.folder / 'bin'}:/usr/bin:/bin"}

    def install(self, *arguments, **variables):
        command = [self.python, "-m", "pip", "install", "--quiet", *arguments]
        subprocess.run(command, check=True, cwd=self.folder, env={**os.environ, **self.variables, **variables})

    def install_oldest(self, *extras, unpinned=()):
        requirements = [*PROJECT["dependencies"], *(requirement for extra in extras for requirement in EXTRAS[extra])]
        self.install(f"{ROOT}[{','.join(extras)}]", *oldest(requirements, unpinned=unpinned))
        return self

    def run(self, *arguments, **options):
        return rankproof(*arguments, python=self.python, env=self.variables, timeout=900, **options)


@pytest.fixture(scope="module")
def new_environment(tmp_path_factory):
    """pytest would keep them for three runs, and the one with torch takes 5 GB."""
    parent = tmp_path_factory.mktemp("environments")

    def create(name):
        subprocess.run([sys.executable, "-m", "venv", parent / name], check=True)
        return Environment(parent / name)

    yield create
    shutil.rmtree(parent)


@pytest.fixture(scope="module")
def oldest_core(new_environment):
    return new_environment("core").install_oldest("mpich", "mlx", "orbax", "remote")


@pytest.fixture(scope="module")
def oldest_mpi4py(new_environment):
    """The `mpi` extra is for a site's own MPI, which mpi4py is compiled against. MPICH's wheel stands in for one."""
    needs(shutil.which("cc"), "a C compiler")
    environment = new_environment("mpi4py")
    # The oldest, since mpi4py 4.0.0 does not compile against MPICH 5.
    environment.install(*oldest(EXTRAS["mpich"], unpinned=("mpi4py",)))
    # A wheel that pip cached from an earlier build would be linked to that run's MPI. Optimising takes many minutes.
    environment.install("--no-cache-dir", *oldest(EXTRAS["mpi"]), CFLAGS="-O0 -g0")
    return environment.install_oldest("mpi")


@pytest.fixture(scope="module")
def oldest_torch(new_environment):
    return new_environment("torch").install_oldest("torch")


@pytest.fixture(scope="module")
def oldest_jax(new_environment):
    """JAX's own floors for these two lie above ours."""
    return new_environment("jax").install_oldest("jax", unpinned=("numpy", "ml_dtypes"))


def test_every_dependency_has_a_floor_and_every_extra_an_environment():
    assert len(oldest(PROJECT["dependencies"])) == len(PROJECT["dependencies"])
    assert EXTRAS.keys() - {"dev"} == TESTED_EXTRAS
    assert all(oldest(EXTRAS[extra]) for extra in TESTED_EXTRAS)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_is_printed(oldest_core, command):
    result = oldest_core.run(*command.split(), "--help", with_json=False)
    assert (result.status, result.stderr) == (0, "") and f"Usage: rankproof {command}" in result.stdout, result


@pytest.mark.slow
@pytest.mark.parametrize("command", [name for name in COMMANDS if any(p.required for p in COMMANDS[name].params)])
def test_a_missing_argument_is_bad_usage(oldest_core, command):
    result = oldest_core.run(command, with_json=False)
    assert result.status == 2 and "Missing argument" in result.stderr, result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "backend"),
    [
        ("oldest_core", "mpi"),
        ("oldest_core", "mlx-ring"),
        ("oldest_mpi4py", "mpi"),
        ("oldest_torch", "gloo"),
        ("oldest_jax", "jax"),
    ],
)
def test_the_quick_sweep_passes(request, environment, backend):
    result = request.getfixturevalue(environment).run("sweep", "--backend", backend, "-n", 2, "--profile", "quick")
    raced = [JAX_SCATTER_RACE in str(finding["details"]) for finding in result.findings]
    if backend == "jax" and raced and all(raced):
        pytest.xfail("the sweep met jax-scatter-race, a bug of JAX's that strikes now and then on a busy machine")
    assert (result.status, result.report["backend"]) == (0, backend), result


@pytest.mark.slow
@pytest.mark.parametrize(("script", "status", "kinds"), [("ok.py", 0, set()), ("bug.py", 1, {"mean-of-means"})])
def test_grad_tells_a_bug_from_its_repair(oldest_torch, script, status, kinds):
    result = oldest_torch.run("grad", "-n", 2, EXAMPLE / script)
    assert result.status == status and {finding["kind"] for finding in result.findings} == kinds, result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kinds"), [((), []), (("weight@5",), ["weights-differ"]), (("nan@5",), ["not-finite"])]
)
def test_guard_tells_a_faulty_job_from_a_healthy_one(oldest_torch, fault, kinds):
    result = oldest_torch.run("guard", "-n", 2, SCRIPTS / "train.py", 12, "ddp", "fp16_hook", *fault)
    assert (result.status, [finding["kind"] for finding in result.findings]) == (len(kinds), kinds), result
    assert {row["strength"] for row in result.report["coverage"]} >= {"exact", "rounding"}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_checkpoint_passes_and_merges_to_its_truth(oldest_core, name, tmp_path):
    result = oldest_core.run("merge", sample(name), tmp_path / "out.safetensors")
    assert result.status == 0, result
    assert read_tensors(tmp_path / "out.safetensors") == truth(name)


@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted((SAMPLES / "broken").iterdir()), ids=lambda folder: folder.name)
def test_a_broken_checkpoint_fails_its_audit(oldest_core, folder):
    result = oldest_core.run("audit", folder)
    assert result.status == 1 and "leftover" in {finding["kind"] for finding in result.findings}, result


@pytest.mark.slow
@pytest.mark.parametrize(("divisor", "status"), [("len(values)", 0), ("(len(values) + 1)", 1)])
def test_a_contract_tells_a_wrong_mean_from_a_right_one(oldest_core, divisor, status, tmp_path):
    (tmp_path / "mine.py").write_text(f"def mean(values): return sum(values) / {divisor} if values else None")
    result = oldest_core.run("contract", "replica-mean", "mine:mean", "--timeout", 60, cwd=tmp_path)
    assert result.status == status and len(result.findings) == status, result


# mlx.launch changed how it reads its command in 0.32.0, so the last release before that is run too.
@pytest.mark.slow
@pytest.mark.parametrize(
    "pins", [oldest(EXTRAS["mlx"]), ["mlx==0.31.2"], []], ids=lambda pins: pins[0] if pins else "current"
)
def test_a_host_file_passes_on_loopback(new_environment, pins, tmp_path):
    environment = new_environment(tmp_path.name)
    environment.install(f"{ROOT}[mlx]", *pins)
    (hosts := tmp_path / "hosts.json").write_text(json.dumps([{"ssh": "127.0.0.1", "ips": ["127.0.0.1"]}] * 2))
    result = environment.run("sweep", "--hostfile", hosts, "--profile", "quick")
    assert (result.status, result.report["backend"]) == (0, "mlx-ring"), result
