"""Which collectives JAX has. Imports no JAX, so that a plan needs none."""

from rankproof.backends.protocol import as_exchange, why_malformed
from rankproof.model.cases import Case

ALL_REDUCE = {"sum": "psum", "max": "pmax", "min": "pmin", "avg": "pmean"}

_OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")


class JaxCapabilities:
    def __init__(self, size: int) -> None:
        self.size = size

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain", "stacked") if op in ("all_gather", "reduce_scatter", "all_to_all") else ("plain",)

    def modes(self, op: str) -> tuple[str, ...]:
        return ("blocking", "in-flight", "lazy-batch")

    def why_unsupported(self, case: Case) -> str | None:
        case = as_exchange(case)
        if case.op not in _OPS:
            return f"no {case.op}"
        if case.reduce not in (None, "sum") and (case.op != "all_reduce" or case.reduce not in ALL_REDUCE):
            return f"no {case.reduce}"
        if case.dtype == "bool" and case.reduce == "sum":
            return "a sum of bool is an integer"
        if case.values == "subnormal":
            return "XLA flushes subnormals to zero, as JAX documents"
        if case.input_layout not in ("contiguous", "transposed", "3d"):
            return "JAX arrays have no offsets or strides"
        if not case.count and case.op in ("all_gather", "reduce_scatter"):
            return "XLA gathers and scatters no empty arrays"
        if case.overwrites_input:
            return "JAX's arrays cannot be overwritten"
        if case.uneven:
            return "no uneven pieces"
        if case.in_place and (case.op in ("all_gather", "reduce_scatter") or case.input_layout == "transposed"):
            return "only an input of the result's shape can be donated"
        return why_malformed(case, self, has_output=False)
