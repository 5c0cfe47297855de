"""Infers who holds which part of the model, and who shares a batch.

Tensors are replicas if the script treats them so: it declares it, or gives them one gradient. They are not if what
they compute is routed or joined between the ranks. With no evidence either way they are taken for replicas, which
`--private` can overrule. A name only says which tensors to compare.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from math import prod

from rankproof.gradients.checks.exchanges import Exchanges, elements, is_routed, is_summed
from rankproof.gradients.checks.likeness import at_stage, cluster, gap, share_a_batch
from rankproof.gradients.records import CollectiveCall, Gradient, Trace
from rankproof.interception.private import is_named_by
from rankproof.model.grad import ParameterPlacement
from rankproof.units import name_ranks

_EQUAL_VALUES = 1e-6
_EQUAL_GRADIENTS = 1e-5
_OTHER_WORK = 1e-2
_DECLARED_BY = {"ddp": "DDP wraps them", "fsdp": "FSDP shards them", "dtensor": "their DTensor placements"}


@dataclass(eq=False)
class Copy:
    """One rank's tensor of some name, with its record in each step."""

    rank: int
    name: str
    steps: dict[int, Gradient] = field(default_factory=dict)

    @property
    def first(self) -> Gradient:
        return next(iter(self.steps.values()))

    @property
    def first_pass(self) -> int | None:
        """The first backward pass that reached it."""
        return next((min(gradient.local) for gradient in self.steps.values() if gradient.local), None)

    @property
    def has_gradient(self) -> bool:
        return any(gap(gradient.final, None) for gradient in self.steps.values())

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


@dataclass(frozen=True)
class Relation:
    """Whether two tensors are one parameter, and on what evidence."""

    is_same: bool
    evidence: str
    is_guess: bool = False
    is_expert: bool = False


@dataclass(eq=False)
class Holding:
    """One parameter, and the ranks' copies or shards of it."""

    copies: list[Copy]
    relation: Relation
    has_namesakes: bool = False
    """Whether other ranks have another parameter under this name."""

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(copy.rank for copy in self.copies)

    @property
    def names(self) -> str:
        return " = ".join(dict.fromkeys(copy.name for copy in self.copies))

    @property
    def label(self) -> str:
        return f"{self.names} on {name_ranks(self.ranks)}" if self.has_namesakes else self.names


