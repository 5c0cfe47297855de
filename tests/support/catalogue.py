"""Small plans that reach each fault of the simulator's catalogue, so that all of them can be tried in seconds."""

from rankproof.collectives.sim.catalogue import CATALOGUE, read_fault
from rankproof.collectives.sim.fault import Stage

RANKS = 3
ENDS_THE_JOB = [name for name, entry in CATALOGUE.items() if entry.stage is Stage.HALT and name != "error"]
_SIZES = {
    "mlx-3451": [(1 << 20) + 4100],
    "nccl-2001": [800 << 10],
    "nccl-tests-167": [66_000],
    "misplaced": [33_000],
    "error": [33_000],
    "wrong-wire": [33_000],
    "zeroed-page": [13_000],
    "stale-size": [1028, 4100],
    "stale-dtype": [1028],
}


def narrow_plan(name):
    """The arguments of `rankproof.sweep`: one op and one reduction, at a size or two."""
    settings = read_fault(name).settings
    sums = settings.reduce or (settings.op or ("all_reduce",))[0] == "all_reduce"
    return {
        "ops": settings.op[:1] or ["all_reduce" if sums else "all_gather"],
        "dtypes": settings.dtype or ["int32", "float32"][: 1 + (name == "stale-dtype")]
        if "avg" not in settings.reduce
        else ["float32"],
        "reduce": settings.reduce or ["sum"],
        "sizes": _SIZES.get(name, [4100]),
        "repeat": 3 if settings.rate == 1 else round(4 / settings.rate),
        "explain_time": 1,
    }


def as_flags(plan):
    return [
        word
        for key, value in plan.items()
        for word in (f"--{key.replace('_', '-')}", value if isinstance(value, int) else ",".join(map(str, value)))
    ]
