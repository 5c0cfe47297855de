"""Makes every kind of call on three ranks. With the argument `faults`, rank 1 then has one fault after another.

Each fault is in a function of its own, so that a finding's line tells which it is.
"""

import sys
import time

import torch
import torch.distributed as dist
from planting import damage_next
from torch.distributed import _functional_collectives as functional

dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
PAIR = dist.new_group([1, 2])
torch.manual_seed(RANK)


def values(*shape, dtype=torch.float32):
    return (torch.randn(*shape) * 20).to(dtype)


def every_op(length, dtype):
    def new(pieces=1):
        return values(pieces * length + 1, dtype=dtype)[1:]  # Not aligned.

    def several():
        return [new() for _ in range(RANKS)]

    dist.all_reduce(new())
    dist.all_reduce(new(), dist.ReduceOp.MAX)
    dist.reduce(new(), 1)
    dist.reduce_scatter_single(new(), new(RANKS))
    dist.reduce_scatter(new(), several())
    dist.all_gather_single(new(RANKS), new())
    dist.all_gather(several(), new(), async_op=True).wait()
    dist.broadcast(new(), 2)
    dist.gather(new(), several() if RANK == 1 else None, 1)
    dist.scatter(new(), several() if RANK == 2 else None, 2)
    dist.all_to_all_single(new(RANKS), new(RANKS))
    dist.all_to_all_single(new(RANKS * RANK), new(3), [RANK * length] * RANKS, [0, length, 2 * length])
    ring = [dist.P2POp(dist.isend, new(), (RANK + 1) % RANKS), dist.P2POp(dist.irecv, new(), (RANK - 1) % RANKS)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()


def other_ways():
    dist.all_reduce(values(2000), dist.ReduceOp.AVG, async_op=True).get_future().then(
        lambda done: done.value()[0].neg_()
    ).wait()
    work = dist.all_reduce(polled := values(2000), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    polled.zero_()
    for result in functional.all_reduce_coalesced([values(5), values(20_000)], "sum", dist.group.WORLD):
        result.add_(1)
    with torch.inference_mode(), torch.autocast("cpu"):
        dist.all_reduce(values(50_000))
    dist.all_reduce(values(4, 9, 30, 30).to(memory_format=torch.channels_last))
    dist.all_reduce(torch.tensor([float("-inf"), 1.0, 3e38]))
    dist.all_reduce(torch.full((50_000,), 1e-30))
    dist.all_reduce(torch.full((50_000,), 30_000.0, dtype=torch.float16))
    dist.all_reduce(values(50, dtype=torch.complex64))
    dist.all_reduce(values(9) > 0)
    dist.all_reduce(values(4, 4).to_sparse())
    dist.broadcast(torch.full((3,), float("nan")), 0)
    dist.all_gather_object([None] * RANKS, "x" * RANK)
    dist.monitored_barrier()
    if RANK:
        dist.all_reduce(values(100), group=PAIR)
        dist.send(values(100), 0, tag=7)
    else:
        for _ in range(RANKS - 1):
            dist.recv(values(100), tag=7)
    try:
        dist.broadcast(values(3), 99)
    except (RuntimeError, ValueError):
        dist.all_reduce(values(3))


def strike(fault, skip=0):
    dist.barrier()
    if RANK == 1:
        damage_next(fault, skip=skip)


def wrong_sum():
    strike("high-bit")
    dist.all_reduce(values(3000))


def swapped_in_a_sum():
    strike("swap")
    dist.all_reduce(values(30_000))


def wrong_integer_sum():
    strike("low-bit")
    dist.all_reduce(values(3000, dtype=torch.int32))


def wrong_copy_of_a_sum():
    strike("zero", skip=4)  # The first four reads are added up, and the rest are finished parts.
    dist.all_reduce(values(3000))


def last_bit_of_a_copy():
    strike("low-bit", skip=4)
    dist.all_reduce(values(3000))


def changed_in_a_gather():
    strike("low-bit")
    dist.all_gather_single(values(RANKS * 100_000), values(100_000))


def swapped_in_a_message():
    strike("swap")
    if RANK:
        (dist.recv if RANK == 1 else dist.send)(values(100_000), 3 - RANK)


def changed_in_a_subgroup():
    strike("low-bit")
    if RANK:
        dist.broadcast(values(300), 2, group=PAIR)


def written_before_the_wait():
    work = dist.all_reduce(tensor := values(3000), async_op=True)
    if RANK == 1:
        time.sleep(0.2)
        tensor.add_(1)
    work.wait()


def input_reused():
    work = dist.all_gather_single(values(RANKS * 300), tensor := values(300), async_op=True)
    if RANK == 1:
        tensor.data.zero_()
    work.wait()


def other_dtypes():
    dist.all_reduce(values(300, dtype=torch.int32 if RANK == 1 else torch.float32).abs().clamp(max=9))


def nan():
    dist.all_reduce(torch.full((300,), float("nan") if RANK == 1 else 1.0))
    dist.all_reduce(torch.full((300,), float("nan")))


def nan_in_a_metric():
    dist.all_reduce(torch.tensor([float("nan") if RANK == 1 else 1.0]))


if "faults" in sys.argv:
    for name in sys.argv[2:]:
        globals()[name]()
else:
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int8):
        for length in (0, 3, 1001, 70_001):
            every_op(length, dtype)
    other_ways()
dist.barrier()
dist.destroy_process_group()
