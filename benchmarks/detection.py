"""Who catches and who explains each fault of the simulator's catalog. docs/detection.md gives the method.

The other checkers here are models of their data and their comparison, not their code. Nothing in this is a timing.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

import rankproof
from rankproof.backends.protocol import Request, View
from rankproof.collectives.sim.catalog import CATALOG, read_fault
from rankproof.collectives.sim.cluster import build_cluster
from rankproof.collectives.sim.defaults import onset_of
from rankproof.collectives.sim.fault import PlantedFault, Stage
from rankproof.collectives.sim.peers import HeldPeers
from rankproof.collectives.sim.sabotage import Saboteur
from rankproof.model import meaning
from rankproof.model.cases import DTYPES, REDUCING_OPS, Array, Case

RANKS = 4
# A fault that stops a call shows whatever the data, and ranks with different flags are a matter of one's own flags.
DATA_FAULTS = [name for name, entry in CATALOG.items() if entry.stage not in (Stage.HALT, Stage.START)]
CAUGHT, MISSED, UNREACHED = "caught", "**missed**", "-"
_FENCE = 4096


@dataclass(frozen=True)
class Moment:
    """All that a checker's data may depend on."""

    case: Case
    case_number: int
    call: int
    rank: int
    ranks: int
    index: Array


@dataclass(frozen=True)
class Checker:
    name: str
    fill: Callable[[Moment], Array]
    dtypes: tuple[str, ...] = ("int32", "float32")
    relative: float = 0.0
    absolute: float = 0.0
    """The errors that it allows in floats."""
    gather_grain: int = 1


def _random(*key: int) -> np.random.Generator:
    return np.random.default_rng(key)


def _hashed(at: Moment) -> Array:
    """Exact in a sum, the same in every repeat of a case, and the same at every position of a float avg."""
    limit = 2 ** DTYPES[at.case.dtype].digits // at.ranks
    values = _random(at.case_number, at.rank).integers(1, limit, len(at.index))
    return np.full(len(at.index), values[0]) if at.case.reduce == "avg" else values


def _osu(at: Moment) -> Array:
    if at.case.reduce is not None:
        return (at.index % 100 + 1) * (at.call + 1)
    return np.full(len(at.index), (at.rank + 1) * (at.call + 1))


def _fresh(at: Moment) -> Array:
    """New in every call, and as wide as an exact sum allows."""
    limit = 2 ** DTYPES[at.case.dtype].digits // at.ranks
    return _random(at.case_number, at.call, at.rank).integers(-limit + 1, limit, len(at.index))


def _uniform(at: Moment) -> Array:
    return _random(at.case_number, at.call, at.rank).uniform(0.5, 1, len(at.index))


_TOLERANT = Checker("bfloat16, 2%", _uniform, ("bfloat16",), relative=0.02)
_EXACT = Checker("int32, exact", _fresh, ("int32",))
CHECKERS = (
    Checker("constant (PARAM)", lambda at: np.ones(len(at.index))),
    Checker("rank only", lambda at: np.full(len(at.index), at.rank + 1)),
    Checker("OSU", _osu, absolute=0.999),
    Checker("IMB", lambda at: 0.1 * (at.rank + 1) + at.index, ("float32",), relative=0.01),
    Checker("nccl-tests", _hashed, gather_grain=16),
    _TOLERANT,
    _EXACT,
)


@dataclass(frozen=True)
class Plan:
    """The same for every checker, but for the dtypes that it has."""

    ops: tuple[str, ...]
    reduce: tuple[str, ...]
    sizes: tuple[int, ...]
    repeat: int


def plan_for(fault: PlantedFault) -> Plan:
    settings = fault.settings
    ops = settings.op[:2] or ("all_reduce", "all_gather")
    sizes = (140, 4100, min(onset_of(fault) + 8204, settings.upto or 1 << 30))
    return Plan(ops, settings.reduce or ("sum",), tuple(sorted(set(sizes))), max(3, round(2 / settings.rate)))


