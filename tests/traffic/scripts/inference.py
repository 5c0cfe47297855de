"""Runs the layers of a tensor-parallel and a pipelined model on MLX, and prints a digest of the tokens' outputs.

An argument OP:FAULT plants that fault in rank 1's sockets, just before that op of the fourth token.
"""

import hashlib
import os
import sys

import mlx.core as mx
import numpy as np
from planting import damage_next

WORLD = mx.distributed.init()
RANK, RANKS = WORLD.rank(), WORLD.size()
FAULTS = dict(word.split(":") for word in sys.argv[1:])
mx.random.seed(RANK)


def strike(op, token, array):
    if op in FAULTS and token == 3:
        mx.eval(mx.distributed.all_max(array.sum()))
        if RANK == 1 and FAULTS[op] == "nan":
            return array * mx.nan
        if RANK == 1:
            damage_next(FAULTS[op])
    return array


def forward(token, width, dtype):
    hidden = mx.random.normal((3, width)).astype(dtype)
    hidden = mx.distributed.all_sum(strike("sum", token, hidden))
    hidden = mx.distributed.all_gather(strike("gather", token, hidden.T[1:]))
    if RANK < RANKS - 1:
        hidden = mx.distributed.recv_like(hidden, RANK + 1) + hidden
    if RANK > 0:
        hidden = mx.distributed.send(hidden, RANK - 1)
    return mx.distributed.all_max(hidden)


digest = hashlib.sha1()
mx.distributed.all_sum(mx.ones(1 + RANK))  # It is never evaluated.
for token, (width, dtype) in enumerate(
    ((2, mx.bfloat16), (30_001, mx.float16), (30_001, mx.int32), (9000, mx.float32))
):
    digest.update(np.array(forward(token, width, dtype).astype(mx.float32)).tobytes())
previous = mx.ones(500)
for _ in range(6):
    mx.async_eval(following := mx.distributed.all_sum(previous * 0.3))
    digest.update(repr(previous.sum().item()).encode())
    previous = following
loss, gradient = mx.value_and_grad(lambda x: mx.distributed.all_sum(x * x).sum())(previous)
mx.eval(loss, gradient, batched := mx.vmap(mx.distributed.all_sum)(mx.ones((2, 3))))
digest.update(repr((loss.item(), gradient.tolist(), batched.tolist())).encode())
os.write(1, f"weights mlx {RANK} {digest.hexdigest()}\n".encode())
