"""How much memory a plan takes, so that one which would not fit is refused before anything starts."""

from rankproof.collectives.options import Options
from rankproof.collectives.plan.profiles import largest_size
from rankproof.errors import UsageError
from rankproof.model.cases import OPS, Case
from rankproof.model.meaning import buffer_counts
from rankproof.units import MIB, plural, rough_size

BESIDES_BUFFERS = 150 * MIB


def buffer_memory(case: Case, ranks: int, options: Options) -> int:
    """The most bytes that one rank's buffers take, in a sweep whose largest case is this one."""
    # MLX and JAX hold their own copy of each buffer, and so does torch of a list that it gives to NCCL.
    copies = 2 if options.backend.startswith(("mlx", "jax", "nccl")) else 1
    # deep has several calls in flight, or strides its buffers.
    copies *= 4 if options.profile == "deep" else 1
    return copies * sum(buffer_counts(case, case.group_size(ranks))) * case.itemsize


def check_fits(options: Options, ranks: int, local_ranks: int, available: int) -> None:
    sizes = {op: largest_size(options, op, ranks) for op in options.ops or OPS}
    if options.replay:
        sizes = {trial.case.op: trial.case.size for trial in sorted(options.replay, key=lambda trial: trial.case.size)}
    needs = {op: buffer_memory(Case(op, "uint8", size), ranks, options) for op, size in sizes.items()}
    op = max(needs, key=lambda op: needs[op])
    on_host = 0 if options.backend == "nccl" else needs[op]  # A GPU says for itself when it is full.
    need = local_ranks * (on_host + BESIDES_BUFFERS)
    if need > available:
        raise UsageError(
            f"{op} of {rough_size(sizes[op])} needs {rough_size(need)} of memory for {plural(local_ranks, 'rank')} on "
            f"this machine, which has {rough_size(available)} free: lower --sizes, --max-size or -n"
        )
