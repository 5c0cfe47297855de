"""Reads a loss from its autograd graph: its summands, and the weight that each gives its tokens.

The walk goes down from the root through sums and constant factors. A hook on the node where it stops sees the
gradient that arrives there, which is the weight.
"""

import math
import re
from collections.abc import Callable
from typing import Any, Literal

import torch
from msgspec.structs import replace

from rankproof.gradients.records import Term, Watcher
from rankproof.gradients.watch.blame import Guard
from rankproof.gradients.watch.old_torch import describes_outputs, operand_shape, saved_tensors
from rankproof.gradients.watch.sketch import checksum, eps_of, wide_device
from rankproof.interception.tensors import has_values, is_dense, is_whole, local, tensors_in, unseen

_SAME = frozenset(
    "Neg ToCopy Clone View UnsafeView Reshape ReshapeAlias Squeeze Unsqueeze Alias Expand Transpose Permute T "
    "_ToTorchTensor _FromTorchTensor Redistribute".split()
)
_PASSED_THROUGH = ("_DDPSink", "RegisterPostBackwardFunction")
_MASKS = ("MaskedFill", "Where", "Index", "MaskedSelect", "Slice")
_NONE, _MEAN = 0, 1
_MOST_TERMS = 2048


def _kind(node: Any) -> str:
    """An autograd node's operation, such as `Mul` for `MulBackward0`."""
    return re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])


def _edges(node: Any) -> list[tuple[Any, int]]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _is_scalar(node: Any, output: int) -> bool:
    """Whether a node's output is one number.

    Where torch does not say, it is: the walk starts at scalars, and its steps lead from scalars to scalars.
    """
    return not describes_outputs(node) or math.prod(node._input_metadata[output].shape) == 1


def _passes_through(node: Any) -> bool:
    one_for_one = not describes_outputs(node) or len(node.next_functions) == len(node._input_metadata)
    return _kind(node) in _PASSED_THROUGH and one_for_one


def _is_linear(node: Any) -> bool:
    """Whether a node only reshapes its one input, or scales it by a constant."""
    kind, edges = _kind(node), _edges(node)
    return len(edges) == 1 and (
        kind in _SAME or kind == "Mul" or (kind == "Div" and node.next_functions[0][0] is not None)
    )


def _is_square(node: Any) -> bool:
    """Whether a node's values are squares, or sums of them."""
    while _is_linear(node) or _kind(node) in ("Sum", "Mean"):
        node = _edges(node)[0][0]
    return _kind(node) in ("Pow", "MseLoss") or (_kind(node) == "Mul" and len(set(_edges(node))) == 1)


def _constant(node: Any) -> float | None:
    """The constant that a `Mul` node multiplies by, if it can be read."""
    other = saved_tensors.read(node, "other") if _kind(node) == "Mul" else None
    return None if other is None or not is_whole(other) else float(local(other))


