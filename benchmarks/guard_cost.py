"""What `guard` costs, beside the same job unguarded, and what one rank receives as the job grows.

The two jobs stay alive and take turns, so that both meet the same load on the machine. Each figure is the median of
the ratios of neighbouring rounds.

    python benchmarks/guard_cost.py [ddp fsdp2 fsdp2-long large small medium gather scale]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack

RANKS = 2
# For each load: its rounds, and the steps or calls in a round.
LOADS = {"ddp": (20, 3), "fsdp2": (20, 3), "fsdp2-long": (12, 3), "large": (40, 10)}
LOADS |= dict.fromkeys(("small", "medium", "gather"), (20, 300))
ELEMENTS = {"large": 25 << 18, "small": 1, "medium": 1024}


def make_step(load):
    import torch
    import torch.distributed as dist

    if load == "gather":
        piece, whole = torch.ones(1), torch.ones(RANKS)
        return lambda: dist.all_gather_single(whole, piece), lambda: None
    if load in ELEMENTS:
        tensor = torch.randn(ELEMENTS[load])
        return lambda: dist.all_reduce(tensor, dist.ReduceOp.SUM), lambda: tensor.normal_()
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    if load == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        for part in (*model.layers, model):
            fully_shard(part, mesh=dist.init_device_mesh("cpu", (RANKS,)))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(64 if load == "fsdp2-long" else 16, 128, 256)

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, lambda: None


def python_seconds():
    """The processor time of this process's Python threads, which leaves out gloo's, whose polling would drown it."""
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threading.enumerate())


def run_rank(load, folder, is_guarded):
    if is_guarded:
        import rankproof

        rankproof.guard(json=f"{folder}/report.json")
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(os.environ["RANK"]), world_size=RANKS)
    step, refill = make_step(load)
    for _ in sys.stdin:
        dist.barrier()
        wall, processor = time.perf_counter(), python_seconds()
        for count in range(LOADS[load][1]):
            if count % 100 == 99:
                refill()  # Or the sums would overflow.
            step()
        wall = time.perf_counter() - wall
        time.sleep(0.12)  # The guard's thread is still at work on the last calls.
        print(wall, python_seconds() - processor, flush=True)
        refill()
    dist.destroy_process_group()


def start_job(stack, load, is_guarded):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    command = [sys.executable, __file__, "rank", load, folder, "guarded" * is_guarded]
    shared = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(RANKS)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    ranks = [
        stack.enter_context(subprocess.Popen(command, env=shared | {"RANK": str(r)}, **pipes)) for r in range(RANKS)
    ]
    for rank in ranks:
        stack.callback(rank.stdin.close)
    return ranks, folder


def run_round(ranks):
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    return [max(column) for column in zip(*(map(float, rank.stdout.readline().split()) for rank in ranks), strict=True)]


def run_pair(bare, guarded, turn):
    """Each goes first in every other turn."""
    if turn % 2:
        return run_round(bare), run_round(guarded)
    with_guard = run_round(guarded)
    return run_round(bare), with_guard


def compare(load):
    rounds, repeats = LOADS[load]
    with ExitStack() as stack:
        (bare, _), (guarded, folder) = (start_job(stack, load, is_guarded) for is_guarded in (False, True))
        pairs = [run_pair(bare, guarded, turn) for turn in range(rounds + 2)][2:]
        with open(f"{folder}/report.json") as report:
            assert '"stood_down": false' in report.read()
    ratios = [with_guard[0] / without[0] for without, with_guard in pairs]
    low, middle, high = statistics.quantiles(ratios, n=4)
    base = statistics.median(without[0] for without, _ in pairs) / repeats
    extra = statistics.median(with_guard[1] - without[1] for without, with_guard in pairs) / repeats
    print(
        f"{load:10} bare {base * 1e3:8.2f} ms   guarded {middle:.3f} x (quartiles {low:.3f} to {high:.3f})   "
        f"{extra * 1e6:+,.0f} us of processor time each"
    )


def bytes_received(ranks):
    """The most that any rank receives for one 25 MiB all_reduce, from the guard's own trees with no network."""
    import msgspec

    from rankproof.comm.framing import wrap
    from rankproof.traffic.checks.calls import CallForm, CallSeries, WatchedCall
    from rankproof.traffic.checks.tallies import CallTally
    from rankproof.traffic.checks.tree import TallyTree

    members, received = tuple(range(ranks)), Counter()
    trees = [TallyTree(lambda call, _: trees[0].clear("all", call.number), print) for _ in members]
    for rank, tree in enumerate(trees):
        call = WatchedCall(CallSeries("all", members, rank), 0, CallForm("all_reduce"), 1, "")
        tree.add("all", CallTally(0, 1, 25 << 20, [1 << 60], [0.5] * 128, [0.5] * 128), call)
    while messages := [message for tree in trees for message in tree.take_outgoing()]:
        for rank, message in messages:
            received[rank] += len(wrap(msgspec.msgpack.encode(message)))
            trees[rank].receive(message)
    assert not any(next(tree.open_calls(), None) for tree in trees)
    return max(received.values())


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        run_rank(*sys.argv[2:])
        sys.exit()
    for name in sys.argv[1:] or [*LOADS, "scale"]:
        if name == "scale":
            print("scale  ", ", ".join(f"{ranks} ranks: {bytes_received(ranks):,} B" for ranks in (2, 8, 64, 4096)))
        else:
            compare(name)
