"""The launches that `--algorithms all` makes: one for each algorithm that the library offers."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rankproof.collectives.options import Options
from rankproof.collectives.plan.forcing import MPICH_SWITCHES, OPEN_MPI_SWITCHES, Variables, reached_by, steered_op
from rankproof.errors import UsageError, choose
from rankproof.model.cases import OPS, Case

_GATHERING = ("all_reduce", "all_gather", "reduce_scatter")
# NCCL cannot be asked. PAT needs one GPU per host, and NVLSTree and CollNet several hosts, so none of those runs here.
_NCCL = {
    "Ring": ((*_GATHERING, "broadcast", "reduce"), ("Simple", "LL", "LL128")),
    "Tree": (("all_reduce",), ("Simple", "LL", "LL128")),
    "NVLS": (_GATHERING, ("Simple",)),
}


@dataclass(frozen=True)
class Launch:
    name: str
    choice: Variables
    """What names the algorithm."""
    switches: Variables
    """What makes the library heed the choice."""
    ops: tuple[str, ...]

    @property
    def is_plain(self) -> bool:
        """Whether plain blocking calls reach it."""
        return reached_by(self.choice)(Case(self.ops[0], "int32", 1))


def check_algorithms(options: Options) -> None:
    choose("value of --algorithms", options.algorithms or "", ("all",))
    if options.backend not in ("mpi", "nccl"):
        raise UsageError(f"--algorithms needs the mpi or nccl back end: {options.backend} has no switch to force one")


def list_launches(options: Options) -> list[Launch]:
    """Those for the ops that the options ask for."""
    asked = options.ops or OPS
    offered = _nccl_launches() if options.backend == "nccl" else _mpi_launches()
    launches = (replace(each, ops=tuple(op for op in each.ops if op in asked)) for each in offered)
    return sorted((each for each in launches if each.ops), key=lambda each: OPS.index(each.ops[0]))


def asks_for_ll128() -> bool:
    """Naming LL128 skips NCCL's check that the hardware suits it, and without NVLink it can corrupt data."""
    return os.environ.get("NCCL_PROTO", "").lower() == "ll128"


def _nccl_launches() -> Iterator[Launch]:
    for algorithm, (ops, protocols) in _NCCL.items():
        for protocol in protocols:
            if protocol == "LL128" and not asks_for_ll128():
                continue
            yield Launch(f"{algorithm} {protocol}", (("NCCL_ALGO", algorithm), ("NCCL_PROTO", protocol)), (), ops)


def _mpi_launches() -> Iterator[Launch]:
    command = [sys.executable, "-P", "-m", "rankproof.backends.mpi.algorithms"]
    asked = subprocess.run(command, capture_output=True, text=True, check=False)
    if asked.returncode:
        reason = (asked.stderr.strip().splitlines() or [f"exit status {asked.returncode}"])[-1]
        raise UsageError(f"--algorithms could not ask the MPI library for its algorithms: {reason}")
    vendor, variables = json.loads(asked.stdout.splitlines()[-1])
    steering = {name: op for name in variables if (op := steered_op([(name, "")])) and variables[name]}
    if not steering:
        raise UsageError(f"{vendor} lists no algorithms that --algorithms can force; it knows MPICH's and Open MPI's")
    for name, op in steering.items():
        switches = OPEN_MPI_SWITCHES if name.startswith("OMPI") else MPICH_SWITCHES
        collective = name.lower().removesuffix("_algorithm").removesuffix("_intra")
        for prefix in ("mpir_cvar_", "ompi_mca_coll_tuned_", "ompi_mca_coll_libnbc_"):
            collective = collective.removeprefix(prefix)
        for value, label in variables[name].items():
            yield Launch(f"{collective} {label}", ((name, value),), switches, (op,))