class Loss:
    """The terms of one backward pass's loss. Made before the pass, and read with `close` after it."""

    def __init__(self, roots: tuple[Any, ...], unit: float, guard: Guard) -> None:
        """Weights are given in multiples of `unit`."""
        self._unit, self._guard = unit, guard
        self.eps = 0.0
        self.is_compiled = False
        self._terms: list[Term] = []
        self._handles: list[Any] = []
        self._seen: set[Any] = set()
        roots = tuple(root for root in roots if root.grad_fn is not None)
        self._terms += [Term(op=_kind(root.grad_fn), form="opaque") for root in roots if root.numel() != 1]
        pending = [(root.grad_fn, root.output_nr) for root in reversed(roots) if root.numel() == 1]
        with unseen():
            while pending and len(self._terms) < _MOST_TERMS:
                pending += reversed(self._visit(*pending.pop()))
        if pending:
            self._terms.append(Term(op="many terms", form="opaque"))

    def close(self) -> tuple[Term, ...]:
        """Remove the hooks, and return the terms with the weights that arrived."""
        for handle in self._handles:
            handle.remove()
        self._seen.clear()
        return tuple(self._terms)

    def _visit(self, node: Any, output: int) -> list[tuple[Any, int]]:
        """Add a node as a term, or return the edges to walk on to."""
        if (node, output) in self._seen:
            return []
        self._seen.add((node, output))
        kind, edges = _kind(node), _edges(node)
        if kind == "AccumulateGrad" or not _is_scalar(node, output):
            self._terms.append(Term(op=kind, form="opaque"))
        elif _passes_through(node):
            below, at = node.next_functions[output]
            return [(below, at)] if below is not None else []
        elif hasattr(node, "_saved_reduction"):
            self._add_standard(node, 1.0)
        elif kind == "Add" and (smoothed := _smoothed(node)):
            self._add_standard(*smoothed)
        elif kind in ("Add", "Sub", "Rsub") or _is_linear(node):
            return edges
        elif kind in ("Mean", "Sum") and (shape := operand_shape(node)) is not None:
            below = edges[0][0]
            if _kind(below) in ("Stack", "Cat") and len(below.next_functions) == math.prod(shape):
                return _edges(below)
            if math.prod(shape) == 1 and (not shape or _kind(below) in _SAME):
                return edges[:1]
            if kind == "Sum":
                self._add_elements(*edges[0])
            else:
                self._add_reduced(
                    node, Term(op="mean", form="mean", tokens=math.prod(shape), is_square=_is_square(below)), 1.0
                )
        else:
            self.is_compiled |= kind == "CompiledFunction"
            self._terms.append(Term(op=kind, form="opaque"))
        return []

    def _watch(self, node: Any, output: int, describe: Callable[[Any], Term]) -> None:
        """Add an opaque term, which `describe` replaces when the node's gradient arrives."""
        slot = len(self._terms)
        self._terms.append(Term(op=_kind(node), form="opaque"))

        def arrived(gradients: tuple[Any, ...]) -> None:
            # A term that cannot be read stays opaque.
            with self._guard(Watcher.LOSS), unseen():
                gradient = gradients[output]
                if gradient is not None and has_values(gradient) and is_whole(gradient) and gradient.numel():
                    self.eps = max(self.eps, eps_of(gradient.dtype))
                    self._terms[slot] = describe(local(gradient))

        self._handles.append(node.register_prehook(arrived))

    def _add_reduced(self, node: Any, term: Term, factor: float) -> None:
        """Add a mean or a sum, which is complete but for its mass."""

        def describe(gradient: Any) -> Term:
            mass = float(gradient.abs()) * factor * (term.tokens if term.form == "sum" else 1)
            return replace(term, mass=mass / self._unit)

        self._watch(node, 0, describe)

    def _add_standard(self, node: Any, factor: float) -> None:
        """Add one of torch's own losses, whose tokens follow from its saved arguments."""
        kind, shape = _kind(node), operand_shape(node)
        if shape is None:
            self._terms.append(Term(op=kind, form="opaque"))
            return
        rows: tuple[float, ...] = ()
        if kind.startswith("NllLoss"):
            counts = _counts(node)
            if counts is None:
                self._terms.append(Term(op=kind, form="opaque"))
                return
            tokens = float(counts.sum())
            rows = (shape[0],) if len(shape) > 2 else ()
        elif kind.startswith("Multi"):
            tokens = shape[0] if len(shape) > 1 else 1
        else:
            tokens = math.prod(shape)
            rows = tuple(math.prod(shape[:dims]) for dims in range(1, len(shape)))
        form: Literal["mean", "sum"] = "mean" if node._saved_reduction == _MEAN else "sum"
        term = Term(
            op=kind,
            form=form,
            standard=True,
            tokens=tokens,
            rows=rows,
            target=_target_checksum(node),
            is_square=_is_square(node),
        )
        self._add_reduced(node, term, factor)

    def _add_elements(self, node: Any, output: int) -> None:
        """Add a sum over elements, whose tokens are the elements that receive a gradient."""
        while _is_linear(node) or (_kind(node) in _MASKS and len(_edges(node)) == 1):
            if _kind(_edges(node)[0][0]) == "AccumulateGrad":
                break
            node, output = _edges(node)[0]
        kind, standard = _kind(node), getattr(node, "_saved_reduction", None) == _NONE
        counts = _counts(node) if standard and kind.startswith("NllLoss") else None

        def describe(gradient: Any) -> Term:
            weights = gradient.abs().float()
            if counts is not None:
                weights = weights * (counts.view_as(weights) != 0).to(weights.device)
            used = weights != 0
            tokens, mass = float(used.sum()), float(weights.to(wide_device(weights)).sum(dtype=torch.float64))
            even = float(weights.max()) * tokens <= mass * (1 + 1e-5)
            rows = tuple(float(used.flatten(dims).any(-1).sum()) for dims in range(1, used.dim()))
            form: Literal["sum", "weighted"] = "sum" if even else "weighted"
            op = kind if standard else "sum"
            return Term(op=op, form=form, standard=standard, tokens=tokens, rows=rows, mass=mass / self._unit)

        self._watch(node, output, describe)
        self.is_compiled |= kind == "CompiledFunction"
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            self._count_live_rows(node, output)

    def _count_live_rows(self, node: Any, output: int) -> None:
        """Offer the last term one more count: a fused kernel ignores padding, which then sends no gradient on."""
        slot = len(self._terms) - 1

        def left(sent: tuple[Any, ...], arrived: tuple[Any, ...]) -> None:
            with self._guard(Watcher.LOSS), unseen():
                onward, losses = next(tensors_in(sent), None), arrived[output]
                if onward is None or losses is None or not (is_dense(onward) and is_whole(onward) and losses.numel()):
                    return
                if onward.shape[:-1].numel() == losses.numel():
                    live = local(onward).any(-1).flatten() & (local(losses).flatten() != 0)
                    self._terms[slot] = replace(self._terms[slot], rows=(*self._terms[slot].rows, float(live.sum())))

        self._handles.append(node.register_hook(left))


