"""One rank of `test_distributed.py`. Rank 1 brings nothing. Usage: rank_program.py BACKEND"""

import math
import pickle
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import rankproof
from rankproof import UsageError, distributed
from rankproof.aggregate import CoverError, WorkerError
from rankproof.backends.catalog import open_backend
from rankproof.jobs.lifeline import hold_lifeline, own_rank

NOISE = np.random.default_rng(0).normal(size=(3, 2000))
ROWS = [
    [[7, "a", 1e16], [2, "a", 10**30], [7, "c", 0.1], [9, "a", NOISE[0]], [3, ("host", 0), Fraction(1, 3)]],
    [],
    [[7, "b", -1e16], [2, "b", 1], [9, "b", NOISE[1].astype(np.float32)], [-(10**20), 0, math.nan], [4, 0, 1j]],
]
SHARDS = [
    [[[2, [0.1, 10**30]]], [], [[0, [np.float32(1), -0.0]], [4, []]]],
    [[[3, NOISE[:1].astype(ml_dtypes.bfloat16)]], [], [[0, NOISE.astype(ml_dtypes.bfloat16)]]],
]


def bits(value):
    if isinstance(value, list):
        return [bits(item) for item in value]
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else pickle.dumps(value)


def check(group, rank):
    joined = ROWS[0] + ROWS[2]
    assert bits(distributed.reduce_slots(ROWS[rank], group)) == bits(rankproof.reduce_slots(joined))
    assert distributed.reduce_slots(None, group) == []
    table = np.array([[5, rank, 0.1 * rank]] * (rank != 1)).reshape(-1, 3)
    assert distributed.reduce_slots(table, group, workers={0, 2}) == [[5, 0.2]]
    with pytest.raises(WorkerError, match="worker 1 is missing from slot 5"):
        distributed.reduce_slots(table, group, workers=range(3))

    for shards in SHARDS:
        whole = rankproof.assemble_shards(shards[0] + shards[2], 4)
        assert len(whole) == 4 and bits(distributed.assemble_shards(shards[rank], 4, group)) == bits(whole)
    assert distributed.assemble_shards(SHARDS[0][rank], 5, group) is None
    with pytest.raises(CoverError, match=r"gap at \[4:5\]"):
        distributed.assemble_shards(SHARDS[0][rank], 5, group, strict=True)

    assert distributed.replica_mean([1e308, None, 1e308][rank], group) == 1e308
    assert distributed.replica_mean([0, None, 1][rank], group) == 0.5
    assert distributed.replica_mean(None, group) is None
    mean = distributed.replica_mean(None if rank == 1 else NOISE[rank], group, weight=[3, None, 7][rank])
    assert bits(mean) == bits(rankproof.replica_mean(NOISE[::2], [3, 7]))

    with pytest.raises(UsageError, match="rank 2: the value must be a number"):
        distributed.replica_mean([1, 1, "one"][rank], group)
    with pytest.raises(UsageError, match="rank 0 gave no weight"):
        distributed.replica_mean(1, group, weight=rank or None)
    with pytest.raises(UsageError, match="total is 0 on rank 0, but 1 on rank 1"):
        distributed.assemble_shards(None, rank, group)
    with pytest.raises(UsageError, match="rank 0 called reduce_slots, but rank 1 called replica_mean"):
        (distributed.replica_mean if rank else distributed.reduce_slots)(None, group)


def main(name):
    lifeline, rank = hold_lifeline(), own_rank()
    backend = open_backend(name, 300)
    check(backend, rank)
    pair = None
    if name == "mpi":
        from mpi4py import MPI

        world, value = MPI.COMM_WORLD, np.array([rank], np.float32)
        pair = world.Split(rank % 2)
    elif name == "gloo":
        import torch
        import torch.distributed as dist

        world, value = dist.group.WORLD, torch.tensor([rank], dtype=torch.bfloat16, requires_grad=True)
        pair = dist.new_group([0, 2])
    elif name == "jax":
        import jax.numpy as jnp

        world, value = backend, jnp.array([rank], jnp.bfloat16)
    else:
        import mlx.core as mx

        world, value = mx.distributed.init(), mx.array([rank], mx.bfloat16)
    check(world, rank)
    assert distributed.replica_mean(value, world).tolist() == [1]
    if pair is not None and rank != 1:
        assert distributed.replica_mean(rank**2, pair) == 2
    distributed.replica_mean(None, world)
    backend.close()
    lifeline.send("passed")


if __name__ == "__main__":
    main(sys.argv[1])
