"""A correct loop in which one thing happens after the second step: `mishaps.py dtype`."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

what = sys.argv[1]
dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
stats = {"loss": torch.ones(2), "hits": torch.full((2,), 2.0)}


def mishap():
    match what:
        case "dtype":
            dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32))
        case "reduction":
            dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
        case "layout":
            dist.all_reduce(torch.ones(3, 3).T if rank else torch.ones(3, 3))
        case "shape":
            dist.all_reduce(torch.ones((2, 3) if rank else (3, 2)))
        case "size":
            dist.broadcast(torch.ones(8 if rank else 4), 0)
        case "order":
            for key in sorted(stats, reverse=bool(rank)):
                dist.all_reduce(stats[key])
        case "op" if rank:
            dist.barrier()
        case "op":
            dist.all_reduce(torch.ones(4))
        case "column":
            dist.all_reduce(torch.ones(4, 4)[:, 0])
        case "leaves" if rank:
            sys.exit()
        case "ends":
            sys.exit()
        case "raises" if rank:
            raise KeyError("no such sample")
        case "raises-and-waits" if rank:
            try:
                raise KeyError("no such sample")
            finally:
                dist.barrier()
        case "bad-shape":
            model(torch.ones(4, 9))
        case "bad-root":
            dist.broadcast(torch.ones(4), 5)
        case "bad-gradient":
            model(torch.ones(4, 8)).sum().backward()
            model.module.bias.grad.mul_(torch.ones(3))
        case "bad-closure":
            optimizer.step(lambda: 1 / 0)
        case "bad-sampler":
            list(torch.utils.data.DataLoader(range(4), batch_sampler=([1 // n] for n in (1, 0))))
        case "dies" if rank:
            os._exit(7)
        case "sleeps" if rank:
            print("asleep", flush=True)
            time.sleep(600)
        case "takes-turns":
            mine, theirs = torch.ones(2), torch.ones(2)
            for source in range(2):
                dist.broadcast(mine if rank == source else theirs, source)
            (dist.recv if rank else dist.send)(mine, 1 - rank)
            dist.all_gather_object([None, None], "x" * (1 + 9 * rank))


for step in range(9):
    model(torch.randn(4, 8)).square().mean().backward()
    if what != "never-steps":
        optimizer.step()
    optimizer.zero_grad()
    if step == 1:
        mishap()