class Topology:
    """Who holds each parameter, and which ranks work on one batch."""

    def __init__(self, traces: Sequence[Trace], copies: Sequence[Copy], private: Sequence[str]) -> None:
        """`private` has the patterns of `--private`."""
        self.exchanges = Exchanges(traces)
        self._traces, self._private = traces, private
        self._siblings: dict[tuple[int, str], dict[str, Copy]] = defaultdict(dict)
        namesakes: dict[str, list[Copy]] = defaultdict(list)
        for copy in copies:
            self._siblings[copy.rank, copy.module][copy.name] = copy
            namesakes[copy.name].append(copy)
        self.holdings = [holding for group in namesakes.values() for holding in self._group(group)]
        self.unmatched = [pattern for pattern in private if not any(_matches(copy, pattern) for copy in copies)]
        if self.exchanges:
            self._tie()

    @cached_property
    def batches(self) -> list[list[int]]:
        """The sets of ranks that work on one batch: they compute one loss in every pass, or are a pipeline."""
        passes = [list(trace.training_passes.values()) for trace in self._traces]

        def are_alike(a: int, b: int) -> bool:
            common = min(len(passes[a]), len(passes[b]))
            has_loss = common > 0 and any(backward.objective is not None for backward in passes[a])
            return has_loss and share_a_batch(passes[a][:common], passes[b][:common])

        def are_one_pipeline(a: int, b: int) -> bool:
            return self.exchanges.links(a, b) and self.exchanges.are_stages(a, b)

        return cluster(range(len(passes)), lambda a, b: are_alike(a, b) or are_one_pipeline(a, b))

    def split_work(self, a: int, b: int) -> bool:
        """Whether two ranks need the same batch, since each computes another part of its gradient.

        An expert is no such part: every rank's tokens reach it anyway.
        """
        if not self.exchanges.links(a, b):
            return False
        for holding in self.holdings:
            mine, theirs = (next((c.first for c in holding.copies if c.rank == rank), None) for rank in (a, b))
            if mine and theirs:
                passes = zip(mine.local.values(), theirs.local.values(), strict=False)
                if mine.managed == "dtensor" or any(gap(x, y) > _OTHER_WORK for x, y in passes):
                    return True
            elif (mine or theirs) and not holding.relation.is_expert:
                return True
        return False

    def placements(self) -> tuple[ParameterPlacement, ...]:
        """For the report: the parameters that are held alike, together."""
        alike: dict[tuple[str, str, int], list[Holding]] = defaultdict(list)
        for holding in self.holdings:
            alike[_role(holding), holding.relation.evidence, len(holding.ranks)].append(holding)
        return tuple(
            ParameterPlacement(
                parameters=tuple(dict.fromkeys(holding.names for holding in holdings)),
                groups=tuple(sorted({holding.ranks for holding in holdings})),
                role=role,
                evidence=evidence,
            )
            for (role, evidence, _), holdings in alike.items()
        )

    def _group(self, namesakes: list[Copy]) -> list[Holding]:
        """Sort the tensors of one name into parameters. Each declared mesh is compared by its first rank."""
        holdings: list[Holding] = []
        apart = Relation(False, "no other rank has them")
        for mesh in cluster(namesakes, lambda a, b: b.rank in a.first.mesh):
            for holding in holdings:
                relation = self._relate(holding.copies[0], mesh[0])
                if relation.is_same:
                    holding.copies += mesh
                    holding.relation = relation
                    break
                apart = relation
            else:
                holdings.append(Holding(mesh, Relation(True, _DECLARED_BY.get(mesh[0].first.managed, ""))))
        for holding in holdings:
            holding.has_namesakes = len(holdings) > 1
            if len(holding.copies) == 1:
                holding.relation = apart
        return holdings

    def _relate(self, a: Copy, b: Copy) -> Relation:
        """The first rule that applies decides."""
        if a.first.shape != b.first.shape:
            return Relation(False, "their shapes differ")
        if _share_a_gradient(a, b):
            return Relation(True, "they get one gradient")
        if any(_matches(a, pattern) for pattern in self._private):
            return Relation(False, "--private")
        if "ignored" in (a.first.managed, b.first.managed):
            return Relation(False, "DDP is told to ignore them")
        if a.first_pass is None and b.first_pass is None:
            return _relate_untraced(a, b)
        if any(copy.first_pass is None and not copy.has_gradient for copy in (a, b)):
            return Relation(False, "only some ranks use them")
        if not self.exchanges.are_peers(a.rank, b.rank):
            if self.exchanges.are_stages(a.rank, b.rank):
                return Relation(False, "they are stages of a pipeline")
            if all(is_routed(*self._around(copy)) for copy in (a, b)):
                return Relation(False, "activations are routed through them", is_expert=True)
            if self._is_shard(a, b):
                return Relation(False, "they differ, and their results are joined")
        return Relation(True, "nothing shows them to be parts", is_guess=True)

    def _around(self, copy: Copy) -> tuple[list[CollectiveCall], list[CollectiveCall]]:
        return self.exchanges.around(copy.rank, (copy.first_pass or 1) - 1, copy.first.first_use)

    def _is_shard(self, a: Copy, b: Copy) -> bool:
        """Whether two tensors are different parts of one layer."""
        after = self._around(a)[1]
        if _start_equal(a, b):
            # A bias starts as zeros in every shard, and is cut as its layer's weight is, unless it is added later.
            mine, theirs = self._siblings[a.rank, a.module], self._siblings[b.rank, b.module]
            pairs = [(mine[name], theirs[name]) for name in mine.keys() & theirs.keys()]
            return not a.first.is_random and any(
                not _start_equal(x, y) and self._around(x)[1] == after and self._is_shard(x, y) for x, y in pairs
            )
        if is_summed(after):
            return True
        # Ranks that gather the results of different batches are data-parallel, as in a contrastive loss.
        inputs = {self._traces[copy.rank].backwards[copy.first_pass].inputs for copy in (a, b) if copy.first_pass}
        return bool(after) and (len(inputs) == 1 or elements(after[0]) == prod(a.first.shape))

    def _tie(self) -> None:
        """Merge parameters that stages of one model hold under different names, as tied embeddings are."""
        for a, b in list(self._ties()):
            if a in self.holdings and b in self.holdings and set(a.ranks).isdisjoint(b.ranks):
                self.holdings.remove(b)
                a.copies += b.copies
                a.has_namesakes = a.has_namesakes and b.has_namesakes
                is_reduced = _share_a_gradient(a.copies[0], b.copies[0])
                evidence = "they get one gradient" if is_reduced else "they alone start with the same random values"
                a.relation = Relation(True, evidence, is_guess=not is_reduced)

    def _ties(self) -> Iterator[tuple[Holding, Holding]]:
        """Stages that are built from one seed or cloned have all their matrices in common, and tied ones just one."""
        stages: dict[tuple[int, ...], list[Holding]] = defaultdict(list)
        for holding in self.holdings:
            if holding.copies[0].first.is_random:
                stages[holding.ranks].append(holding)
        for (ranks, mine), (others, theirs) in combinations(stages.items(), 2):
            if not set(ranks).isdisjoint(others):
                continue
            finals = {b.copies[0].first.final: b for b in theirs if b.copies[0].has_gradient}
            reduced = ((a, finals.get(a.copies[0].first.final)) for a in mine)
            yield from ((a, b) for a, b in reduced if b and _share_a_gradient(a.copies[0], b.copies[0]))
            values = {b.copies[0].first.value: b for b in _matrices(theirs)}
            equal = [(a, values[a.copies[0].first.value]) for a in _matrices(mine) if a.copies[0].first.value in values]
            if len(equal) == 1 and len(_matrices(mine)) + len(_matrices(theirs)) > 2:
                is_private = any(_matches(tied.copies[0], pattern) for tied in equal[0] for pattern in self._private)
                if not is_private and all(tied.copies[0].has_gradient for tied in equal[0]):
                    yield equal[0]


