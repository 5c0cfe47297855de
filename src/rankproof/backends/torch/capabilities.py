"""Which calls torch.distributed can make over gloo and NCCL. Imports no torch, so that a plan needs none.

All of it is decided here and not by trying. A rank that is refused alone leaves the others waiting, and torch converts
types between `ncclGroupStart` and `ncclGroupEnd`: after a refusal there, later calls return without having run.
"""

from rankproof.backends.protocol import why_malformed
from rankproof.model.cases import DENSE_LAYOUTS, DTYPES, Case

REDUCTIONS = {name: name.upper() for name in ("sum", "max", "min", "avg", "band", "bor", "bxor")} | {"prod": "PRODUCT"}

_APIS = {
    "all_reduce": ("coalesced", "functional", "manager", "mixed-manager", "sparse"),
    "all_gather": ("single", "functional", "manager", "object"),
    "reduce_scatter": ("single", "functional", "manager", "mixed-manager"),
    "all_to_all": ("single", "functional"),
    "broadcast": ("functional", "object"),
    "gather": ("object",),
    "scatter": ("object",),
    "send_recv": ("batch",),
}
# Absent from `ncclDataType` in c10d/NCCLUtils.hpp, and from the types that ProcessGroupGloo dispatches on.
_UNMAPPED_INTEGERS = ("int16", "uint16", "uint32", "uint64")
_TAKE_COMPLEX_PRODUCTS = (("reduce_scatter", "functional"), ("reduce_scatter", "mixed-manager"))


class TorchCapabilities:
    def __init__(self, name: str, size: int, *, on_gpu: bool, reorders_groups: bool = True) -> None:
        """`reorders_groups` says whether this release's `new_group` can keep its ranks in the order given."""
        self.size = size
        self._name, self._on_gpu, self._reorders_groups = name, on_gpu, reorders_groups

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain", *_APIS.get(op, ()))

    def modes(self, op: str) -> tuple[str, ...]:
        return ("blocking", "non-blocking", "in-flight", "waited-twice")

    def works_in_place(self, case: Case) -> bool:
        return case.in_place or (case.op in ("all_reduce", "reduce") and case.api != "functional")

    def why_unsupported(self, case: Case) -> str | None:
        if case.reduce is not None and case.reduce not in REDUCTIONS:
            return "no logical reductions"
        if case.group is not None and not self._reorders_groups and list(case.group) != sorted(case.group):
            return "this torch sorts the ranks of a group"
        has_output = case.api != "functional" and not (self.works_in_place(case) and case.op != "broadcast")
        if (
            reason := why_malformed(case, self, has_output=has_output)
            or _torch_lacks(case)
            or _wrapped_form_lacks(case)
        ):
            return reason
        if case.api == "object":
            return None  # The library sees only bytes.
        return _nccl_lacks(case, self.size) if self._name == "nccl" else _gloo_lacks(case, on_gpu=self._on_gpu)


def first_in_manager(case: Case) -> str:
    """The reduction of the call that comes before this one in a coalescing manager."""
    if case.api == "manager":
        return case.reduce or ""
    return "max" if case.reduce == "sum" else "sum"


def _is_complex(case: Case) -> bool:
    return DTYPES[case.dtype].family == "complex"


def _torch_lacks(case: Case) -> str | None:
    if case.in_place and (case.op != "all_gather" or case.api not in ("plain", "single", "manager")):
        return "only all_gather has a choice of working in place"
    if case.uneven and (case.op in ("gather", "scatter") or (case.api != "plain" and case.op != "all_to_all")):
        return "this call takes only pieces of one size"
    if case.op == "send_recv" and not case.layouts <= DENSE_LAYOUTS:
        return "this call takes only contiguous tensors"
    if case.op == "all_to_all" and case.api == "single" and case.input_layout not in DENSE_LAYOUTS:
        return "this call takes only a contiguous input"
    if case.api == "batch" and case.mode == "non-blocking":
        return "a batch never blocks"
    # Neither library has complex types. torch views them as pairs of reals, but not in these calls.
    if _is_complex(case) and (case.op, case.api) in (("gather", "plain"), ("all_to_all", "functional")):
        return f"no complex {case.op}"
    # A product of such pairs is not the complex one. The calls that do not refuse it are swept.
    if _is_complex(case) and case.reduce == "prod" and (case.op, case.api) not in _TAKE_COMPLEX_PRODUCTS:
        return "no prod of complex numbers"
    return None


def _wrapped_form_lacks(case: Case) -> str | None:
    if case.api in ("sparse", "object") and (case.mode != "blocking" or case.layouts != {"contiguous"}):
        return "this call is given a copy, and blocks"
    if case.api == "sparse" and case.reduce != "sum":
        return "sparse tensors are only summed"
    if case.api == "sparse" and case.values != "whole":
        return "only whole numbers add up exactly in parts"
    if case.api == "mixed-manager" and _is_complex(case) and case.reduce == "sum":
        return "complex numbers have no max to mix with"
    return None


def _gloo_lacks(case: Case, *, on_gpu: bool) -> str | None:
    if case.op == "send_recv":
        return "gloo cannot send CUDA tensors" if on_gpu else None
    if case.dtype in _UNMAPPED_INTEGERS or case.dtype.startswith("float8"):
        return f"{case.dtype} only in send_recv"
    if case.uneven and case.api == "plain" and case.op != "reduce_scatter":
        return "gloo fills only lists of tensors of one size"
    return None


def _nccl_lacks(case: Case, world: int) -> str | None:
    if case.dtype in _UNMAPPED_INTEGERS:
        return f"no {case.dtype}"
    if case.api == "sparse":
        return "no sparse tensors"
    if case.api == "mixed-manager":
        return "torch mixes up a manager's reductions in Python, which says nothing of NCCL"
    if case.reduce in ("band", "bor", "bxor"):
        return "no bitwise reductions"
    if _is_complex(case) and (
        case.op == "reduce_scatter" or (case.op == "all_gather" and case.api in ("functional", "manager"))
    ):
        return f"no complex {case.op}"
    if not case.layouts <= DENSE_LAYOUTS:
        return "this call takes only contiguous tensors"
    if case.op == "send_recv" and case.api == "plain":
        if case.mode != "blocking":
            return "NCCL overlaps a send and a receive only in a batch"
        # Each peer of an unbatched send costs a communicator of hundreds of MiB, for as long as the group lives.
        if case.group is not None or case.root not in (0, world - 2):
            return "unbatched sends go only to the two neighbours"
    return None
