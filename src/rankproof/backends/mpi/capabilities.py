"""Which calls an MPI library can make. Imports no MPI, so that a plan needs none.

Decided here and not by trying: older libraries abort on a pair of datatype and reduction that they lack.
"""

from collections.abc import Collection

from rankproof.backends.mpi.names import DATATYPES, RUN_LAYOUTS, type_name
from rankproof.backends.protocol import as_exchange, why_malformed
from rankproof.model.cases import Case
from rankproof.model.meaning import exceeds_int32

_APIS = {
    "all_reduce": ("c-type",),
    "all_gather": ("v",),
    "reduce_scatter": ("v", "c-type"),
    "reduce": ("c-type",),
    "gather": ("v",),
    "scatter": ("v",),
    "all_to_all": ("v", "w"),
    "send_recv": ("send", "ssend"),
}


class MpiCapabilities:
    def __init__(self, size: int, *, datatypes: Collection[str] = DATATYPES, is_mpi_4: bool = True) -> None:
        """`datatypes` are those that this library has, by mpi4py's names."""
        self.size = size
        self._datatypes, self._is_mpi_4 = datatypes, is_mpi_4

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain", *_APIS.get(op, ()))

    def modes(self, op: str) -> tuple[str, ...]:
        return ("blocking", "non-blocking", "in-flight", "polled", "waited-twice", "persistent")

    def why_unsupported(self, case: Case) -> str | None:
        case = as_exchange(case)
        if type_name(case) not in self._datatypes:
            return "only integers have two names" if case.api == "c-type" else f"no {case.dtype}"
        if case.reduce == "avg":
            return "no avg"
        if case.dtype == "bool" and case.reduce not in (None, "land", "lor", "lxor"):
            return "only logical reductions of bool"
        if not self._is_mpi_4 and _needs_mpi_4(case):
            return "this form came with MPI 4"
        # The v and w forms pass each piece's offset too.
        if not self._is_mpi_4 and (exceeds_int32(case, self.size) if case.api in ("v", "w") else case.count >= 1 << 31):
            return "counts past 2^31 came with MPI 4"
        return why_malformed(case, self, has_output=not case.in_place or case.op == "scatter") or _lacks_form(case)


def _needs_mpi_4(case: Case) -> bool:
    return case.api == "plain" and case.mode != "blocking" if case.op == "send_recv" else case.mode == "persistent"


def _lacks_form(case: Case) -> str | None:
    if case.reduce is not None and not case.layouts <= RUN_LAYOUTS:
        return "MPI's own reductions take no derived datatypes"
    if case.uneven and case.api not in ("v", "w"):
        return "uneven pieces need the v form"
    if case.uneven and case.in_place and case.op == "all_to_all":
        return "all_to_all in place must receive as much as it sends"
    if case.op == "send_recv" and case.api == "plain" and case.mode == "persistent":
        return "Sendrecv has no persistent form"
    if case.op == "send_recv" and case.api != "plain" and case.in_place:
        return "only Sendrecv works in place"
    return None
