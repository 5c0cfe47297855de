"""Each launcher's command line, and faults that strike one rank under any of them."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from support.command import BIN, OPEN_MPI_BIN, ROOT, needs

LAUNCHERS = ("gforker", "hydra", "open-mpi", "torchrun", "mlx.launch")
QUIET_MPI = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "UCX_TLS": "self,sm", "OMPI_MCA_mpi_yield_when_idle": "1"}
_NEVER_AGAIN = 10**9


@cache
def can_make_namespaces():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


def isolated():
    """A prefix that runs a command with loopback alone, because most launchers listen on every interface."""
    needs(can_make_namespaces(), "network namespaces (root, util-linux and iproute2)")
    return ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def under(launcher, ranks, *flags, env=None):
    """The keyword arguments that make `rankproof(...)` or `Running(...)` a job of this launcher."""
    python = sys.executable
    if launcher == "gforker":
        prefix = [BIN / "mpiexec.gforker", *flags, "-n", ranks]
    elif launcher == "hydra":
        prefix = [*isolated(), BIN / "mpiexec.hydra", *flags, "-n", ranks]
    elif launcher == "open-mpi":
        needs(OPEN_MPI_BIN.exists(), "the Open MPI environment that `make test` builds")
        lenient = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        prefix, python = [*isolated(), OPEN_MPI_BIN / "mpiexec", *lenient, *flags, "-n", ranks], OPEN_MPI_BIN / "python"
    elif launcher == "torchrun":
        prefix, python = [*isolated(), BIN / "torchrun", "--master-addr=127.0.0.1", "--nproc-per-node", ranks], None
    else:
        prefix = [*isolated(), BIN / "mlx.launch", "--backend", "ring", "--hosts", "127.0.0.1", "-n", ranks, "--"]
    return {"launcher": prefix, "python": python, "env": {**QUIET_MPI, "GLOO_SOCKET_IFNAME": "lo", **(env or {})}}


def sabotage(ranks, act, call=5, every=_NEVER_AGAIN, then=None):
    """The environment in which these ranks act at their `call`th call: flip, hang, raise, or a signal's name."""
    acts = [(act, call, every), *([(*then, _NEVER_AGAIN)] if then else [])]
    path = os.pathsep.join(map(str, (Path(__file__).with_name("saboteur"), ROOT / "src")))
    return {"PYTHONPATH": path, "SABOTAGE": json.dumps({"ranks": list(ranks), "acts": acts})}


@contextmanager
def by_hand(ranks, size):
    """The `launcher` and `env` of each of these ranks of a torch job, two to a host.

    They share a network namespace, because rank 0's store listens on every interface.
    """
    job = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "lo"}
    holding = [*isolated(), "sh", "-c", "echo; read _"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        prefix = ["nsenter", "--target", str(holder.pid), "--net"]
        own = ({"RANK": str(rank), "LOCAL_RANK": str(rank), "RANKPROOF_HOST": f"node{rank // 2}"} for rank in ranks)
        yield [{"launcher": prefix, "env": job | mine} for mine in own]
