"""The combinations of a case's fields that mean nothing, whatever the library."""

from rankproof.backends.protocol import Capabilities
from rankproof.model.cases import DTYPES, FLAT_LAYOUTS, PIECED_OPS, ROOTED_OPS, Case


def why_malformed(case: Case, capabilities: Capabilities, *, has_output: bool = True) -> str | None:
    """`has_output` says whether the caller gives this call an output buffer, apart from its input."""
    if case.api not in capabilities.apis(case.op):
        return f"{case.op} has no {case.api} form"
    if case.mode not in capabilities.modes(case.op):
        return f"{case.op} has no {case.mode} mode"
    if case.group is not None and max(case.group) >= capabilities.size:
        return f"there is no rank {max(case.group)}"
    size = case.group_size(capabilities.size)
    if case.root >= (size if case.op in ROOTED_OPS else max(1, size - 1) if case.op == "send_recv" else 1):
        return "the root is outside the group"
    if case.values not in DTYPES[case.dtype].value_sets(case.reduce):
        return f"{case.values} values mean nothing here"
    if case.uneven and not (case.op in PIECED_OPS and case.layouts <= FLAT_LAYOUTS):
        return "only pieces of one dimension can be uneven"
    if case.in_place and case.op == "broadcast":
        return "a broadcast has one buffer anyway"
    if not has_output and case.output_layout != "contiguous":
        return "this call takes no output buffer"
    return None
