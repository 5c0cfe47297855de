"""Checks that every contribution in a distributed job is counted exactly once, in its declared place."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankproof.errors import RankproofError, UsageError
from rankproof.model.report import Counts, Finding, Report
from rankproof.version import __version__

if TYPE_CHECKING:
    from rankproof.aggregate import assemble_shards, reduce_slots, replica_mean
    from rankproof.checkpoints.api import audit, diff, export
    from rankproof.collectives.api import assert_collective, sweep
    from rankproof.collectives.preflight import PreflightError, preflight
    from rankproof.guarding import guard

__all__ = [
    "Counts",
    "Finding",
    "PreflightError",
    "RankproofError",
    "Report",
    "UsageError",
    "__version__",
    "assemble_shards",
    "assert_collective",
    "audit",
    "diff",
    "export",
    "guard",
    "preflight",
    "reduce_slots",
    "replica_mean",
    "sweep",
]

# Loaded on first use, so that each command pays only for its own area.
_HOMES = {
    "PreflightError": "rankproof.collectives.preflight",
    "assemble_shards": "rankproof.aggregate",
    "assert_collective": "rankproof.collectives.api",
    "audit": "rankproof.checkpoints.api",
    "diff": "rankproof.checkpoints.api",
    "export": "rankproof.checkpoints.api",
    "guard": "rankproof.guarding",
    "preflight": "rankproof.collectives.preflight",
    "reduce_slots": "rankproof.aggregate",
    "replica_mean": "rankproof.aggregate",
    "sweep": "rankproof.collectives.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rankproof' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
