"""Which calls mlx.distributed can make over each transport. Imports no MLX, so that a plan needs none."""

from rankproof.backends.protocol import as_exchange, why_malformed
from rankproof.model.cases import Case
from rankproof.model.meaning import exceeds_int32

ALL_REDUCE = {"sum": "all_sum", "max": "all_max", "min": "all_min"}

_TRANSFORMS = {"all_reduce": ("compile", "vmap", "jvp"), "all_gather": ("compile", "vmap", "jvp")}
_MISSING_DTYPES = ("complex128", "float8_e4m3fn", "float8_e5m2")


class MlxCapabilities:
    def __init__(self, name: str, size: int) -> None:
        self.size = size
        self._name = name
        self._splits = name == "mlx-mpi"

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain", *_TRANSFORMS.get(op, ()))

    def modes(self, op: str) -> tuple[str, ...]:
        modes = ("blocking", "non-blocking", "own-stream")
        # Sends and receives in one batch could be evaluated in an order that deadlocks.
        return modes if op == "send_recv" else (*modes, "lazy-batch")

    def why_unsupported(self, case: Case) -> str | None:
        case = as_exchange(case)
        if case.group is not None and not self._splits and (case.op != "send_recv" or len(case.group) != 2):
            return "no subgroups"
        scatters = case.op == "reduce_scatter" and "jaccl" in self._name
        if case.op not in ("all_reduce", "all_gather", "send_recv") and not scatters:
            return f"no {case.op}"
        if case.dtype in _MISSING_DTYPES:
            return f"no {case.dtype}"
        if case.reduce not in (None, "sum") and (case.op != "all_reduce" or case.reduce not in ALL_REDUCE):
            return f"no {case.reduce}"
        if case.dtype == "bool" and case.reduce and self._name == "mlx-mpi":
            return "MPI has no arithmetic on bool"
        step = case.root + 1 if case.group is None else (case.group[1] - case.group[0]) % self.size
        if case.op == "send_recv" and self._name.endswith("ring") and step not in (1, self.size - 1):
            return "a ring reaches only its neighbours"
        if exceeds_int32(case, self.size):
            return "an axis has fewer than 2^31 elements"
        if case.overwrites_input:
            return "MLX's arrays cannot be overwritten"
        if case.uneven:
            return "no uneven pieces"
        if case.in_place and (case.op != "all_reduce" or case.api != "plain"):
            return "only all_reduce reuses a donated input"
        return why_malformed(case, self, has_output=False)
