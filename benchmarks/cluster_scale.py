"""What rank 0 receives and the report's size as real ranks and cases grow, and how long `preflight` takes."""

import json
import sys
import time

import msgspec

import rankproof
from rankproof.backends.catalog import is_installed, open_backend
from rankproof.backends.launch import launch_ranks
from rankproof.comm import exchange
from rankproof.jobs.launchers import find_launcher
from rankproof.jobs.lifeline import hold_lifeline
from rankproof.jobs.supervisor import Message, Printed, Supervisor

FEW = {"sizes": "64", "dtypes": "int32", "ops": "all_reduce,all_gather"}
MANY = FEW | {"sizes": "64,128,256,512,1024", "dtypes": "int32,float32,uint8,int64"}


def sweep_as_rank(backend, plan):
    """Counts the messages that reach this rank, and their bytes."""
    received = []
    unwrap = exchange.unwrap
    exchange.unwrap = lambda message: received.append(len(message)) or unwrap(message)
    report = rankproof.sweep(backend=backend, reduce="sum,max", repeat=1, timeout=120, **json.loads(plan))
    assert report.verdict == "pass", report
    return [report.counts.passed, max(received), sum(received), len(msgspec.json.encode(report))]


def preflight_as_rank(backend, _):
    group = open_backend(backend, 600)
    started = time.perf_counter()
    report = rankproof.preflight()
    seconds = time.perf_counter() - started
    group.close()
    return [report.counts.passed, seconds]


def launch(work, backend, ranks, plan=None):
    events = []
    with Supervisor() as job:
        launch_ranks(job, backend, ranks, [sys.executable, __file__, work, backend, json.dumps(plan)])
        while not job.finished:
            events += job.poll()
        events += job.poll()
    figures = [event.value for event in events if isinstance(event, Message) and event.rank == 0]
    if not figures:
        sys.exit("\n".join(event.text for event in events if isinstance(event, Printed)))
    return figures[0]


def main():
    print(
        "| MPI ranks | cases | largest message to rank 0 | all that rank 0 received | report |\n|---|---|---|---|---|"
    )
    for ranks, plan in ((4, FEW), (16, FEW), (16, MANY)):
        cases, *sizes = launch("sweep_as_rank", "mpi", ranks, plan)
        print(f"| {ranks} | {cases} | {' | '.join(f'{size / 1024:.1f} KiB' for size in sizes)} |", flush=True)
    print("\n| preflight on | ranks | cases | seconds, its imports included |\n|---|---|---|---|")
    for backend in filter(is_installed, ("mpi", "gloo", "mlx-ring")):
        cases, seconds = launch("preflight_as_rank", backend, 2)
        print(f"| {backend} | 2 | {cases} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    if find_launcher() is None or len(sys.argv) == 1:
        main()
    else:
        hold_lifeline().send(globals()[sys.argv[1]](*sys.argv[2:]))