def _cases(checker: Checker, plan: Plan) -> Iterator[Case]:
    for dtype in checker.dtypes:
        for op in plan.ops:
            for reduction in plan.reduce if op in REDUCING_OPS else (None,):
                grain = checker.gather_grain if op in ("all_gather", "gather") else 1
                if reduction is None or reduction in DTYPES[dtype].reductions:
                    yield from (
                        Case(op, dtype, size // grain * grain // DTYPES[dtype].size, reduction) for size in plan.sizes
                    )


def is_caught(checker: Checker, spec: str, ranks: int = RANKS) -> bool:
    fault = read_fault(spec)
    plan, saboteur = plan_for(fault), Saboteur([fault], build_cluster([fault], ranks))
    for number, case in enumerate(_cases(checker, plan)):
        for repeat in range(plan.repeat):
            indices = (np.arange(meaning.input_count(case, ranks, rank)) for rank in range(ranks))
            moments = (Moment(case, number, repeat, rank, ranks, index) for rank, index in enumerate(indices))
            inputs = [
                (checker.fill(at) if len(at.index) else at.index).astype(DTYPES[case.dtype].numpy) for at in moments
            ]
            if not all(_judge_call(checker, saboteur, case, inputs)):
                return True
    return False


def _judge_call(checker: Checker, saboteur: Saboteur, case: Case, inputs: list[Array]) -> Iterator[bool]:
    """Whether each rank's output passes."""
    dtype, ranks, call = DTYPES[case.dtype], len(inputs), saboteur.begin(case)
    peers = HeldPeers(case, [data.view(np.uint8) for data in inputs])
    exact = HeldPeers(replace(case, dtype="float64"), [data.astype(np.float64) for data in inputs])
    for rank in (rank for rank in range(ranks) if meaning.has_output(case, rank)):
        right = exact.output(case.reduce, meaning.flows(case, ranks, rank)).view(np.float64)
        # Cleared before each call, with room around it that nobody looks at.
        target = View(np.zeros(len(right) * dtype.size + 2 * _FENCE, np.uint8), _FENCE, dtype, right.shape, (1,))
        source = View(inputs[rank].copy().view(np.uint8), 0, dtype, inputs[rank].shape, (1,))
        saboteur.deliver(call, rank, Request(case, source, target, (), ()), peers)
        allowed = (checker.relative * abs(right) + checker.absolute) * (not dtype.is_integer)
        with np.errstate(invalid="ignore"):
            passes = np.all(abs(target.numpy().astype(np.float64) - right) <= allowed)
        yield bool(passes)


def try_checker(checker: Checker, name: str) -> str:
    """A fault that changes no output in the checker's dtypes, even of fresh random data, is no miss of its data."""
    if is_caught(checker, name):
        return CAUGHT
    reached = CATALOG[name].stage is Stage.MEMORY or is_caught(Checker("", _fresh, checker.dtypes), name)
    return MISSED if reached else UNREACHED


def try_rankproof(spec: str, ranks: int = RANKS, dtypes: str = "int32,float32") -> list[str]:
    """The kinds of its findings."""
    plan = vars(plan_for(read_fault(spec)))
    report = rankproof.sweep(backend="sim", ranks=ranks, fault=spec, dtypes=dtypes, explain_time=1, **plan)
    return [finding.kind for finding in report.findings]


def _tolerance_rows() -> Iterator[list[object]]:
    """One rank left out of a sum, as the ranks grow. The simulator adds in rank order, rounding as a ring does."""
    healthy, faulty = "none:op=all_reduce", "miscounted:op=all_reduce"
    for ranks in (4, 16, 64, 256):
        row: list[object] = [ranks]
        for checker in (*(replace(_TOLERANT, relative=share) for share in (0.02, 0.1)), _EXACT):
            alarm = is_caught(checker, healthy, ranks)
            row.append("**false alarm**" if alarm else CAUGHT if is_caught(checker, faulty, ranks) else MISSED)
        alarm = bool(try_rankproof(healthy, ranks, "bfloat16"))
        yield [*row, "**false alarm**" if alarm else ", ".join(try_rankproof(faulty, ranks, "bfloat16")) or MISSED]


def _print_table(columns: list[str], rows: list[list[object]]) -> None:
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()


def main() -> None:
    theirs = {checker.name: {name: try_checker(checker, name) for name in DATA_FAULTS} for checker in CHECKERS}
    ours = {name: try_rankproof(name) for name in DATA_FAULTS}
    totals: list[list[object]] = []
    for checker in CHECKERS:
        counts, alarm = Counter(theirs[checker.name].values()), is_caught(checker, "none")
        totals.append(
            [checker.name, counts[CAUGHT], counts[MISSED], counts[UNREACHED], 0, "fails" if alarm else "passes"]
        )
    caught = sum(map(bool, ours.values()))
    true = sum(kinds[:1] == [CATALOG[name].kind] for name, kinds in ours.items())
    totals.append(
        ["**rankproof**", caught, len(ours) - caught, 0, true, "fails" if try_rankproof("none") else "passes"]
    )
    _print_table(
        [f"of {len(ours)} faults", "caught", "missed", "not reached", "true kind given", "with no fault"], totals
    )
    rows: list[list[object]] = [
        [f"`{name}`", CATALOG[name].kind, *(results[name] for results in theirs.values()), ", ".join(kinds) or MISSED]
        for name, kinds in ours.items()
    ]
    columns = ["ranks", "bfloat16, 2%", "bfloat16, 10%", "int32, exact", "rankproof, in bfloat16"]
    _print_table(columns, list(_tolerance_rows()))
    _print_table(["fault", "true kind", *theirs, "rankproof says"], rows)


if __name__ == "__main__":
    main()
