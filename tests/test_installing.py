"""A user's install, in an empty environment outside the checkout."""

import subprocess
import sys

import pytest
from support.command import ROOT, rankproof

pytestmark = pytest.mark.slow


def check_install(folder, requirement, backend):
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    python = folder / "venv" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", requirement], check=True, cwd=folder)
    result = rankproof(
        "sweep", "-n", 2, "--profile", "quick", python=python, env={"PYTHONPATH": "", "PATH": "/usr/bin:/bin"}
    )
    assert (result.status, result.report["backend"]) == (0, backend), result


def test_a_built_wheel_with_mpich_passes(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
    check_install(tmp_path, f"{next(tmp_path.glob('rankproof-*.whl'))}[mpich]", "mpi")


def test_a_git_url_with_mlx_passes(tmp_path):
    # Older releases of pip take a file URL with no host for a path.
    check_install(tmp_path, f"rankproof[mlx] @ git+file://localhost{ROOT}", "mlx-ring")
