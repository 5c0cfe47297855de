import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.command import needs

from rankproof import UsageError, distributed
from rankproof.backends.catalog import is_installed
from rankproof.backends.gathering import Gatherer
from rankproof.backends.launch import launch_ranks
from rankproof.distributed import sharing
from rankproof.distributed.encoding import decode, encode
from rankproof.jobs.supervisor import Message, Supervisor


@pytest.mark.parametrize(
    "backend", ["mpi", "gloo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mlx-ring", "jax"))]
)
@pytest.mark.slow_except("mpi")
def test_three_ranks_with_one_empty_all_get_the_single_process_answer(backend):
    needs(is_installed(backend), backend)
    events = []
    with Supervisor() as job:
        launch_ranks(job, backend, 3, [sys.executable, str(Path(__file__).with_name("rank_program.py")), backend])
        while not job.finished and job.clock.now < 300:
            events += job.poll()
        events += job.poll()
    assert {Message(rank, "passed") for rank in range(3)} <= set(events), events


@pytest.mark.parametrize("damaged_call", [0, 2], ids=["header", "message"])
@pytest.mark.parametrize("damage", [lambda rows: rows ^ 1, lambda rows: rows * 0, lambda rows: rows[::-1]])
def test_damage_that_one_rank_receives_stops_every_rank(monkeypatch, damaged_call, damage):
    monkeypatch.setattr(sharing, "open_gatherer", lambda gatherer: gatherer)
    barrier, posted = threading.Barrier(2, timeout=60), [None, None]

    def take_part(rank):
        calls = iter(range(10))

        def all_gather(sent):
            posted[rank] = sent
            barrier.wait()
            rows = np.stack(posted)
            barrier.wait()
            return (damage(rows) if (next(calls), rank) == (damaged_call, 1) else rows).ravel()

        with pytest.raises(distributed.ExchangeError, match=r"rank 1 received"):
            distributed.replica_mean(rank, Gatherer(rank, 2, all_gather))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(take_part, range(2)))


@pytest.mark.parametrize(
    "value",
    [
        -(2**63) - 1,
        2**64,
        {10**30: [("a", None)]},
        np.array([10**30, 0.5], object),
        np.zeros((0, 2), ">f4"),
        np.str_("a"),
    ],
)
def test_a_value_crosses_between_ranks_unchanged(value):
    assert repr(decode(encode(value))) == repr(value)


def test_something_that_is_no_group_is_refused():
    with pytest.raises(UsageError, match="group must be"):
        distributed.replica_mean(1, "world")
