"""The aggregation contracts across ranks: each brings its own part, and all get the single-process answer."""

from rankproof.comm.framing import ExchangeError
from rankproof.distributed.api import assemble_shards, reduce_slots, replica_mean

__all__ = ["ExchangeError", "assemble_shards", "reduce_slots", "replica_mean"]
