"""What each c10d operator reads and writes on this rank. A coalesced call counts as one call for each tensor."""

from typing import Any, NamedTuple

from rankproof.interception.operators import OPERATORS, element_splits, reduction_of, root_of
from rankproof.traffic.checks.calls import MESSAGE_ROOT, Buffers, CallForm
from rankproof.traffic.watch.torch.arrays import dtype_name


class CallTensors(NamedTuple):
    form: CallForm
    inputs: Buffers
    outputs: Buffers


def read_call(
    operator: str, arguments: dict[str, Any], place: int, size: int, reduction: str = ""
) -> list[CallTensors]:
    """`reduction` is the call's, if its caller is known to imply one. Old releases of torch do not always tell."""
    op, root = OPERATORS[operator].op, root_of(arguments)
    if op == "barrier":
        return [CallTensors(CallForm(op), (), ())]
    first, second = list(arguments.values())[:2]
    reduction = reduction_of(arguments) or reduction
    match operator:
        case "allreduce_" | "allreduce_coalesced_" | "reduce_":
            gets = root in (None, place)
            return [_sum(op, reduction, root, [(tensor, 1)], [(tensor, 1)] if gets else []) for tensor in first]
        case "_reduce_scatter_base_":
            return [_sum(op, reduction, None, [(second, size)], [(first, 1)])]
        case "reduce_scatter_tensor_coalesced_":
            return [_sum(op, reduction, None, [(b, size)], [(a, 1)]) for a, b in zip(first, second, strict=False)]
        case "reduce_scatter_":
            return [_sum(op, reduction, None, _each(b), [(a, 1)]) for a, b in zip(first, second, strict=False)]
        case "_allgather_base_":
            return [_all_gather(second, [(first, size)])]
        case "allgather_into_tensor_coalesced_":
            return [_all_gather(b, [(a, size)]) for a, b in zip(first, second, strict=False)]
        case "allgather_":
            return [_all_gather(b, _each(a)) for a, b in zip(first, second, strict=False)]
        case "allgather_coalesced_":
            return [_all_gather(b, _each(a)) for a, b in zip(zip(*first, strict=False), second, strict=False)]
        case "gather_":
            outputs = _each(first[0]) if place == root else []
            return [CallTensors(CallForm(op, second[0].nbytes, root=root), _each(second), outputs)]
        case "scatter_":
            inputs = _each(second[0]) if place == root else []
            return [CallTensors(CallForm(op, first[0].nbytes, root=root), inputs, _each(first))]
        case "alltoall_":
            return [CallTensors(CallForm(op), _each(second), _each(first))]
        case "alltoall_base_":
            sent, expected = element_splits(arguments, size)
            return [CallTensors(CallForm(op), _cut(second, sent), _cut(first, expected))]
        case "broadcast_":
            form, is_source = CallForm(op, first[0].nbytes, root=root), place == root
        case _:
            form, is_source = CallForm("send_recv", first[0].nbytes, root=MESSAGE_ROOT), op == "send"
    buffers = [(first[0], 1)]
    return [CallTensors(form, buffers, ()) if is_source else CallTensors(form, (), buffers)]


def _each(tensors: Any) -> Buffers:
    return [(tensor, 1) for tensor in tensors]


def _size(buffers: Buffers) -> int:
    return sum(tensor.nbytes for tensor, _ in buffers)


def _sum(op: str, reduction: str, root: int | None, inputs: Buffers, outputs: Buffers) -> CallTensors:
    return CallTensors(CallForm(op, _size(inputs), dtype_name(inputs[0][0].dtype), reduction, root), inputs, outputs)


def _all_gather(tensor: Any, outputs: Buffers) -> CallTensors:
    return CallTensors(CallForm("all_gather", _size(outputs)), [(tensor, 1)], outputs)


def _cut(tensor: Any, counts: tuple[int, ...]) -> Buffers:
    if len(set(counts)) == 1:
        return [(tensor, len(counts))]
    return _each(tensor.detach().view(-1).split(counts))
