"""Slot sums against one numpy.lexsort of the same rows, and how the cover check grows. Prints Markdown tables."""

import argparse
import math
import random
import time
from functools import partial

import numpy as np

from rankproof.aggregate import check_cover, reduce_slot_arrays, reduce_slots


def best(repeat, *works):
    """The least CPU time of each, taking turns so that they share whatever else the machine is doing."""
    times = [math.inf] * len(works)
    for _ in range(repeat):
        for place, work in enumerate(works):
            began = time.process_time()
            work()
            times[place] = min(times[place], time.process_time() - began)
    return times


def slot_sums(rows, repeat):
    rng = np.random.default_rng(0)
    values = {
        "normal floats": rng.normal(size=rows),
        "integers": rng.integers(-(10**9), 10**9, rows),
        "1e16, -1e16, 0.1": rng.choice([1e16, -1e16, 0.1], rows),
        "floats from 1e-100 to 1e100": rng.normal(size=rows) * 10 ** rng.uniform(-100, 100, rows),
    }
    print(f"| {rows:,} rows of | slots | lexsort | `reduce_slot_arrays` | ratio | `reduce_slots` | ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    shapes = [(name, rows // 10) for name in values] + [("normal floats", rows // 1000), ("normal floats", rows * 10)]
    for name, choices in shapes:
        slots, workers = rng.choice(rng.integers(0, 10**12, choices), rows), rng.integers(0, 64, rows)
        sort, arrays, lists = best(
            repeat,
            partial(np.lexsort, (workers, slots)),
            partial(reduce_slot_arrays, slots, workers, values[name]),
            partial(reduce_slots, np.rec.fromarrays([slots, workers, values[name]])),
        )
        cells = " | ".join(f"{seconds * 1000:.0f} ms | {seconds / sort:.2f}" for seconds in (arrays, lists))
        print(f"| {name} | {len(np.unique(slots)):,} | {sort * 1000:.0f} ms | {cells} |")


def grid(count, ndim):
    side = round(count ** (1 / ndim))
    counts = [*[side] * (ndim - 1), count // side ** (ndim - 1)]
    offsets = np.random.default_rng(0).permutation(np.indices(counts).reshape(ndim, -1).T * 128)
    return [128 * count for count in counts], offsets, np.full_like(offsets, 128)


def one_moved(shape, offsets, sizes):
    """A gap with an equal overlap."""
    offsets = offsets.copy()
    offsets[0] = offsets[1]
    return shape, offsets, sizes


def irregular(count, ndim):
    """Every box is cut in two at random, again and again, so that no two rows share their cuts."""
    rng, boxes = random.Random(0), [([0] * ndim, [2**40] * ndim)]
    for start, size in boxes:
        if len(boxes) >= 2 * count - 1:
            break
        axis = rng.randrange(ndim)
        cut = rng.randint(size[axis] // 3, 2 * size[axis] // 3)
        for shift, length in ((0, cut), (cut, size[axis] - cut)):
            boxes.append((start.copy(), size.copy()))
            boxes[-1][0][axis] += shift
            boxes[-1][1][axis] = length
    return [2**40] * ndim, *(np.array(column) for column in zip(*boxes[count - 1 :], strict=True))


def covers(boxes, repeat):
    layouts = {
        "1-D grid": (True, lambda count: grid(count, 1)),
        "2-D grid": (True, lambda count: grid(count, 2)),
        "3-D grid": (True, lambda count: grid(count, 3)),
        "2-D grid, one box moved": (False, lambda count: one_moved(*grid(count, 2))),
        "3-D, no grid": (True, lambda count: irregular(count, 3)),
        "3-D, no grid, one box moved": (False, lambda count: one_moved(*irregular(count, 3))),
    }
    counts = (boxes // 100, boxes // 10, boxes)
    allowed = 10 * math.log(counts[2]) / math.log(counts[1])
    print(f"| cover | {' | '.join(f'{count:,} boxes' for count in counts)} | last step (n log n: {allowed:.1f}) |")
    print("|---|--:|--:|--:|--:|")
    for name, (exact, build) in layouts.items():
        inputs = [build(count) for count in counts]
        assert all(check_cover(*boxes).exact == exact for boxes in inputs)
        times = best(repeat, *(partial(check_cover, *boxes) for boxes in inputs))
        cells = " | ".join(f"{seconds * 1000:.1f} ms" for seconds in times)
        print(f"| {name} | {cells} | {times[2] / times[1]:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--boxes", type=int, default=100_000)
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    slot_sums(options.rows, options.repeat)
    print()
    covers(options.boxes, options.repeat)
