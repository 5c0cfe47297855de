"""`rankproof perf` beside a C loop over the same MPI, and its memory beside its buffers. Prints Markdown tables.

python benchmarks/perf_speed.py [times|memory ...]

`times` needs a C compiler, and the `mpich` extra for the header and the library.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from rankproof.backends.catalog import is_installed, traits_of
from rankproof.units import KIB, MIB, rough_size

ROUNDS = 15
# Each size, with enough calls to take some tenths of a second.
ITERS = {8: 20_000, KIB: 20_000, 64 * KIB: 2000, MIB: 500, 8 * MIB: 40, 32 * MIB: 10, 128 * MIB: 3}


def perf_command(size, *flags):
    return [sys.executable, "-m", "rankproof", "perf", "all_reduce", *map(str, ("-b", size, "-e", size, *flags))]


def on_two_ranks(argv, folder):
    (command,) = traits_of("mpi").local_commands(2, argv, folder)
    return subprocess.run(command.argv, env=command.environ, capture_output=True, check=True, timeout=300).stdout


def times():
    """Both run under the same mpiexec, in turns. The median counts, since one process's time varies widely."""
    prefix = Path(sys.prefix)
    print("| size | perf | C loop | ratio | difference | the C loop's own range |\n|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), Path(__file__).with_name("perf_loop.c")
        paths = [f"-I{prefix / 'include'}", f"-Wl,-rpath,{prefix / 'lib'}", prefix / "lib" / "libmpi.so.12"]
        subprocess.run(["cc", "-O2", source, *paths, "-o", folder / "loop"], check=True)
        for size, iters in ITERS.items():
            rounds = []
            for _ in range(ROUNDS):
                report = json.loads(on_two_ranks(perf_command(size, "-n", iters, "--json", "-"), folder))
                loop = float(on_two_ranks([str(folder / "loop"), str(iters), str(size)], folder))
                rounds.append((report["rows"][0]["out_of_place"]["time_us"], loop))
            times, loops = zip(*rounds, strict=True)
            ours, theirs = median(times), median(loops)
            figures = f"{ours:,.1f} us | {theirs:,.1f} us | {ours / theirs:.2f} | {ours - theirs:+,.1f} us"
            print(f"| {rough_size(size)} | {figures} | {min(loops):,.1f} to {max(loops):,.1f} us |", flush=True)


def peak_of_a_rank(command):
    """The most that any process below the command has had resident, by Linux's own high-water mark."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as running:
        while running.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for child in running.children(recursive=True):
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    peak = max(peak, int(status.split("VmHWM:")[1].split()[0]) * KIB)
            time.sleep(0.02)
    assert running.returncode == 0, command
    return peak


def memory():
    print("| back end | a rank at 8 B | at 128 MiB | growth, in buffers of 128 MiB |\n|---|--:|--:|--:|")
    for backend in filter(is_installed, ("mpi", "gloo", "mlx-ring", "jax")):
        small, large = (peak_of_a_rank(perf_command(size, "-n", 3, "--backend", backend)) for size in (8, 128 * MIB))
        print(f"| {backend} | {rough_size(small)} | {rough_size(large)} | {(large - small) / (128 * MIB):.1f} |")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("times", "memory"):
        {"times": times, "memory": memory}[part]()
