"""Fill and check on a torch device, each against one copy on that device. Uses the GPU if there is one."""

import argparse
import time

import torch

from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.run.device import open_memory
from rankproof.model.cases import DTYPES, Case
from rankproof.units import parse_size, rough_size


def best_seconds(work, device, rounds=7):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def measure(device, dtype, size):
    memory = open_memory(device)
    memory.reserve(2 * size)
    segment = Payload(Case("all_reduce", dtype, size // DTYPES[dtype].size, "sum"), 0, 2).input(0, 0)
    fill = best_seconds(lambda: memory.write(0, segment), device)
    copy = best_seconds(lambda: memory.arena[size : 2 * size].copy_(memory.arena[:size]), device)
    check = best_seconds(lambda: memory.holds(size, segment), device)
    assert memory.holds(size, segment)
    return (
        f"| {dtype} | {rough_size(size)} | {size / copy / 1e9:.1f} GB/s | {fill / copy:.2f} x | {check / copy:.2f} x |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sizes", default="32MiB,256MiB")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    name = "CPU tensors, one thread" if arguments.device == "cpu" else torch.cuda.get_device_name(arguments.device)
    print(f"torch {torch.__version__} on {name}\n\n| dtype | size | copy | fill | check |\n|---|---|---|---|---|")
    for size in map(parse_size, arguments.sizes.split(",")):
        for dtype in ("float32", "bfloat16", "uint8"):
            print(measure(arguments.device, dtype, size))


if __name__ == "__main__":
    main()
