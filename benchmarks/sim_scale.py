"""How the report, and what rank 0 receives of the ranks' results, grow from 4 to 4,096 simulated ranks."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TypeVar

import msgspec

import rankproof
from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.evidence import BatchResult, Trial
from rankproof.collectives.options import Options
from rankproof.collectives.roster import Roster, introduce
from rankproof.collectives.sim.catalog import read_fault
from rankproof.collectives.sim.cluster import Cluster
from rankproof.collectives.sim.runner import SimRunner
from rankproof.comm.exchange import TreeExchange
from rankproof.comm.framing import wrap
from rankproof.model.cases import Case
from rankproof.report.saving import save_report
from rankproof.units import members, rough_size

T = TypeVar("T")

RANKS = (4, 16, 64, 256, 1024, 4096)
SCENARIOS = {"healthy": "none", "one bad rank": "zeroed:rank=1", "every rank wrong": "zeroed:rank=any"}
COUNTS = (35, 257)


class _Letters:
    """A mailbox for ranks that take their turns from the leaves up, and so need no answer from above."""

    def __init__(self) -> None:
        self._letters: dict[str, bytes] = {}
        self._last = b""

    def put(self, to: int, topic: str, message: bytes) -> None:
        self._letters[topic] = self._last = message

    def take(self, topic: str) -> bytes:
        return self._last if topic.startswith("down") else self._letters.pop(topic)


def received_by_rank_0(values: Sequence[T], merge: Callable[[T, T], T]) -> int:
    letters = _Letters()
    for rank in reversed(range(len(values))):
        exchange = TreeExchange(letters, rank, len(values))
        exchange.combine(values[rank], merge)
    return exchange.bytes_received


def own_outcomes(cluster: Cluster, spec: str) -> list[BatchResult]:
    """What each real rank would report of one batch. Every rank that fails examines its own buffer."""
    trials = [Trial(Case("all_gather", "int32", count), 1, serial=n, explain=True) for n, count in enumerate(COUNTS)]
    merged = SimRunner(cluster, [read_fault(spec)], Diagnoser(cluster.size, 30), 30).run(trials)
    outcomes = [replace(merged, failures={}) for _ in range(cluster.size)]
    for index, failure in merged.failures.items():
        for rank in members(failure.ranks):
            observation = replace(failure.observations[0], rank=rank)
            outcomes[rank].failures[index] = replace(failure, ranks=((rank, rank + 1),), observations=(observation,))
    return outcomes


def own_rosters(cluster: Cluster) -> list[Roster]:
    rosters = []
    for rank in range(cluster.size):
        own = ((rank, rank + 1),)
        backend = SimpleNamespace(rank=rank, size=cluster.size, device="host", libraries=(cluster.library,), facts={})
        roster = introduce(backend, Options(), None)
        rosters.append(replace(roster, facts=roster.facts | {"host": {f"sim-{rank // cluster.per_host}": own}}))
    return rosters


def report_size(ranks: int, spec: str) -> int:
    plan = {"ops": "all_gather", "dtypes": "int32", "sizes": [4 * count for count in COUNTS], "repeat": 1}
    report = rankproof.sweep(backend="sim", ranks=ranks, fault=spec, explain_time=1, **plan)
    with tempfile.TemporaryDirectory() as folder:
        save_report(Path(folder, "report.json"), report)
        return Path(folder, "report.json").stat().st_size


def main() -> None:
    print("| cluster | ranks | JSON report | rank 0 receives at the start | for a batch | flat gather / tree |")
    print("|---|---:|---:|---:|---:|---:|")
    at_start = {ranks: received_by_rank_0(own_rosters(Cluster(ranks)), Roster.merge) for ranks in RANKS}
    for name, spec in SCENARIOS.items():
        for ranks in RANKS:
            outcomes = own_outcomes(Cluster(ranks), spec)
            tree = received_by_rank_0(outcomes, BatchResult.merge)
            flat = sum(len(wrap(msgspec.json.encode(outcome))) for outcome in outcomes[1:])
            sizes = " | ".join(map(rough_size, (report_size(ranks, spec), at_start[ranks], tree)))
            print(f"| {name} | {ranks:,} | {sizes} | {flat / tree:.1f} |", flush=True)


if __name__ == "__main__":
    main()
