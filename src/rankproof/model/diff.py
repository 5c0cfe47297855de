"""What `diff` reports."""

from dataclasses import dataclass
from typing import Literal

from rankproof.model.report import Finding, Report

DiffKind = Literal[
    "damaged", "unexplained", "zeroed", "stale", "one-part", "repeated", "reordered", "wrong-axis",
    "exchanged", "misplaced", "shape", "transposed", "reshaped", "resized", "only-in-a", "only-in-b",
    "dtype", "renamed", "cast", "audit",
]  # fmt: skip
"""In the order in which a report lists them: wrong values first, and last the right ones in another form.

`audit` is only ever a warning.
"""


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """Where and by how much the values of two tensors of one shape differ. Places are indices of the tensor."""

    differing: int
    elements: int
    range: str
    """The smallest box that holds every differing element, such as `[8:16, 0:48]`."""
    first: tuple[int, ...]
    non_finite: int
    """Differing elements that are NaN or infinite on either side. The fields below leave them out."""
    largest: float | None = None
    """The largest absolute difference."""
    largest_at: tuple[int, ...] | None = None
    relative: float | None = None
    """The norm of the difference over the norm of A, both taken over the differing elements."""


@dataclass(frozen=True, kw_only=True)
class DiffFinding(Finding):
    """A tensor that is not the same in A and B, or damage to either."""

    kind: DiffKind
    tensor: str = ""
    other: str = ""
    """The tensor's name in B if it was renamed; the tensor of A that it equals if it was exchanged or misplaced."""
    side: Literal["a", "b"] | None = None
    """The side that is damaged, zeroed, stale or repeated, or that alone has the tensor."""
    files: tuple[str, ...] = ()
    """The files that hold the damage, or the part that the finding is about."""
    dtype_a: str | None = None
    dtype_b: str | None = None
    shape_a: tuple[int, ...] | None = None
    shape_b: tuple[int, ...] | None = None
    deviation: Deviation | None = None


@dataclass(frozen=True, kw_only=True)
class DiffSide:
    """One of the two checkpoints. `tensors` and `bytes` count what was selected."""

    path: str
    format: str
    tensors: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class DiffReport(Report):
    """The comparison of two checkpoints. `counts` counts tensors; those that could not be compared are unsupported."""

    a: DiffSide
    b: DiffSide
    allow_cast: bool
