"""A script that starts its own two ranks, or with `plain` none at all."""

import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def worker(rank, world):
    model = torch.nn.Linear(8, 4)
    if world > 1:
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:29511", rank=rank, world_size=world)
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(9):
        torch.nn.functional.l1_loss(model(torch.randn(4, 8)), torch.randn(4, 4)).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    worker(0, 1) if "plain" in sys.argv else mp.spawn(worker, args=(2,), nprocs=2)
