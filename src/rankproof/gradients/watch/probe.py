"""The derivative check's side in a rank: holds the weights still, moves them as planned, and measures slopes.

The optimizer steps as usual, and its result is then overwritten. So the framework spreads our values as it would any
update. A parameter's direction is its first gradient that is not zero, which is the same on every replica.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rankproof.gradients.records import Slope
from rankproof.gradients.reruns import Move
from rankproof.gradients.watch.registry import WatchedTensor
from rankproof.gradients.watch.sketch import wide_device
from rankproof.interception.tensors import is_dtensor, local, unseen

# A flat tensor stands for many parameters, so its pieces are moved separately.
_PIECES_OF_FLAT = 4
_CHUNK = 1 << 18
# A matrix that starts as zeros, as LoRA's second does, would keep every gradient before it zero. It gets this size.
_WOKEN_SIZE = 0.02


@dataclass(frozen=True)
class _FirstValues:
    weights: Any
    direction: Any
    pieces: int


class WeightMover:
    """Keeps each parameter's first value and direction, and sets its value after every step."""

    def __init__(self, rank: int, moves: Sequence[Move]) -> None:
        self._moves = {(move.name, move.step): move.sizes for move in moves if move.rank == rank}
        self._starts: dict[WatchedTensor, _FirstValues] = {}

    def measure(self, watched: WatchedTensor, factor: float) -> tuple[Slope, ...]:
        """The slopes of the gradient that the optimizer is about to use, times `factor`."""
        gradient = _placed_gradient(watched.tensor)
        with unseen():
            if watched not in self._starts:
                weights = local(watched.tensor).detach().clone()
                if weights.dim() > 1 and gradient is not None and not weights.any():
                    weights = -_WOKEN_SIZE * gradient.sgn().to(weights.dtype)
                is_flat = weights.dim() == 1 and not watched.local
                self._starts[watched] = _FirstValues(
                    weights, torch.zeros_like(weights), _PIECES_OF_FLAT if is_flat else 1
                )
            start = self._starts[watched]
            if gradient is None:
                gradient, factor = start.direction, 0.0
            slopes = []
            for own, direction, weights in zip(
                *(_cut(whole, start) for whole in (gradient, start.direction, start.weights)), strict=True
            ):
                slope = Slope(
                    product=_dot(own, direction) * factor,
                    gradient=_dot(own, own) * factor**2,
                    direction=_dot(direction, direction),
                    weights=_dot(weights, weights),
                    elements=weights.numel(),
                )
                slopes.append(slope)
                if not slope.direction and math.isfinite(slope.gradient):
                    direction.copy_(own).mul_(factor)
            return tuple(slopes)

    def place(self, watched: WatchedTensor) -> None:
        """Give a parameter its value for the next step."""
        start = self._starts[watched]
        with unseen():
            weights = local(watched.tensor).detach().copy_(start.weights)
            if sizes := self._moves.get((watched.name, watched.updates + 1)):
                for piece, direction, size in zip(
                    _cut(weights, start), _cut(start.direction, start), sizes, strict=True
                ):
                    piece.add_(direction.to(piece.dtype), alpha=size)


def _placed_gradient(parameter: Any) -> Any:
    """This rank's part of a gradient, dense, and cut as the parameter is."""
    gradient = parameter.grad
    if gradient is None:
        return None
    with torch.no_grad():
        if is_dtensor(gradient) and gradient.placements != parameter.placements:
            gradient = gradient.redistribute(placements=parameter.placements)
        return local(gradient).detach().to_dense()


def _cut(tensor: Any, start: _FirstValues) -> Sequence[Any]:
    return tensor.tensor_split(start.pieces) if start.pieces > 1 else (tensor,)


def _dot(first: Any, second: Any) -> float:
    """A real inner product in float64, a few MiB at a time."""
    device, wide = wide_device(first), torch.complex128 if first.is_complex() else torch.float64
    chunks = zip(first.flatten().split(_CHUNK), second.flatten().split(_CHUNK), strict=True)
    return float(sum(torch.vdot(a.to(device).to(wide), b.to(device).to(wide)).real for a, b in chunks))
