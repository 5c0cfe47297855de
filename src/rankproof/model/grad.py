"""What `grad` reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rankproof.model.report import Finding, Report, Table
from rankproof.text import some
from rankproof.units import name_ranks

GradKind = Literal[
    "crash", "hang", "collective-mismatch", "collective-layout", "parameter-order", "different-parameters",
    "not-reduced", "microbatch-not-reduced", "replicas-differ", "weights-differ",
    "taken-for-experts",  # Only in stored reports.
    "mean-of-means", "uneven-weights", "dropped-microbatch", "not-zeroed", "finished-rank-counted",
    "not-divided", "divided-twice", "wrong-scale", "loss-scale", "scaled-unevenly", "parameter-scale", "expert-scale",
    "clipped-before-reduction", "clipped-by-local-norm", "clipped-by-wrong-norm", "clipped-unevenly",
    "applied-twice", "gradient-discarded", "passes-differ",
    "gather-without-gradient", "replay-differs", "derivative-differs", "not-finite", "settings-differ",
    "duplicate-samples", "overlapping-samples", "sampler-padding", "uneven-end", "same-order", "evaluation-padding",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class GradFinding(Finding):
    """A fault in a training script. `check` names the check that found it, and `sites` the script's lines."""

    kind: GradKind
    check: str
    step: int | None = None
    ranks: tuple[int, ...] = ()
    parameters: tuple[str, ...] = ()
    sites: tuple[str, ...] = ()
    scale: float | None = None

    @property
    def quotes_output(self) -> bool:
        """A crash's details are the script's traceback."""
        return self.kind == "crash"


@dataclass(frozen=True)
class Check:
    """How one of the checks came out."""

    name: str
    status: Literal["passed", "failed", "warned", "not applied"]
    detail: str


@dataclass(frozen=True, kw_only=True)
class Weight:
    """How much one microbatch's tokens count in one step."""

    step: int
    ranks: tuple[int, ...]
    """More than one where they share a batch."""
    microbatch: int
    tokens: float | None
    share: float
    """The factor on this microbatch's own gradient."""
    weight: float | None
    """A token's weight over the right one."""


@dataclass(frozen=True, kw_only=True)
class Parameter:
    """One parameter's gradient in its worst step.

    It is `scale` times the right one, plus an error of `residual` times its size.
    """

    name: str
    check: str
    step: int
    scale: float
    residual: float


@dataclass(frozen=True, kw_only=True)
class ParameterPlacement:
    """Parameters that the ranks hold in the same way."""

    parameters: tuple[str, ...]
    groups: tuple[tuple[int, ...], ...]
    """Each set of ranks that holds one such parameter."""
    role: str
    """`replicated`, `sharded` or `private`."""
    evidence: str


@dataclass(frozen=True, kw_only=True)
class GradReport(Report):
    """The report of `grad`. `counts` counts checks."""

    script: str
    ranks: int
    steps: int
    checks: tuple[Check, ...] = ()
    weights: tuple[Weight, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    placements: tuple[ParameterPlacement, ...] = ()
    batches: tuple[tuple[int, ...], ...] = ()
    """The sets of ranks that work on one batch, as tensor-parallel ranks and a pipeline's stages do."""


def topology_table(placements: Sequence[ParameterPlacement], batches: Sequence[Sequence[int]]) -> Table:
    rows = [
        (some(placed.parameters, 2), some(list(map(name_ranks, placed.groups)), 2), placed.role, placed.evidence)
        for placed in placements
    ]
    if shared := [name_ranks(ranks) for ranks in batches if len(ranks) > 1]:
        rows.append(("the batch", some(shared, 2), "shared", "the same inputs and loss, or one pipeline"))
    elif placements:
        rows.append(("the batch", "each rank", "private", "no two ranks have the same inputs and loss"))
    return Table("Topology", ("what", "held by", "as", "evidence"), tuple(rows))
