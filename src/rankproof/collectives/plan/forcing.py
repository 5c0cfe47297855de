"""The variables that force a library's algorithm, and which cases each one steers."""

import re
from collections.abc import Callable, Iterable

from rankproof.errors import UsageError
from rankproof.model.cases import Case

Variables = tuple[tuple[str, str], ...]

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


def check_forced(variables: Variables) -> None:
    """They may come from a token that a stranger wrote, and would become the ranks' environment."""
    for name, value in variables:
        chooses = _SELECTOR.fullmatch(name) or name in ("NCCL_ALGO", "NCCL_PROTO")
        enables = (name, value) in MPICH_SWITCHES + OPEN_MPI_SWITCHES
        if not (enables or (chooses and re.fullmatch(r"[\w-]{1,64}", value))):
            raise UsageError(f"{name[:60]!r} set to {value[:60]!r} forces no algorithm that rankproof knows")


def steered_op(variables: Iterable[tuple[str, str]]) -> str | None:
    """None if they steer every op."""
    matches = (_SELECTOR.fullmatch(name) for name, _ in variables)
    return next((COLLECTIVES[match[2].lower()][0] for match in matches if match), None)


def reached_by(variables: Iterable[tuple[str, str]]) -> Callable[[Case], bool]:
    """Whether a case runs the algorithm that these force."""
    chosen = dict(variables)
    if chosen.get("NCCL_ALGO", "Ring") != "Ring":
        return lambda case: not case.uneven  # torch makes those of broadcasts and reduces, which have only the ring.
    match = next(filter(None, map(_SELECTOR.fullmatch, chosen)), None)
    if match is None:
        return lambda case: True
    blocks, (op, api) = not match[1], COLLECTIVES[match[2].lower()]
    apis = (api, "c-type") if api == "plain" else (api,)
    return lambda case: case.op == op and case.api in apis and (case.mode == "blocking") == blocks
