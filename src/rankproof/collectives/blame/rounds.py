"""Which pairs of ranks a survey tries, and which of them can run side by side."""

from collections.abc import Iterable
from itertools import combinations

from rankproof.model.hosts import Edge, Hosts

MOST_RANKS_IN_FULL = 16
"""With more ranks than this, each is paired with only a few others, and a report lists only the bad links."""


def choose_pairs(hosts: Hosts) -> list[Edge]:
    """All pairs if they are few. Otherwise each rank's neighbours, its like on the next host, and ranks far away."""
    size = len(hosts.names)
    if size <= MOST_RANKS_IN_FULL:
        # Pairs with the same sum share no rank, so in this order they fill the fewest rounds.
        return sorted(combinations(range(size), 2), key=lambda pair: sum(pair) % size)
    distances = (len(hosts.ranks_on(hosts.names[0])) % size or 1, size // 2, 1, size // 3)
    pairs = ((rank, (rank + distance) % size) for distance in distances for rank in range(size))
    return list(dict.fromkeys((min(pair), max(pair)) for pair in pairs))


def in_rounds(pairs: Iterable[Edge]) -> list[list[Edge]]:
    """Put each pair in the first round that has both of its ranks free."""
    rounds: list[list[Edge]] = []
    busy_ranks: list[set[int]] = []
    for pair in pairs:
        number = next((number for number, busy in enumerate(busy_ranks) if busy.isdisjoint(pair)), len(rounds))
        if number == len(rounds):
            rounds.append([])
            busy_ranks.append(set())
        rounds[number].append(pair)
        busy_ranks[number].update(pair)
    return rounds
