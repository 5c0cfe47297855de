"""Audit and merge against torch's own converter, `cat` and `cp`, as whole processes. Needs torch, and 3 GiB of disk.

    python benchmarks/checkpoint_speed.py [--mib 1024] [--chunks 100000]

`--chunks` adds the growth of the audit's time with the number of chunks, which takes a few minutes to write.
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

TENSORS = 64
RANKPROOF = (sys.executable, "-m", "rankproof")
CONVERTER = (sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch")
# A child's peak includes its parent's memory at the fork, so torch stays out of this process.
WRITER = """
import sys, torch, torch.distributed.checkpoint as dcp
folder, count, elements, *layouts = sys.argv[1:]
values = torch.randn(int(elements))
state = {f"layer{number}.weight": (values + number).view(8, -1) for number in range(int(count))}
for files in layouts:
    dcp.save(state, storage_writer=dcp.FileSystemWriter(f"{folder}/{files}", thread_count=int(files)), no_dist=True)
"""


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    cpu_seconds: float
    mib: float


def measure(*command: object) -> Cost:
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 2**20)


def best(out: Path, runs: int, *command: object) -> Cost:
    costs = []
    for _ in range(runs):
        out.mkdir()
        costs.append(measure(*command))
        shutil.rmtree(out)
    return min(costs)


def compare(root: Path, mib: int) -> None:
    measure(sys.executable, "-c", WRITER, root, TENSORS, mib * 2**20 // 4 // TENSORS, 1, 4)
    print("| files | command | wall s | CPU s | peak MiB | times faster than the converter |")
    print("|---|---|---|---|---|---|")
    out = root / "out"
    for files in (1, 4):
        folder = root / str(files)
        data = sorted(folder.glob("*.distcp"))
        costs = {
            "cat": best(out, 3, "cat", *data),
            "cp": best(out, 3, "cp", *data, out),
            "dcp_to_torch": best(out, 2, *CONVERTER, folder, out / "model.pt"),
            "rankproof audit": best(out, 3, *RANKPROOF, "audit", folder),
            "rankproof merge": best(out, 3, *RANKPROOF, "merge", folder, out / "model.safetensors"),
            "rankproof seal": best(out, 1, *RANKPROOF, "seal", folder),
        }
        for name, cost in costs.items():
            ratio = costs["dcp_to_torch"].seconds / cost.seconds
            print(
                f"| {files} | `{name}` | {cost.seconds:.2f} | {cost.cpu_seconds:.2f} | {cost.mib:.0f} | {ratio:.1f} |"
            )
        shutil.rmtree(folder)


def grow(root: Path, chunks: int) -> None:
    print("\n| chunks | audit, wall s | CPU µs a chunk | peak MiB |\n|---|---|---|---|")
    for count in (chunks // 10, chunks):
        measure(sys.executable, "-c", WRITER, root / f"chunks{count}", count, 16, 4)
        cost = measure(*RANKPROOF, "audit", root / f"chunks{count}" / "4")
        print(f"| {count:,} | {cost.seconds:.1f} | {1e6 * cost.cpu_seconds / count:.0f} | {cost.mib:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mib", type=int, default=1024, help="the checkpoint's size; 0 leaves this part out")
    parser.add_argument("--chunks", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.mib:
            compare(Path(temporary), arguments.mib)
        if arguments.chunks:
            grow(Path(temporary), arguments.chunks)
