"""Whether two ranks' sketches or passes are alike, and the groups that this makes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

import numpy as np

from rankproof.gradients.records import Backward, Gradient, Sketch, Vector

T = TypeVar("T")
Stage = Literal["final", "last read", "first read"]
"""The gradient as the optimizer got it, or as it was when the script measured it and then changed it."""


def at_stage(gradient: Gradient, stage: Stage) -> Sketch | None:
    earlier = [] if stage == "final" else [piece for piece in gradient.reads if piece != gradient.final]
    return earlier[-1 if stage == "last read" else 0] if earlier and gradient.final else gradient.final


def norm(vector: Vector) -> float:
    return float(np.linalg.norm(vector))


def gap(first: Sketch | None, second: Sketch | None) -> float:
    """Their distance over the larger's size. A missing gradient is a zero one."""
    if first == second:
        return 0.0
    a, b = (np.zeros(1) if piece is None else piece.vector for piece in (first, second))
    size = max(norm(a), norm(b))
    return norm(a - b) / size if size and math.isfinite(size) else 0.0


def cluster(items: Iterable[T], alike: Callable[[T, T], bool]) -> list[list[T]]:
    groups: list[list[T]] = []
    for item in items:
        home = next((group for group in groups if alike(group[0], item)), None)
        if home is None:
            groups.append([item])
        else:
            home.append(item)
    return groups


def is_finite(piece: Sketch | None) -> bool:
    return piece is None or bool(np.isfinite(piece.vector).all())


def share_a_batch(first: Sequence[Backward], second: Sequence[Backward]) -> bool:
    """As tensor-parallel ranks do: the same inputs, and the same loss from them."""
    return len(first) == len(second) and all(
        a.inputs == b.inputs and (a.loss == b.loss or math.isclose(a.loss or 0, b.loss or 0, rel_tol=1e-6))
        for a, b in zip(first, second, strict=True)
    )
