"""A few threads that work through one queue, while the main thread shows the progress and takes interrupts."""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

_PROGRESS_SECONDS = 0.1


def count_threads(most: int, *, is_remote: bool, is_small_work: bool) -> int:
    """For object storage threads mostly wait. Small work is all the interpreter's, for which they would contend."""
    if is_remote:
        return most
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 1 if is_small_work else min(cores, most)


def run_threads(
    threads: int, work: Callable[[], None], show_progress: Callable[[], None], stop: Callable[[], None]
) -> None:
    """Run `work` on each thread. After an error or an interrupt, `stop` must make the others return."""
    with ThreadPoolExecutor(threads) as pool:
        running = {pool.submit(work) for _ in range(threads)}
        try:
            while running:
                ended, running = wait(running, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                show_progress()
        except BaseException:
            stop()
            raise
