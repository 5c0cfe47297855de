"""How much memory a plan takes, so that one which would not fit is refused before anything starts."""

from dataclasses import replace

from rankproof.backends.protocol import Backend
from rankproof.collectives.options import Options
from rankproof.collectives.plan.hazards import BURST_BYTES
from rankproof.collectives.plan.huge import is_huge
from rankproof.collectives.plan.profiles import largest_size
from rankproof.collectives.plan.table import plan_rows, row_size
from rankproof.errors import UsageError
from rankproof.model.cases import OPS, Case
from rankproof.model.meaning import buffer_counts, round_bytes
from rankproof.units import MIB, plural, rough_size

# What must stay free on a GPU beside perf's buffers.
_DEVICE_RESERVE = 150 * MIB
# deep has several calls in flight, or strides its buffers.
_DEEP_COPIES = 4
# A huge case leaves this share of the free memory to the library's scratch space, a diagnosis and other programs.
_LEFT_FREE = 1 / 2


def buffer_memory(case: Case, ranks: int, options: Options) -> int:
    """The most bytes that one rank's buffers take, in a sweep whose largest case is this one."""
    copies = options.traits.buffer_copies
    calls = {case, case.swapped()}
    elements = sum(sum(buffer_counts(call, case.group_size(ranks))) for call in calls)
    if case.op == "broadcast" and case.partner is None:
        elements //= 2  # A rank has the input or the output.
    if case.overwrites_input:
        elements += buffer_counts(case, case.group_size(ranks))[0]
    if case.is_burst:
        return copies * elements * case.itemsize * case.depth // len(calls)
    if options.profile == "deep" and not is_huge(case, options, ranks):
        copies *= _DEEP_COPIES
    return copies * elements * case.itemsize


def must_skip(case: Case, ranks: int, options: Options, memory: int) -> bool:
    """Whether this is a huge case that ranks with `memory` free bytes each cannot afford."""
    return is_huge(case, options, ranks) and buffer_memory(case, ranks, options) > memory * (1 - _LEFT_FREE)


def check_fits(options: Options, ranks: int, local_ranks: int, available: int) -> None:
    """Refuse a sweep whose `local_ranks` on this machine would need more than `available` bytes."""
    case = _largest_case(options, ranks)
    # A GPU says for itself when it is full.
    on_host = 0 if options.traits.is_on_gpu(None) else buffer_memory(case, ranks, options)
    if options.perf and on_host:
        on_host += row_size(case, ranks)  # Libraries take up to that as scratch space, and perf's sizes are large.
    need = local_ranks * (on_host + options.traits.base_memory)
    if need > available:
        size, flags = (row_size(case, ranks), "-e or -g") if options.perf else (case.size, "--sizes, --max-size or -n")
        raise UsageError(
            f"{case.op} of {rough_size(size)} needs {rough_size(need)} of memory for "
            f"{plural(local_ranks, 'rank')} on this machine, which has {rough_size(available)} free: lower {flags}"
        )


def why_device_is_too_small(options: Options, backend: Backend) -> str | None:
    """Why this rank's GPU cannot hold the buffers of perf's largest size, if it cannot."""
    if not options.is_on_gpu:
        return None
    case = _largest_case(options, backend.size)
    # perf's forms of call are those that the library makes no copies for.
    need, free = buffer_memory(case, backend.size, options) // options.traits.buffer_copies, backend.free_memory()
    if need + _DEVICE_RESERVE <= free:
        return None
    size, needed = rough_size(row_size(case, backend.size)), rough_size(need + _DEVICE_RESERVE)
    return f"{case.op} of {size} needs {needed} on a GPU that has {rough_size(free)} free: lower -e"


def _largest_case(options: Options, ranks: int) -> Case:
    if options.perf:
        return max(plan_rows(options, ranks), key=lambda case: case.size)
    pace = "burst-overwrite" if options.sizes and "burst" in (options.paces or ()) else "steady"
    cases = [Case(op, "uint8", largest_size(options, op, ranks), pace=pace) for op in options.ops or OPS]
    if "burst" in options.chosen_paces and pace == "steady":
        cases += [_largest_planned_burst(case, ranks) for case in cases]
    return max([trial.case for trial in options.replay] or cases, key=lambda case: buffer_memory(case, ranks, options))


def _largest_planned_burst(steady: Case, ranks: int) -> Case:
    """Bursts that the user has not asked for by size and pace are kept within `BURST_BYTES`."""
    burst = replace(steady, pace="burst-overwrite")
    while burst.count > 1 and round_bytes(burst, ranks) > BURST_BYTES:
        burst = replace(burst, count=burst.count // 2)
    return burst
