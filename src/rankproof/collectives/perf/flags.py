"""Turns nccl-tests' flags into a run's options, and refuses what cannot be run as they ask."""

import os
import re
from collections.abc import Collection
from fractions import Fraction
from itertools import islice

from rankproof.collectives import options as checks
from rankproof.collectives.options import Options
from rankproof.collectives.perf.baseline import check_comparable
from rankproof.collectives.plan.table import sizes_of
from rankproof.errors import UsageError
from rankproof.model.cases import ROOTED_OPS
from rankproof.model.perf import TYPE_NAMES, PerfSettings
from rankproof.units import GIB, KIB, MIB

MOST_ITERATIONS = 1_000_000
# A report with a figure past 2**64 is taken for damaged, and could not be read back.
_MOST_BUSBW = 1e18
_MOST_SIZES = 10_000
_REDUCTIONS = ("sum", "prod", "max", "min", "avg")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?(?:e\+?\d\d?)?)\s*([kmg]?)i?b?", re.ASCII)
_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB}
_ZERO = r"(0[xb])?0+"
# Each with a pattern for the values that change nothing, which scripts often set, and what to do about any other.
_VARIABLES_LACKED = {
    "NCCL_TESTS_MIN_BW": (r"0*\.?0*", "use --min-busbw"),
    "NCCL_TESTS_SPLIT": (rf"((and|&) *{_ZERO}|(mod|%) *1)?", "start a job for each group"),
    "NCCL_TESTS_SPLIT_MASK": (rf"({_ZERO})?", "start a job for each group"),
    "NCCL_TESTS_DEVICE": (None, "use CUDA_VISIBLE_DEVICES"),
}


def check_op(name: str) -> str:
    """The op that a name spells, which may be that of a program of nccl-tests."""
    name = name.strip().lower().removesuffix("_mpi").removesuffix("_perf")
    if "," in name:
        raise UsageError(f"perf times one op, not {name!r}: run it once for each")
    return (checks.check_ops(name) or ())[0]


def parse_bytes(text: str, flag: str) -> int:
    """Read a size as nccl-tests does: K, M and G are binary, whether or not an i or a B follows."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise UsageError(f"{flag}: {text!r} is not a size: give bytes, plain or in K, M or G, such as 8, 32K or 1G")
    return int(Fraction(match[1]) * _UNITS[match[2]])


def check_datatype(name: str) -> tuple[str, ...]:
    ours = {theirs: dtype for dtype, theirs in TYPE_NAMES.items()}
    return tuple(TYPE_NAMES) if name == "all" else checks.check_dtypes(ours.get(name, name)) or ()


def check_reduction(name: str) -> tuple[str, ...]:
    if name == "mulsum":
        raise UsageError(f"perf lacks nccl-tests' -o mulsum: choose from {', '.join(_REDUCTIONS)} or all")
    return _REDUCTIONS if name == "all" else checks.check_reductions(name) or ()


def check_root(root: str) -> int | None:
    if root in ("all", "-1"):
        return None
    if not re.fullmatch(r"[0-9]{1,9}", root):
        raise UsageError(f"-r must be a rank or `all`, not {root!r}")
    return int(root)


def check_settings(settings: PerfSettings, replaced: Collection[str]) -> PerfSettings:
    """Refuse flags that are out of range or contradict each other. `replaced` are the ops that --call names."""
    checks.check_number("-n", settings.iters, 1, MOST_ITERATIONS)
    checks.check_number("-a", settings.average, 0, 3)
    counts = {"-w": settings.warmup_iters, "-c": settings.check, "-N": settings.run_cycles, "-f": settings.stepfactor}
    for flag, number in counts.items():
        checks.check_number(flag, number, 0, MOST_ITERATIONS)
    if settings.minbytes > settings.maxbytes:
        raise UsageError(f"-b is {settings.minbytes} bytes, above -e, which is {settings.maxbytes}: give both")
    if (settings.minbytes if settings.stepfactor > 1 else settings.stepbytes) == 0:
        raise UsageError(f"the sizes would never grow with {'-b 0 and -f' if settings.stepfactor > 1 else '-i 0'}")
    if next(islice(sizes_of(settings), _MOST_SIZES, None), None) is not None:
        raise UsageError(f"that is more than {_MOST_SIZES:,} sizes: use -f 2, or a larger -i")
    if settings.min_busbw is not None and not 0 <= settings.min_busbw < _MOST_BUSBW:
        raise UsageError(f"--min-busbw must be a figure in GB/s, not {settings.min_busbw}")
    if not settings.run_cycles and (settings.min_busbw is not None or settings.baseline or settings.find_slow):
        raise UsageError("-N 0 never ends, and --min-busbw, --baseline and --find-slow apply at the end: give a count")
    if others := [op for op in replaced if op != settings.op]:
        raise UsageError(f"--call names {others[0]}, but this run times {settings.op}")
    _check_variables()
    return settings


def _check_variables() -> None:
    """Refuse any variable of nccl-tests that would change its run."""
    for name, (neutral, advice) in _VARIABLES_LACKED.items():
        value = os.environ.get(name)
        if value is not None and not (neutral and re.fullmatch(neutral, value.strip().lower())):
            raise UsageError(f"{name} is set, and perf lacks that setting of nccl-tests: unset it, and {advice}")


def check_for_ranks(options: Options, ranks: int) -> None:
    """Refuse what shows only once the back end and the number of ranks are known."""
    settings, baseline = options.perf, options.baseline
    if settings is None:
        return
    if options.baseline_error:
        raise UsageError(options.baseline_error)
    if settings.op in ROOTED_OPS and (settings.root or 0) >= ranks:
        raise UsageError(f"-r is {settings.root}, but the ranks of this job are 0 to {ranks - 1}")
    if baseline is not None:
        check_comparable(baseline, options, settings, ranks)
