"""The three contracts across the ranks of a group.

Every rank gathers all the parts and runs the single-process function on them, so all get the same bits. `group` is an
mpi4py communicator, a torch.distributed group, an MLX group or one of our back ends. Every rank in it must make the
same call.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from rankproof import aggregate
from rankproof.aggregate.mean import as_weight
from rankproof.aggregate.shards import read_shards
from rankproof.aggregate.slots import read_rows
from rankproof.aggregate.values import as_list, as_value, as_whole
from rankproof.aggregate.workers import ExpectedWorkers
from rankproof.distributed.sharing import share
from rankproof.errors import UsageError
from rankproof.typechecks import as_flag
from rankproof.units import name_ranks


def reduce_slots(rows: Iterable[Any] | None, group: Any, *, workers: ExpectedWorkers | None = None) -> list[list[Any]]:
    """The sums of every rank's `[slot, worker, value]` rows. A rank with none passes None or []."""

    def prepare() -> tuple[Any, Any]:
        return {"workers": _listed(workers)}, read_rows(() if rows is None else rows)

    settings, parts = share(group, "reduce_slots", prepare)
    return aggregate.reduce_slots([row for part in parts for row in zip(*part, strict=True)], **settings)


def assemble_shards(shards: Iterable[Any] | None, total: int, group: Any, *, strict: bool = False) -> Any:
    """Every rank's `[start, values]` shards, joined. A CoverError numbers the shards in the order of their ranks."""

    def prepare() -> tuple[Any, Any]:
        settings = {"total": as_whole(total, "total"), "strict": as_flag(strict, "strict")}
        return settings, read_shards(() if shards is None else shards)

    settings, parts = share(group, "assemble_shards", prepare)
    return aggregate.assemble_shards([shard for part in parts for shard in part], **settings)


def replica_mean(value: Any, group: Any, *, weight: Any = None) -> Any:
    """The mean of one value per rank, a number or an array. A rank that passes None is left out of the divisor."""

    def prepare() -> tuple[Any, Any]:
        if value is None:
            return {}, None
        return {}, (as_value(value, "the value"), None if weight is None else as_weight(weight, "the weight"))

    _, parts = share(group, "replica_mean", prepare)
    present = [part for part in parts if part is not None]
    unweighted = [rank for rank, part in enumerate(parts) if part is not None and part[1] is None]
    if 0 < len(unweighted) < len(present):
        raise UsageError(f"{name_ranks(unweighted)} gave no weight, although others did")
    return aggregate.replica_mean([part[0] for part in present], None if unweighted else [part[1] for part in present])


def _listed(workers: Any) -> Any:
    """The expected workers in the same order on every rank, which a set of strings does not have."""
    if workers is None:
        return None
    if isinstance(workers, Mapping):
        return {slot: _listed(names) for slot, names in workers.items()}
    return sorted(
        as_list(workers.tolist() if hasattr(workers, "tolist") else workers, "the expected workers"), key=repr
    )
