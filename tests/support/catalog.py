"""Small plans that reach each fault of the simulator's catalog, so that all of them can be tried in seconds."""

from rankproof.collectives.api import execute
from rankproof.collectives.options import Options
from rankproof.collectives.sim.catalog import CATALOG, read_fault
from rankproof.collectives.sim.defaults import onset_of
from rankproof.collectives.sim.fault import Stage
from rankproof.collectives.tokens import decode
from rankproof.progress import Progress

RANKS = 3
ENDS_THE_JOB = [name for name, entry in CATALOG.items() if entry.stage is Stage.HALT and name != "error"]


def narrow_plan(name):
    """The arguments of `rankproof.sweep`: one op, at a size or two, with little time for shrinking."""
    fault = read_fault(name)
    settings = fault.settings
    size = min(onset_of(fault) + 4100, settings.upto or 1 << 30)
    usual = ["float32"] if "avg" in settings.reduce else ["int32", "float32"] if settings.pool == "size" else ["int32"]
    return {
        "ops": settings.op[:1] or ["all_reduce" if settings.reduce else "all_gather"],
        "dtypes": settings.dtype or usual,
        "reduce": settings.reduce or ["sum"],
        "sizes": [1028, size] if fault.remembers else [size],
        "repeat": 3 if settings.rate == 1 else round(4 / settings.rate),
        "pace": "steady",
        "explain_time": 0.15,
    }


def as_flags(plan):
    spelled = {
        key: ",".join(map(str, value)) if isinstance(value, list | tuple) else value for key, value in plan.items()
    }
    return [word for key, value in spelled.items() for word in (f"--{key.replace('_', '-')}", value)]


def replay_status(token, *, with_fault=True):
    """The exit status of `rankproof replay`, without the time that it spends on shrinking."""
    recorded = decode(token)
    faults = tuple(recorded.settings.values()) if with_fault else ()
    options = Options(
        backend=recorded.backend, ranks=recorded.ranks, replay=recorded.trials, faults=faults, explain_time=0.001
    )
    return execute(options, Progress()).exit_status
