"""Refuses a plan that would not fit in memory, before anything starts."""

from rankproof.cases import OPS, Case
from rankproof.collectives.meaning import buffer_counts
from rankproof.collectives.options import Options
from rankproof.collectives.plan.profiles import largest_size
from rankproof.errors import UsageError
from rankproof.units import MIB, plural, rough_size

_BESIDES_BUFFERS = 150 * MIB


def check_fits(options: Options, ranks: int, local_ranks: int, available: int) -> None:
    sizes = {op: largest_size(options, op, ranks) for op in options.ops or OPS}
    if options.replay:
        sizes = {trial.case.op: trial.case.size for trial in sorted(options.replay, key=lambda trial: trial.case.size)}
    needs = {op: sum(buffer_counts(Case(op, "uint8", size), ranks)) for op, size in sizes.items()}
    op = max(needs, key=lambda op: needs[op])
    # MLX and JAX hold their own copy of each buffer; deep has several calls in flight, or strides its buffers.
    copies = (2 if options.backend.startswith(("mlx", "jax")) else 1) * (4 if options.profile == "deep" else 1)
    need = local_ranks * (copies * needs[op] + _BESIDES_BUFFERS)
    if need > available:
        raise UsageError(
            f"{op} of {rough_size(sizes[op])} needs {rough_size(need)} of memory for {plural(local_ranks, 'rank')} on "
            f"this machine, which has {rough_size(available)} free: lower --sizes, --max-size or -n"
        )
