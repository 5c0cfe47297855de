"""`diff` against loading both sides with torch, and `export` against `merge`. Needs torch, and 5 GiB of disk.

    python benchmarks/convert_speed.py [--mib 1024] [--tensors 64 1]

Four ranks save the same float32 tensors with DCP, cut into rows and cut into columns. With one tensor in place of many,
the peaks show whether memory grows with a tensor's size.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

RANKS, COLUMNS = 4, 4096
RANKPROOF = (sys.executable, "-m", "rankproof")
# A child's peak includes its parent's memory at the fork, so torch stays out of this process.
WRITER = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
rank, ranks, count, rows, columns = map(int, sys.argv[2:])
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=ranks)
mesh = init_device_mesh("cpu", (ranks,))
torch.manual_seed(0)
values = torch.randn(rows, columns)
for name, axis, change in [
    ("rows", 0, lambda full: full),
    ("columns", 1, lambda full: full),
    ("trained", 1, lambda full: full * 1.001),
    ("transposed", 1, lambda full: full.T.contiguous()),
]:
    state = {}
    for number in range(count):
        full = change(values + number)
        state[f"layers.{number}.weight"] = distribute_tensor(full, mesh, [Shard(axis)], src_data_rank=None)
    dcp.save(state, checkpoint_id=f"{sys.argv[1]}/{name}")
dist.destroy_process_group()
"""
TORCH_DIFF = """
import sys, torch, torch.distributed.checkpoint as dcp
def load(path):
    stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in stored.items()}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state
a, b = map(load, sys.argv[1:])
sys.exit(a.keys() != b.keys() or not all(torch.equal(a[name], b[name]) for name in a))
"""


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    cpu_seconds: float
    mib: float


def measure(command: tuple[object, ...], expected: int) -> Cost:
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected:
        raise SystemExit(f"did not exit with {expected}: {' '.join(map(str, command))}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 2**20)


def write(root: Path, mib: int, tensors: int) -> None:
    rows = mib * 2**20 // 4 // tensors // COLUMNS
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-c", WRITER, root, rank, RANKS, tensors, rows, COLUMNS] for rank in range(RANKS)]
    writers = [subprocess.Popen(list(map(str, command)), env=os.environ | loopback) for command in commands]
    if [writer.wait() for writer in writers] != [0] * RANKS:
        raise SystemExit("the checkpoints could not be written")


def compare(root: Path, tensors: int, runs: int) -> None:
    rows, out = root / "rows", root / "out"
    # Each command, its exit status, and the row that it is held against.
    commands = {
        "torch: load both, compare": ((sys.executable, "-c", TORCH_DIFF, rows, root / "columns"), 0, 0),
        "`diff`, equal": ((*RANKPROOF, "diff", rows, root / "columns"), 0, 0),
        "`diff`, every value differs": ((*RANKPROOF, "diff", rows, root / "trained"), 1, 0),
        "`diff`, transposed": ((*RANKPROOF, "diff", rows, root / "transposed"), 1, 0),
        "`merge`": ((*RANKPROOF, "merge", rows, out / "model.safetensors"), 0, 4),
        "`export`": ((*RANKPROOF, "export", rows, out, "--max-shard-size", "256MiB"), 0, 4),
        "`export --dtype bfloat16`": ((*RANKPROOF, "export", rows, out, "--dtype", "bfloat16"), 0, 4),
        "`export --dtype float16`": ((*RANKPROOF, "export", rows, out, "--dtype", "float16"), 0, 4),
    }
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(runs):  # In turns, so that a slow minute of the disk's costs every command alike.
        for name, (command, expected, _) in commands.items():
            out.mkdir()
            costs[name].append(measure(command, expected))
            shutil.rmtree(out)
    best = [min(taken) for taken in costs.values()]
    for (name, (*_, baseline)), cost in zip(commands.items(), best, strict=True):
        figures = f"{cost.seconds:.2f} | {cost.cpu_seconds:.2f} | {cost.mib:.0f}"
        print(f"| {tensors} | {name} | {figures} | {cost.seconds / best[baseline].seconds:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mib", type=int, default=1024, help="the size of each checkpoint")
    parser.add_argument("--tensors", type=int, nargs="+", default=[64, 1])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print(
        "| tensors | command | wall s | CPU s | peak MiB | time over torch's, or `merge`'s |\n|---|---|---|---|---|---|"
    )
    for count in arguments.tensors:
        with tempfile.TemporaryDirectory() as temporary:
            write(Path(temporary), arguments.mib, count)
            compare(Path(temporary), count, arguments.runs)
