"""Prints, as JSON, cases from a real back end's deep plan that a healthy library of any release passes.

A program, so that the tests' own process loads no framework: `sample_plan.py BACKEND RANKS HOW_MANY`.
"""

import random
import sys

import msgspec

from rankproof.backends.catalog import CATALOG
from rankproof.collectives.options import Options
from rankproof.collectives.plan.choice import plan_sweep
from rankproof.collectives.plan.profiles import why_unsupported
from rankproof.collectives.scripts.program import can_be_written
from rankproof.collectives.verdict.known import known_bugs


def open_alone(name):
    if name == "mpi":
        from rankproof.backends.mpi.backend import connect

        return connect(name, 60, None)
    if name == "gloo":
        import torch.distributed as dist

        from rankproof.backends.torch.backend import connect

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return connect(name, 60, None)
    if name == "jax":
        from rankproof.backends.jax.backend import JaxBackend

        return JaxBackend(owns_job=False)
    import mlx.core as mx

    from rankproof.backends.mlx.backend import MlxBackend

    return MlxBackend(name, mx.distributed.init(backend="ring"))


def main(name, ranks, how_many):
    backend = open_alone(name)
    backend.size, library = int(ranks), backend.libraries[0]
    dtypes = ("int32", "uint8", "bfloat16", "float64")
    plan = plan_sweep(Options(backend=name, profile="deep", dtypes=dtypes, max_size=840, repeat=1000), backend)
    bugs = [bug for bug in known_bugs() if bug.is_in(library)]
    cases = [
        case
        for case in (trial.case for trial in plan)
        if not (why_unsupported(case, backend) or case.values in ("nan", "overflow"))
        and can_be_written(case, CATALOG[name].dialect)
        and not any(bug.strikes(case) for bug in bugs)
    ]
    print(msgspec.json.encode([library, random.Random(0).sample(cases, int(how_many))]).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
