"""What `audit`, `merge` and `seal` report."""

from dataclasses import dataclass, replace
from typing import Literal

from rankproof.model.report import Finding, Report, Verdict
from rankproof.text import some

ShardKind = Literal[
    "missing", "truncated", "extra-bytes", "lfs-pointer", "unfinished", "metadata", "escape",
    "gap", "overlap", "overrun", "duplicate", "disagreement",
    "zeroed", "bit-flip", "corrupt", "misplaced", "copied", "stale", "leftover",
    "changed", "added", "seal", "non-finite",
    "empty", "flattened", "config", "prefix",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ShardFinding(Finding):
    """Damage to a checkpoint.

    `file` is relative to the checkpoint's folder, and `range` is a box of `tensor`, such as `[8:16, 0:48]`.
    """

    kind: ShardKind
    file: str = ""
    tensor: str = ""
    range: str = ""

    def costing(self, names: list[str], box: str = "") -> "ShardFinding":
        """Add to a finding about a whole file the tensors that it should hold. `box` is its part of the first."""
        lost = f"it should hold {some([names[0] + box, *names[1:]])}"
        return replace(self, tensor=names[0], range=box, details=(lost, *self.details))


@dataclass(frozen=True, kw_only=True)
class AuditedPath:
    """One of several checkpoints that a report is about."""

    path: str
    step: int | None
    verdict: Verdict
    summary: str


@dataclass(frozen=True, kw_only=True)
class AuditReport(Report):
    """The report on a checkpoint. `counts` counts tensors, and as failed also each finding that touches none."""

    path: str
    format: str
    tensors: int
    shards: int
    files: int
    bytes: int
    sealed: bool
    written: str | None = None
    """The file that `merge` or `seal` made."""
    unread: tuple[str, ...] = ()
    """The files whose content was not checked, other than against a seal."""
    checkpoints: tuple[AuditedPath, ...] = ()
    """Each step of a run, and each of several paths. With several, findings name their files by their whole paths."""
    latest_good: str | None = None
    """The newest step that can be resumed from."""
