"""Reference implementations of the three aggregation contracts. They are exact, and need only numpy."""

from rankproof.aggregate.cover import Box, Cover, Overlap, Overrun, check_cover
from rankproof.aggregate.mean import replica_mean
from rankproof.aggregate.shards import CoverError, assemble_shards
from rankproof.aggregate.slots import reduce_slot_arrays, reduce_slots
from rankproof.aggregate.workers import WorkerError

__all__ = [
    "Box",
    "Cover",
    "CoverError",
    "Overlap",
    "Overrun",
    "WorkerError",
    "assemble_shards",
    "check_cover",
    "reduce_slot_arrays",
    "reduce_slots",
    "replica_mean",
]
