"""What mpi4py calls each datatype and function. Imports no MPI, so that scripts can be written without one."""

from rankproof.model.cases import DTYPES, Case

TYPES = {name: f"{name.upper()}_T" for name in DTYPES if "int" in name} | {
    "float16": "FLOAT16_T",
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "bool": "C_BOOL",
    "complex64": "C_FLOAT_COMPLEX",
    "complex128": "C_DOUBLE_COMPLEX",
}
# MPI names each integer twice, and a library may get only one of the two wrong.
C_TYPES = {
    "int8": "SIGNED_CHAR",
    "int16": "SHORT",
    "int32": "INT",
    "int64": "LONG",
    "uint8": "UNSIGNED_CHAR",
    "uint16": "UNSIGNED_SHORT",
    "uint32": "UNSIGNED",
    "uint64": "UNSIGNED_LONG",
}
DATATYPES = frozenset({*TYPES.values(), *C_TYPES.values()})
RUN_LAYOUTS = frozenset({"contiguous", "offset", "unaligned"})
"""Those that need no derived datatype."""
_FUNCTIONS = {
    "all_reduce": "Allreduce",
    "all_gather": "Allgather",
    "reduce_scatter": "Reduce_scatter_block",
    "broadcast": "Bcast",
    "reduce": "Reduce",
    "gather": "Gather",
    "scatter": "Scatter",
    "all_to_all": "Alltoall",
}


def type_name(case: Case) -> str:
    """mpi4py's name for the case's datatype."""
    return (C_TYPES if case.api == "c-type" else TYPES).get(case.dtype, "DATATYPE_NULL")


def function_name(case: Case) -> str:
    """The communicator's method for this case. In send_recv by `send` or `ssend`, it is the sending one."""
    if case.op == "send_recv":
        name = case.api.capitalize() if case.api != "plain" else "Sendrecv_replace" if case.in_place else "Sendrecv"
    elif case.api in ("v", "w"):
        name = "Reduce_scatter" if case.op == "reduce_scatter" else _FUNCTIONS[case.op] + case.api
    else:
        name = _FUNCTIONS[case.op]
    return in_mode(name, case.mode)


def in_mode(name: str, mode: str) -> str:
    """mpi4py's name for a function's non-blocking or persistent form."""
    return name if mode == "blocking" else f"{name}_init" if mode == "persistent" else f"I{name.lower()}"
