"""Runs stand-alone scripts, and anything that starts Open MPI, in a network namespace that has only loopback."""

import shutil
import subprocess
import sys
from functools import cache

from support.command import OPEN_MPI_BIN, needs

ISOLATED = ("unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@cache
def _can_isolate():
    return bool(shutil.which("unshare")) and not subprocess.run([*ISOLATED, "true"], capture_output=True).returncode


def open_mpi():
    """Keywords that make `rankproof` run on Open MPI."""
    needs((OPEN_MPI_BIN / "python").exists(), "the Open MPI environment that `make test` builds")
    needs(_can_isolate(), "network namespaces")
    return {"launcher": ISOLATED, "python": OPEN_MPI_BIN / "python"}


def run_script(script, folder, *, launcher=(), python=sys.executable, env=None):
    path = folder / "finding.py"
    path.write_text(script)
    return subprocess.run([*launcher, python, path], capture_output=True, text=True, timeout=300, env=env)
