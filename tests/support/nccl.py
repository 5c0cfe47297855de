"""Runs processes on a model of NCCL and its GPUs, which `strict_nccl/stand_in_nccl.py` describes."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from support.command import ROOT


def on_nccl(**settings):
    """The environment in which torch has the stand-in. The settings, with their defaults:

    gpus=8                  on each host, unless CUDA_VISIBLE_DEVICES names them
    uuids=True              whether torch gives a GPU's UUID, as it does from 2.5
    free_bytes=2**30        of each GPU's memory
    version=(2, 27, 5)      NCCL's
    connect_seconds=0.05    how long the first call of an op takes on a communicator
    most_communicators=8    on each rank, at one time
    also_unmapped=()        more dtypes to refuse, as another release of torch might
    fails_in_group=False    whether all_to_all raises an error that is no refusal, with the group left open
    full_from_call=None     all_to_all runs out of memory from this call on
    corrupts_rank=None      a world rank whose reductions are damaged
    """
    path = os.pathsep.join(map(str, (Path(__file__).with_name("strict_nccl"), ROOT / "src")))
    return {"PYTHONPATH": path, "STRICT_NCCL": json.dumps(settings)}


def run_program(text, ranks, *arguments, env=None, **settings):
    """Runs a user's program on so many ranks of one host. Returns what each printed, and fails if any exits badly."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        job = {"WORLD_SIZE": str(ranks), "STORE": f"file://{folder}/store", "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        processes = []
        for rank in range(ranks):
            environ = os.environ | on_nccl(**settings) | job | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            command = [sys.executable, "-c", text, *arguments]
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True))
            )
            stack.callback(processes[-1].kill)
        printed = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * ranks, printed
        return printed
