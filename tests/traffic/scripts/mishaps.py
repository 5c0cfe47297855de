"""After some healthy calls, something befalls the last rank. The argument says what."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import rankproof

WHAT = sys.argv[1]
if WHAT == "blocks in a callback":
    rankproof.guard(on_finding=lambda finding: (Path("called").touch(), time.sleep(1000)))
if WHAT.endswith("from one line"):
    rankproof.guard()
if WHAT == "has a firewall" and os.environ["RANK"] == "1":
    from rankproof.comm.network import PeerNetwork

    async def refuse(network, handle):
        network._listener.close()

    PeerNetwork.serve = refuse
dist.init_process_group("gloo", timeout=timedelta(seconds=float(os.environ.get("GLOO_SECONDS", 300))))
RANK, LAST = dist.get_rank(), dist.get_world_size() - 1
for _ in range(5):
    dist.all_reduce(torch.ones(10))
print(f"output of rank {RANK}")
print(f"error output of rank {RANK}", file=sys.stderr)
time.sleep(0.3)

if WHAT in ("all exit", "exits from one line"):
    sys.exit(7)
if WHAT == "cleans up from one line":
    try:
        sys.exit(7)
    finally:
        dist.destroy_process_group()
if WHAT == "catches its exit from one line":
    with suppress(SystemExit):
        sys.exit(7)
if WHAT == "sums a NaN from one line":
    dist.all_reduce(torch.tensor([float("nan")]))
if WHAT == "first freezes" and RANK == 0:
    os.kill(os.getpid(), signal.SIGSTOP)
if WHAT == "first holds the GIL" and RANK == 0:
    ctypes.PyDLL(None).sleep(12)
if RANK == LAST:
    if WHAT in ("sleeps", "blocks in a callback"):
        time.sleep(1000)
    elif WHAT in ("is slow", "has a firewall"):
        time.sleep(7)
    elif WHAT == "exits":
        sys.exit(7)
    elif WHAT == "leaves early":
        sys.exit()
    elif WHAT == "raises":
        raise ValueError("no such batch")
    elif WHAT == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif WHAT == "calls another":
        dist.broadcast(torch.ones(10), 0)
dist.all_reduce(torch.ones(10))
dist.destroy_process_group()
