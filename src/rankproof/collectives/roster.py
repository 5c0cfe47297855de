"""Who the ranks are, and whether they all mean to run the same sweep."""

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rankproof.backends.protocol import ONE_GPU_PER_RANK, Backend
from rankproof.collectives.evidence import Halt
from rankproof.collectives.options import Options
from rankproof.jobs.joining import host_name
from rankproof.model.sweep import Library
from rankproof.units import Spans, members, merge_spans, name_ranks, spans_of
from rankproof.version import __version__

_STEERING = re.compile(
    r"(NCCL|TORCH_NCCL|GLOO|MPIR_CVAR|MPICH|I_MPI|UCX|UCC|FI|JACCL|MLX_JACCL|MLX_METAL)_\w+|XLA_FLAGS"
    r"|OMPI_MCA_(coll|btl|pml|mtl|op|mpi_yield)(_\w+)?"
)
_PRIVATE = re.compile(r"KEY|TOKEN|SECRET|PASS|PWD|AUTH|CRED|COOKIE|_RANK$|COORDINATOR|HOSTNAME|IBV_DEVICES$", re.I)
_LOGIN = re.compile(r"//[^/\s]*@")
_PER_RANK_OPTIONS = ("ranks", "timeout", "start_timeout", "baseline", "baseline_error", "perf")


@dataclass(frozen=True)
class Roster:
    """For each fact, which ranks hold which value. It grows with the distinct values, not with the ranks."""

    size: int
    libraries: tuple[Library, ...]
    facts: dict[str, dict[str, Spans]]
    memory: int = 0
    """The fewest bytes that any rank has free for its buffers."""

    def merge(self, other: "Roster") -> "Roster":
        facts = {name: dict(values) for name, values in self.facts.items()}
        for name, values in other.facts.items():
            known = facts.setdefault(name, {})
            for value, ranks in values.items():
                known[value] = merge_spans(known.get(value, ()) + ranks)
        return Roster(self.size, self.libraries, facts, min(self.memory, other.memory))

    def holders(self, fact: str) -> dict[str, tuple[int, ...]]:
        """The ranks of each value, the commonest first. Ranks without the fact hold "unset"."""
        held = {value: members(ranks) for value, ranks in self.facts.get(fact, {}).items()}
        if rest := sorted(set(range(self.size)).difference(*held.values())):
            held["unset"] = tuple(rest)
        return dict(sorted(held.items(), key=lambda item: (-len(item[1]), item[1])))

    def differing(self, prefix: str) -> list[str]:
        return [fact for fact in self.facts if fact.startswith(prefix) and len(self.holders(fact)) > 1]

    def odd_ranks(self, fact: str) -> tuple[int, ...]:
        return tuple(sorted(rank for ranks in list(self.holders(fact).values())[1:] for rank in ranks))

    def describe(self, fact: str) -> str:
        sides = [f"{value} on {self.name(ranks)}" for value, ranks in list(self.holders(fact).items())[:4]]
        return f"{fact.partition(':')[2]} is {', but '.join(sides)}"

    def usage_error(self) -> str | None:
        """Why some rank cannot run the sweep, if any cannot."""
        for reason, ranks in sorted(self.facts.get("usage error", {}).items()):
            return reason if len(members(ranks)) == self.size else f"on {self.name(members(ranks))}: {reason}"
        if shared := self._ranks_on_one_gpu():
            return f"{self.name(shared)} are on the same GPU. {ONE_GPU_PER_RANK}"
        return None

    def _ranks_on_one_gpu(self) -> list[int]:
        """Some ranks of one host that have one GPU. Virtual GPUs of different hosts may share a UUID."""
        gpus = [members(ranks) for ranks in self.facts.get("gpu", {}).values()]
        crowded = sorted(ranks for ranks in gpus if len(ranks) > 1)
        hosts = [set(ranks) for ranks in self.holders("host").values()] if crowded else []
        together = (sorted(host.intersection(ranks)) for ranks in crowded for host in hosts)
        return next((ranks for ranks in together if len(ranks) > 1), [])

    def name(self, ranks: Sequence[int]) -> str:
        """The ranks with their hosts."""
        wanted = set(ranks)
        hosts = [host for host, held in self.holders("host").items() if wanted.intersection(held)]
        return f"{name_ranks(ranks)} ({', '.join(hosts[:3])}{', ...' if len(hosts) > 3 else ''})"


def introduce(backend: Backend, options: Options, usage_error: str | None) -> Roster:
    """This rank's own entry. Facts under "plan:" must agree; those under "software:" and "variable:" should."""
    facts = {"host": host_name(), "device": backend.device, **backend.facts, "plan:rankproof's version": __version__}
    facts |= {f"software:{library.name}": library.version for library in backend.libraries}
    facts["software:Python"] = platform.python_version()
    if usage_error:
        facts["usage error"] = usage_error
    shared = {name: value for name, value in vars(options).items() if name not in _PER_RANK_OPTIONS}
    for name, value in (shared | (vars(options.perf) if options.perf else {})).items():
        facts[f"plan:--{name.replace('_', '-')}"] = _spell(value)
    for name, value in os.environ.items():
        if _STEERING.fullmatch(name) and not _PRIVATE.search(name):
            facts[f"variable:{name}"] = _LOGIN.sub("//", value)[:200].encode(errors="replace").decode()
    ranks = spans_of([backend.rank])
    held = {name: {value: ranks} for name, value in facts.items()}
    # Only `deep` sizes its plan by the memory.
    return Roster(backend.size, backend.libraries, held, backend.free_memory() if options.profile == "deep" else 0)


def find_disagreement(roster: Roster) -> Halt | None:
    """A halt if the ranks have different plans, with which they would make different calls and hang."""
    if not (differences := roster.differing("plan:")):
        return None
    first, *others = (roster.describe(fact) for fact in differences)
    odd = spans_of(rank for fact in differences for rank in roster.odd_ranks(fact))
    advice = "no case was run: start every rank with the same flags and the same release of rankproof"
    return Halt("disagreement", f"the ranks were started differently: {first}", odd, details=(*others, advice))


def _spell(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else "unset" if value is None else str(value)
