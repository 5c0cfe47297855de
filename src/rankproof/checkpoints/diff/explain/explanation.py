"""An explanation of one tensor's difference."""

from dataclasses import dataclass
from typing import Literal

from rankproof.model.diff import DiffKind

SideName = Literal["a", "b"]


@dataclass(frozen=True)
class DiffExplanation:
    """What was shown. The fields are those of a `DiffFinding`."""

    kind: DiffKind
    summary: str
    details: tuple[str, ...] = ()
    side: SideName | None = None
    files: tuple[str, ...] = ()
    other: str = ""
