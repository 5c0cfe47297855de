"""The failures that each fault of the simulator gives, recorded once, for tests of how they are grouped.

Two faults are planted together by giving each a part of the plan, so that the true answer is known: two findings.
"""

from functools import cache
from itertools import permutations

from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.evidence import Trial
from rankproof.collectives.plan.profiles import why_unsupported
from rankproof.collectives.sim.catalog import CATALOG, read_fault
from rankproof.collectives.sim.cluster import build_cluster
from rankproof.collectives.sim.defaults import onset_of
from rankproof.collectives.sim.runner import SimRunner
from rankproof.model.cases import DTYPES, REDUCING_OPS, Case

# The others end the job, and so leave no failed cases to group.
FAULTS = [name for name, entry in CATALOG.items() if entry.kind not in ("hang", "crash", "disagreement")]
FAULTS.remove("error-on-one")

# Each says which cases the first fault of a pair strikes. The second strikes the others.
SPLITS = {
    "op": lambda case: case.op in REDUCING_OPS,
    "dtype": lambda case: DTYPES[case.dtype].is_integer,
    "size": lambda case: case.size < 512,
}
_FEWEST_FAILURES = 3


def _cases(fault):
    """Tiny counts, narrow types and other reductions are among them, since a fault is easily mistaken there."""
    settings = fault.settings
    large = min(onset_of(fault) + 4100, settings.upto or 1 << 30)
    for dtype in ("int32", "float32", "uint8", "bfloat16"):
        item = DTYPES[dtype].size
        counts = [1, 3, 35, 101, 1028 // item, large // item] if item == 4 else [2, 37, 1028 // item + 1]
        for op in settings.op[:2] or ("all_reduce", "all_gather", "send_recv"):
            reductions = settings.reduce or ("sum", "max", "prod") if op in REDUCING_OPS else [None]
            for number, reduction in enumerate(reductions):
                yield from (Case(op, dtype, count, reduction) for count in (counts[1::2] if number else counts))


@cache
def failures_of(name, ranks=3, seed=0):
    """One wrong call of each case is diagnosed, however long that takes."""
    fault = read_fault(name)
    cluster = build_cluster([fault], ranks)
    diagnoser = Diagnoser(ranks, budget=0)
    diagnoser.wants = lambda trial, already: not already
    runner = SimRunner(cluster, [fault], diagnoser, timeout=1)
    calls = 3 if fault.settings.rate == 1 else round(2 / fault.settings.rate)
    cases = [case for case in _cases(fault) if why_unsupported(case, cluster) is None]
    results = [runner.run([Trial(case, calls, seed, number * calls)]) for number, case in enumerate(cases)]
    return [failure for result in results for failure in result.failures.values()]


def pairs_of(failures_by_fault):
    """The failures of each two faults of different kinds, under each split that leaves both of them a few cases."""
    for split, is_first in SPLITS.items():
        for first, second in permutations(failures_by_fault, 2):
            ones = [failure for failure in failures_by_fault[first] if is_first(failure.case)]
            others = [failure for failure in failures_by_fault[second] if not is_first(failure.case)]
            if CATALOG[first].kind != CATALOG[second].kind and min(len(ones), len(others)) >= _FEWEST_FAILURES:
                yield (first, second, split), ones + others
