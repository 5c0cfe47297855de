"""A search that starts two ranks for each trial, and goes on if one fails. The arguments say how each trial goes."""

import os
import sys
from contextlib import suppress

import torch
import torch.distributed as dist
from planting import damage_next


def run(rank, trial):
    dist.init_process_group("gloo", "file://" + os.path.abspath(trial), rank=rank, world_size=2)
    if trial == "damaged" and rank == 1:
        damage_next("low-bit")
    dist.barrier()
    dist.all_to_all_single(torch.empty(3000), torch.ones(3000))
    dist.barrier()
    if trial == "failing":
        sys.exit(7)
    if trial == "recovering":
        with suppress(SystemExit):
            sys.exit(7)


if __name__ == "__main__":
    for trial in sys.argv[1:]:
        with suppress(torch.multiprocessing.ProcessExitedException):
            torch.multiprocessing.start_processes(run, (trial,), nprocs=2, start_method="fork")
