"""How much memory a plan takes, so that one which would not fit is refused before anything starts."""

from rankproof.collectives.options import Options
from rankproof.collectives.plan.profiles import largest_size
from rankproof.errors import UsageError
from rankproof.model.cases import OPS, Case
from rankproof.model.meaning import buffer_counts
from rankproof.units import MIB, plural, rough_size

BESIDES_BUFFERS = 150 * MIB
# deep has several calls in flight, or strides its buffers.
_DEEP_COPIES = 4


def buffer_memory(case: Case, ranks: int, options: Options) -> int:
    """The most bytes that one rank's buffers take, in a sweep whose largest case is this one."""
    copies = options.traits.buffer_copies
    if options.profile == "deep":
        copies *= _DEEP_COPIES
    return copies * sum(buffer_counts(case, case.group_size(ranks))) * case.itemsize


def check_fits(options: Options, ranks: int, local_ranks: int, available: int) -> None:
    """Refuse a sweep whose `local_ranks` on this machine would need more than `available` bytes."""
    sizes = {op: largest_size(options, op, ranks) for op in options.ops or OPS}
    if options.replay:
        sizes = {trial.case.op: trial.case.size for trial in sorted(options.replay, key=lambda trial: trial.case.size)}
    needs = {op: buffer_memory(Case(op, "uint8", size), ranks, options) for op, size in sizes.items()}
    op = max(needs, key=lambda op: needs[op])
    on_host = 0 if options.traits.is_on_gpu(None) else needs[op]  # A GPU says for itself when it is full.
    need = local_ranks * (on_host + BESIDES_BUFFERS)
    if need > available:
        raise UsageError(
            f"{op} of {rough_size(sizes[op])} needs {rough_size(need)} of memory for {plural(local_ranks, 'rank')} on "
            f"this machine, which has {rough_size(available)} free: lower --sizes, --max-size or -n"
        )
