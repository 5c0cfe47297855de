"""The environment of the ranks that we start on this machine."""

import os
import re
import socket
import sys
from contextlib import ExitStack

LOOPBACK = "127.0.0.1"

# Left by a one-task srun or the like, these would make each new rank believe that it is that task.
_OUTER_JOB = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MLX_RANK|SLURM_STEP_ID|(PMI|PMIX|OMPI_COMM_WORLD|TORCHELASTIC)_\w+"
    r"|MPI_LOCAL(RANKID|NRANKS)"
)
# The ranks share this machine's cores.
_DEFAULTS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def inherited_variables() -> dict[str, str]:
    """This process's environment, without the variables of the launcher that started it."""
    return _DEFAULTS | {name: value for name, value in os.environ.items() if not _OUTER_JOB.fullmatch(name)}


def leave_job() -> None:
    """Forget the launcher that started this process. A scheduler's job id stays, for the report."""
    for name in filter(_OUTER_JOB.fullmatch, list(os.environ)):
        del os.environ[name]


def torchrun_variables(rank: int, ranks: int, port: int) -> dict[str, str]:
    """The variables that torchrun would set for one rank of a job on loopback."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "rankproof",
    }


def free_ports(count: int) -> list[int]:
    """So many different ports on loopback that were free a moment ago."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