def _target_checksum(node: Any) -> int | None:
    target = saved_tensors.read(node, "target")
    return None if target is None else checksum(target)


def _counts(node: Any) -> Any:
    """What each target adds to a negative log likelihood's divisor."""
    target, classes = saved_tensors.read(node, "target"), saved_tensors.read(node, "weight")
    if target is None:
        return None
    if not is_whole(target):
        return torch.ones(target.shape, device=target.device)
    # The node gives its signed argument back unsigned.
    ignored = (node._saved_ignore_index + (1 << 63)) % (1 << 64) - (1 << 63)
    target = local(target).long()
    used = target != ignored
    return used if classes is None else (local(classes)[target * used] * used).to(wide_device(used)).double()


def _smoothed(node: Any) -> tuple[Any, float] | None:
    """The likelihood's node and factor, if this sum is label smoothing, which counts as one loss.

    Torch builds it as (1 - e) * nll + e / classes * rest, over one log_softmax.
    """
    edges = _edges(node)
    if len(edges) != 2 or not all(_kind(below) == "Mul" and len(_edges(below)) == 1 for below, _ in edges):
        return None
    likelihood, rest, kept = _edges(edges[0][0])[0][0], edges[1][0], _constant(edges[0][0])
    if not kept or not _kind(likelihood).startswith("NllLoss"):
        return None
    source = _edges(likelihood)[0][0]
    while _kind(source) in _SAME:
        source = _edges(source)[0][0]
    while rest is not source and len(_edges(rest)) == 1:
        rest = _edges(rest)[0][0]
    return (likelihood, 1 / kept) if rest is source else None
