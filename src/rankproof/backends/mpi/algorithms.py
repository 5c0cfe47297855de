"""The algorithms of MPICH and Open MPI, the variables that force them, and which cases each one steers."""

import json
import re
import sys
from collections.abc import Callable, Sequence

from rankproof.backends.traits import Algorithm, Variables
from rankproof.errors import UsageError
from rankproof.jobs.process import ask_program
from rankproof.model.cases import Case
from rankproof.model.sweep import Library

# MPI's name for each op and form.
COLLECTIVES = {
    "allreduce": ("all_reduce", "plain"),
    "allgather": ("all_gather", "plain"),
    "allgatherv": ("all_gather", "v"),
    "reduce_scatter_block": ("reduce_scatter", "plain"),
    "reduce_scatter": ("reduce_scatter", "v"),
    "bcast": ("broadcast", "plain"),
    "reduce": ("reduce", "plain"),
    "gather": ("gather", "plain"),
    "gatherv": ("gather", "v"),
    "scatter": ("scatter", "plain"),
    "scatterv": ("scatter", "v"),
    "alltoall": ("all_to_all", "plain"),
    "alltoallv": ("all_to_all", "v"),
    "alltoallw": ("all_to_all", "w"),
}
_NAMES = "|".join(COLLECTIVES)
_SELECTOR = re.compile(
    rf"(?:MPIR_CVAR_|OMPI_MCA_coll_tuned_|OMPI_MCA_coll_libnbc_)(i?)({_NAMES})(?:_INTRA)?_ALGORITHM", re.IGNORECASE
)
MPICH_SWITCHES: Variables = (("MPIR_CVAR_DEVICE_COLLECTIVES", "none"),)
OPEN_MPI_SWITCHES: Variables = (("OMPI_MCA_coll_tuned_use_dynamic_rules", "1"), ("OMPI_MCA_coll", "^han"))


class MpiAlgorithms:
    def offered(self) -> list[Algorithm]:
        vendor, variables = _ask_library()
        algorithms = []
        for name, labels in variables.items():
            if match := _SELECTOR.fullmatch(name):
                switches = OPEN_MPI_SWITCHES if name.startswith("OMPI") else MPICH_SWITCHES
                collective, ops = (match[1] + match[2]).lower(), (COLLECTIVES[match[2].lower()][0],)
                algorithms += [
                    Algorithm(f"{collective} {label}", ((name, value),), switches, ops)
                    for value, label in labels.items()
                ]
        if not algorithms:
            raise UsageError(
                f"{vendor} lists no algorithms that --algorithms can force; it knows MPICH's and Open MPI's"
            )
        return algorithms

    def left_out(self) -> list[str]:
        return []

    def is_forcing(self, name: str, value: str) -> bool:
        chooses = _SELECTOR.fullmatch(name) and re.fullmatch(r"[\w-]{1,64}", value)
        return bool(chooses) or (name, value) in MPICH_SWITCHES + OPEN_MPI_SWITCHES

    def reached_by(self, variables: Variables) -> Callable[[Case], bool]:
        match = next(filter(None, map(_SELECTOR.fullmatch, dict(variables))), None)
        if match is None:
            return lambda case: True
        blocks, (op, api) = not match[1], COLLECTIVES[match[2].lower()]
        apis = (api, "c-type") if api == "plain" else (api,)
        return lambda case: case.op == op and case.api in apis and (case.mode == "blocking") == blocks

    def may_fall_back(self, libraries: Sequence[Library]) -> bool:
        return True


def _ask_library() -> tuple[str, dict[str, dict[str, str]]]:
    """The vendor, and for each variable the name of the algorithm that each of its values forces."""
    command = [sys.executable, "-P", "-m", "rankproof.backends.mpi.tool_interface"]
    asked = ask_program(command)
    if asked.returncode:
        reason = (asked.stderr.strip().splitlines() or [f"exit status {asked.returncode}"])[-1]
        raise UsageError(f"--algorithms could not ask the MPI library for its algorithms: {reason}")
    vendor, variables = json.loads(asked.stdout.splitlines()[-1])
    return vendor, variables
