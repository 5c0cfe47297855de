"""Which host each rank is on, and how a blame names ranks and hosts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from rankproof.model.sweep import Blame
from rankproof.text import some
from rankproof.units import Spans, members, name_ranks

Edge = tuple[int, int]
"""A sender and a receiver."""

_HOSTS_IN_A_HEADLINE = 2


@dataclass(frozen=True)
class Hosts:
    """Which host each rank is on."""

    names: Sequence[str]
    """Each rank's host, or "" if it never said."""

    @classmethod
    def of(cls, roster: Mapping[str, Mapping[str, Spans]], ranks: int) -> "Hosts":
        """Read the hosts from a roster's facts."""
        names = {rank: host for host, spans in roster.get("host", {}).items() for rank in members(spans)}
        return cls([names.get(rank, "") for rank in range(ranks)])

    @cached_property
    def are_several(self) -> bool:
        return len(set(filter(None, self.names))) > 1

    def name(self, rank: int) -> str:
        return f"rank {rank}" + (f" ({self.names[rank]})" if self.are_several else "")

    def lead(self, *ranks: int) -> str:
        """Name ranks for a headline, where the host comes first: that is what an operator drains."""
        if self.are_several and (names := self.of_ranks(ranks)):
            return f"{some(names, _HOSTS_IN_A_HEADLINE)} ({name_ranks(ranks)})"
        return name_ranks(ranks)

    def ranks_on(self, host: str) -> tuple[int, ...]:
        return tuple(rank for rank, name in enumerate(self.names) if name == host)

    def of_ranks(self, ranks: Iterable[int]) -> tuple[str, ...]:
        known = (self.names[rank] for rank in ranks if 0 <= rank < len(self.names))
        return tuple(dict.fromkeys(filter(None, known)))

    def is_within(self, edge: Edge) -> bool:
        return self.names[edge[0]] == self.names[edge[1]]

    def blame(self, culprit: str, ranks: tuple[int, ...], headline: str, *lines: str) -> Blame:
        return Blame(culprit, ranks, lines, self.of_ranks(ranks), headline)

    def blame_missing(self, missing: tuple[int, ...], *, died: bool) -> Blame:
        """Blame the ranks that died or never came, or their host if they are all of its several ranks."""
        names = self.of_ranks(missing)
        is_host = self.are_several and len(missing) > 1 and len(names) == 1 and missing == self.ranks_on(names[0])
        headline = f"{self.lead(*missing)} {'died' if died else 'stopped responding'}"
        return self.blame("host" if is_host else "rank", missing, headline, f"at fault: {headline}")
