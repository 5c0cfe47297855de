"""What `rankproof grad` costs beside the same five steps unchecked, in wall time and in memory."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

RANKS, STEPS, LAYERS = 2, 5, 6
MIB = 1 << 20
CASES = [
    ("plain", 64, 8),
    ("plain", 1536, 256),
    ("BatchNorm", 1536, 8),
    ("BatchNorm", 1536, 2048),
    ("stacked", 3072, 256),
]
SCRIPT = f"""
import os
import sys
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

kind, (width, batch) = sys.argv[1], map(int, sys.argv[2:])
dist.init_process_group("gloo", init_method=os.environ.get("STORE"))
torch.manual_seed(0)
size = {STEPS * RANKS} * batch
data = TensorDataset(torch.randn(size, width), torch.randint(width, (size,)))
layers = [each for _ in range({LAYERS}) for each in (nn.Linear(width, width), nn.Tanh())]


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn({LAYERS}, width, width) / width**0.5)

    def forward(self, x):
        for weight in self.weights.unbind():
            x = (x @ weight).tanh()
        return x


if kind == "stacked":
    layers = [Stacked()]
if kind != "plain":
    layers.append(nn.BatchNorm1d(width))  # It rules out the replay, so the derivative check runs.
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
for x, y in DataLoader(data, batch_size=batch, sampler=DistributedSampler(data)):
    nn.functional.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
"""


def measure(commands: list[tuple[list[str], dict[str, str]]]) -> tuple[float, int]:
    """The wall time, and the peak memory of all the processes together, with shared pages counted once."""
    started, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    children = [subprocess.Popen(argv, env=os.environ | environ, **quiet) for argv, environ in commands]
    while any(child.poll() is None for child in children):
        with suppress(psutil.Error):
            infos = [process.memory_full_info() for process in psutil.Process().children(recursive=True)]
            peak = max(peak, sum(getattr(info, "pss", info.uss) for info in infos))
        time.sleep(0.2)
    if any(child.returncode for child in children):
        sys.exit(f"failed: {' '.join(commands[0][0])}")
    return time.perf_counter() - started, peak


def main() -> None:
    print("| model | gradients | batch | unchecked | checked | ratio | more memory a rank | in gradients |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT)
        for kind, width, batch in CASES:
            run = [str(script), kind, str(width), str(batch)]
            job = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
            store = f"file://{folder}/store-{kind}-{width}-{batch}?world_size={RANKS}&rank="
            bare, bare_peak = measure([([sys.executable, *run], job | {"STORE": f"{store}{r}"}) for r in range(RANKS)])
            checked, peak = measure([([sys.executable, "-m", "rankproof", "grad", "-n", str(RANKS), *run], {})])
            size, more = 4 * LAYERS * width * (width + 1), (peak - bare_peak) / RANKS
            copies = f"{more / size:.1f}" if size > MIB else "-"
            print(
                f"| {kind} | {size / MIB:.1f} MiB | {batch} | {bare:.1f} s | {checked:.1f} s | {checked / bare:.2f} "
                f"| {more / MIB:+.0f} MiB | {copies} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
