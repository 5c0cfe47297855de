"""Whatever is passed to a public function, it answers or raises an error of rankproof's own."""

from contextlib import suppress

import numpy as np
import pytest

from rankproof import RankproofError, UsageError, aggregate, distributed
from rankproof.backends.gathering import Gatherer
from rankproof.distributed import sharing

ALONE = Gatherer(0, 1, lambda sent: sent)
CALLS = [
    (aggregate.replica_mean, {"values": [1, 2], "weights": [1, 1]}),
    (aggregate.reduce_slots, {"rows": [[0, "a", 1]], "workers": ["a"]}),
    (aggregate.reduce_slot_arrays, {"slots": [0], "senders": ["a"], "values": [1], "workers": ["a"]}),
    (aggregate.assemble_shards, {"shards": [[0, [1]]], "total": 1, "strict": True}),
    (aggregate.check_cover, {"shape": [2], "offsets": [[0]], "sizes": [[1]], "limit": 3}),
    (distributed.replica_mean, {"value": 1, "group": ALONE, "weight": 1}),
    (distributed.reduce_slots, {"rows": [[0, "a", 1]], "group": ALONE, "workers": ["a"]}),
    (distributed.assemble_shards, {"shards": [[0, [1]]], "total": 1, "group": ALONE, "strict": True}),
]
ODD = [None, 1.5, 1j, "x", b"x", {}, {"a": 1}, {1}, object(), len, int, np.ndarray, np.array(1), np.array(["x"])]
ODD += [np.zeros((1, 1, 1)), np.array([None]), np.datetime64(0, "s"), np.float64, [[1], [1, 2]]]


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    open_gatherer = sharing.open_gatherer
    monkeypatch.setattr(sharing, "open_gatherer", lambda group: group if group is ALONE else open_gatherer(group))


def spoiled(value):
    """Copies of an argument with the whole, or one item at any depth, replaced by something odd."""
    yield from ODD
    for place, item in enumerate(value if isinstance(value, list) else ()):
        yield from ([*value[:place], odd, *value[place + 1 :]] for odd in spoiled(item))


@pytest.mark.parametrize(("function", "arguments"), CALLS)
def test_no_argument_brings_out_a_foreign_exception(function, arguments):
    function(**arguments)
    for name, value in arguments.items():
        with pytest.raises(UsageError):
            function(**arguments | {name: object()})
        for odd in spoiled(value):
            with suppress(RankproofError):
                function(**arguments | {name: odd})
