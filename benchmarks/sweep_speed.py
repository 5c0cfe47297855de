"""What the sweep's checking costs, each figure beside its baseline from the same run. Prints a Markdown table.

python benchmarks/sweep_speed.py [calls|buffers|ranks|profiles|memory|explain ...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

import numpy as np

from rankproof.backends.catalog import is_installed, open_backend, traits_of
from rankproof.backends.gathering import open_exchange
from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.diagnose.wrong_call import WrongCall
from rankproof.collectives.evidence import Trial
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.payload.stream import read_joined
from rankproof.collectives.run.memory import HostMemory
from rankproof.collectives.run.rank import Monitor, RankRunner
from rankproof.jobs.heartbeat import Heartbeat
from rankproof.model.cases import Case
from rankproof.units import MIB

LARGE = Case("all_reduce", "float32", 8 * MIB, "sum")
SMALL = Case("all_reduce", "float32", 2, "sum")
BACKENDS = [name for name in ("mpi", "gloo", "mlx-ring") if is_installed(name)]


def row(what, ours, baseline, ratio):
    print(f"| {what} | {ours} | {baseline} | {ratio:.2f} |", flush=True)


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turn(rounds, *works):
    """The median time of each, taken alternately so that a slow spell hits all alike."""
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)][1:]
    return [median(column) for column in zip(*times, strict=True)]


def on_two_ranks(backend, *arguments):
    """Runs this file as the ranks of a job, and returns what rank 0 prints."""
    with tempfile.TemporaryDirectory() as folder:
        commands = traits_of(backend).local_commands(2, [sys.executable, __file__, *arguments], Path(folder))
        ranks = [subprocess.Popen(each.argv, env=each.environ, stdout=subprocess.PIPE) for each in commands]
        printed = [rank.communicate()[0] for rank in ranks]
        return json.loads(printed[0])


def as_rank_calls():
    from mpi4py import MPI

    backend = open_backend("mpi", 60)
    runner = RankRunner(backend, open_exchange(backend, backend.mailbox()), Monitor(Heartbeat(Trial)), Diagnoser(2, 30))
    serials, results = iter(range(0, 10**9, 10**5)), []
    for case, calls in ((LARGE, 10), (SMALL, 10_000)):
        source, target = np.ones(case.count, np.float32), np.ones(case.count, np.float32)

        def bare(source=source, target=target, calls=calls):
            for _ in range(calls):
                MPI.COMM_WORLD.Allreduce(source, target)

        def checked(case=case, calls=calls):
            assert not runner.run([Trial(case, calls, 0, next(serials))]).failures

        results.append([each / calls for each in in_turn(7, checked, bare)])
    if backend.rank == 0:
        print(json.dumps(results))
    backend.close()


def as_rank_start(name):
    backend = open_backend(name, 60)
    if backend.rank == 0:
        print(peak_memory("self"))
    backend.close()


def peak_memory(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def calls():
    (large, large_bare), (small, small_bare) = on_two_ranks("mpi", "--as-rank", "calls")
    row(
        "checked 32 MiB float32 all_reduce, MPI",
        f"{large * 1e3:.1f} ms",
        f"bare call: {large_bare * 1e3:.1f} ms",
        large / large_bare,
    )
    row(
        "checked 8-byte calls, MPI",
        f"{1 / small:,.0f} a second",
        f"bare: {1 / small_bare:,.0f} a second",
        small / small_bare,
    )


def buffers():
    memory, other = HostMemory(), np.ones(32 * MIB, np.uint8)
    memory.reserve(32 * MIB)
    for dtype, count in (("float32", 8 * MIB), ("bfloat16", 16 * MIB)):
        segment = Payload(Case("all_reduce", dtype, count, "sum"), 0, 2).input(0, 0)

        def check(segment=segment):
            assert memory.holds(0, segment)

        copy, fill, checking = in_turn(
            15, lambda: np.copyto(memory.arena[: 32 * MIB], other), lambda s=segment: memory.write(0, s), check
        )
        for what, ours in (("fill", fill), ("check", checking)):
            row(f"{what} 32 MiB of {dtype}", f"{ours * 1e3:.1f} ms", f"one copy: {copy * 1e3:.1f} ms", ours / copy)


def ranks():
    checks = []
    for size in (4096, 4):
        memory, payload = HostMemory(), Payload(LARGE, 0, size)
        memory.reserve(LARGE.size)
        set_up = seconds(lambda memory=memory, payload=payload: memory.write(0, payload.output(0, 1)[0]))
        checks.append((lambda memory=memory, payload=payload: memory.holds(0, payload.output(0, 1)[0]), set_up))
    many, few = in_turn(15, *(check for check, _ in checks))
    ours = f"{many * 1e3:.1f} ms, after {checks[0][1]:.1f} s of set-up"
    row("check a 32 MiB sum of 4,096 ranks", ours, f"of 4 ranks: {few * 1e3:.1f} ms", many / few)


def start_sweep(backend, folder, *flags):
    command = [sys.executable, "-m", "rankproof", "sweep", "--backend", backend, "--json", f"{folder}/out.json", *flags]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def profiles():
    for backend in BACKENDS:
        start_up = seconds(lambda backend=backend: on_two_ranks(backend, "--as-rank", "start", backend))
        for profile in ("quick", "standard"):
            with tempfile.TemporaryDirectory() as folder:
                took = seconds(start_sweep(backend, folder, "--profile", profile).wait)
                report = json.loads(Path(folder, "out.json").read_text())
            assert report["verdict"] == "pass"
            ours = f"{report['counts']['passed']:,} cases in {took:.1f} s"
            row(f"`{profile}` on {backend}", ours, f"start-up alone: {start_up:.1f} s", took / start_up)


def memory():
    import psutil

    # all_to_all of 32 MiB pieces has the largest buffers of a default sweep: two pieces in and two out.
    own = 4 * 32 * MIB
    framework, peak = on_two_ranks("mpi", "--as-rank", "start", "mpi"), 0
    with tempfile.TemporaryDirectory() as folder:
        sweep = start_sweep("mpi", folder)
        while sweep.poll() is None:
            try:
                peak = max([peak, *(peak_memory(each.pid) for each in psutil.Process(sweep.pid).children(True))])
            except (psutil.Error, OSError, IndexError):
                continue
            time.sleep(0.1)
    baseline = f"buffers {own / MIB:.0f} MiB + MPI and Python {framework / MIB:.0f} MiB"
    row("a rank's peak memory in `standard`, MPI", f"{peak / MIB:.0f} MiB", baseline, peak / (own + framework))


def explain():
    payload = Payload(LARGE, 0, 3)
    inputs = [payload.input(1, rank).read().view(np.float32) for rank in range(3)]
    right = read_joined(payload.output(1, 0)).view(np.float32)
    faults = {
        "a rank counted twice": right + inputs[1],
        "one input misplaced": inputs[0] + inputs[1] + np.roll(inputs[2], 4096),
        "a cut mantissa": (right.view(np.uint32) >> 13 << 13).view(np.float32),
        "4 KiB frames exchanged": right.reshape(-1, 2, 1024)[:, ::-1].ravel(),
        "random bytes": np.random.default_rng(0).random(LARGE.count, np.float32),
    }
    copy = in_turn(5, lambda: np.copyto(inputs[0], right))[0]
    for name, output in faults.items():
        diagnoser, wrong_call = Diagnoser(3, 30), WrongCall(payload, 1, 0, output.view(np.uint8))
        diagnoser.remember(Trial(LARGE, 2))
        took = seconds(lambda diagnoser=diagnoser, wrong_call=wrong_call: diagnoser.diagnose(wrong_call))
        tracemalloc.start()
        explanations = diagnoser.diagnose(wrong_call).explanations
        extra = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        ours = f"`{explanations[0].kind if explanations else 'unexplained'}` in {took:.2f} s and {extra / MIB:.0f} MiB"
        row(f"explain 32 MiB: {name}", ours, f"one copy: {copy * 1e3:.1f} ms", took / copy)


def main():
    if sys.argv[1:2] == ["--as-rank"]:
        return {"calls": as_rank_calls, "start": as_rank_start}[sys.argv[2]](*sys.argv[3:])
    parts = {each.__name__: each for each in (calls, buffers, ranks, profiles, memory, explain)}
    print(
        f"{os.cpu_count()} cores, 2 ranks unless stated\n\n| what | rankproof | baseline | ratio |\n|---|---|---|---|"
    )
    for name in sys.argv[1:] or parts:
        parts[name]()
    return None


if __name__ == "__main__":
    main()
