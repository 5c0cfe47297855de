"""Starts three ranks itself. Each makes two jobs in turn, and in the second a message to rank 1 is damaged.

Arguments: the start method, and `call` to call `rankproof.guard` in each rank, with a callback and no stop.
Without that, two other ranks first run a healthy job.
"""

import os
import sys

import torch
import torch.distributed as dist
from planting import damage_next

import rankproof


def tell(finding):
    os.write(1, f"callback on rank {dist.get_rank()}: {finding.kind} {finding.blame.ranks}\n".encode())


def run(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("first"), rank=rank, world_size=3)
    if "call" in sys.argv:
        rankproof.guard(stop=False, on_finding=tell, json="called.json")
    if "preflight" in sys.argv:
        rankproof.preflight()
    dist.all_reduce(torch.ones(500))
    dist.barrier()
    dist.destroy_process_group()

    dist.init_process_group("gloo", "file://" + os.path.abspath("second"), rank=rank, world_size=3)
    dist.all_reduce(torch.ones(500))
    if rank == 1:
        damage_next("low-bit")
    dist.barrier()
    dist.all_to_all_single(torch.empty(3000), torch.ones(3000))
    torch.save(torch.ones(1), f"saved-{rank}.pt")
    dist.barrier()


def run_healthy(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("healthy"), rank=rank, world_size=2)
    dist.all_reduce(torch.ones(500))
    dist.barrier()


if __name__ == "__main__":
    if "call" not in sys.argv:
        torch.multiprocessing.start_processes(run_healthy, nprocs=2, start_method=sys.argv[1])
    torch.multiprocessing.start_processes(run, nprocs=3, start_method=sys.argv[1])