def _matrices(holdings: Sequence[Holding]) -> list[Holding]:
    return [holding for holding in holdings if len(holding.copies[0].first.shape) > 1]


def _role(holding: Holding) -> str:
    if any(copy.first.value.part for copy in holding.copies):
        return "sharded"
    return "replicated" if len(holding.copies) > 1 else "private"


def _matches(copy: Copy, pattern: str) -> bool:
    """A pattern may name a parameter with or without the script's variable for the model."""
    names = (copy.name, str(copy.first.name), copy.first.name.path)
    return any(is_named_by(name, pattern) for name in names)


def _start_equal(a: Copy, b: Copy) -> bool:
    return gap(a.first.value, b.first.value) < _EQUAL_VALUES


def _share_a_gradient(a: Copy, b: Copy) -> bool:
    """Whether some step gave both one gradient, either by a reduction or because they are equal anyway."""
    for step in a.steps.keys() & b.steps.keys():
        x, y = a.steps[step], b.steps[step]
        is_reduced = prod(x.shape) > 1 and list(x.local.values()) != list(y.local.values())
        if x.shape != y.shape or not gap(x.final, None) or not (is_reduced or _start_equal(a, b)):
            continue
        if min(gap(x.final, y.final), gap(at_stage(x, "last read"), at_stage(y, "last read"))) < _EQUAL_GRADIENTS:
            return True
    return False


def _relate_untraced(a: Copy, b: Copy) -> Relation:
    """For tensors that no backward pass reaches, as ZeRO's and FSDP1's flat shards, only values are evidence."""
    if _start_equal(a, b) and (a.first.is_random or not (a.has_gradient or b.has_gradient)):
        return Relation(True, "they start equal", is_guess=True)
    return Relation(False, "they are shards that a framework fills in")
