"""What the user asked a sweep to do, checked."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from rankproof.backends.catalog import CATALOG, choose_backend, traits_of
from rankproof.backends.traits import Traits
from rankproof.collectives.evidence import Trial
from rankproof.collectives.user_call import SPELLING, UserCall
from rankproof.errors import UsageError, choose
from rankproof.jobs.heartbeat import Timeouts
from rankproof.model.cases import DTYPES, OPS, REDUCTIONS
from rankproof.model.perf import Baseline, PerfSettings
from rankproof.units import parse_duration, parse_size

PROFILES = ("quick", "standard", "deep")
PACE_CHOICES = ("steady", "burst", "skewed")
DEFAULT_TIMEOUT = 30.0
MAX_REPEAT = 10_000_000
_LONGEST_TIMEOUT = 7 * 86400

_OP_ALIASES = {op.replace("_", ""): op for op in OPS} | {"bcast": "broadcast", "sum_scatter": "reduce_scatter"}
_DTYPE_ALIASES = {f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)}
_DTYPE_ALIASES |= {"bf16": "bfloat16", "half": "float16", "float": "float32", "double": "float64"}
_REDUCTION_ALIASES = {"product": "prod", "mean": "avg"}

Names = str | Iterable[str] | None
Size = str | int
Calls = str | Iterable[str] | Mapping[str, str | Callable[..., Any]] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """None means that the profile, the launcher or the default decides."""

    backend: str = "auto"
    ranks: int | None = None
    profile: str = "standard"
    ops: tuple[str, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    reductions: tuple[str, ...] | None = None
    sizes: tuple[int, ...] | None = None
    max_size: int | None = None
    paces: tuple[str, ...] | None = None
    calls: tuple[UserCall, ...] = ()
    """The user's functions that take the place of ops."""
    repeat: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    start_timeout: float | None = None
    duration: float | None = None
    seed: int = 0
    explain_time: float = 30.0
    """The most seconds spent on explaining and shrinking failures."""
    device: str | None = None
    """For torch's back ends, the kind of device that the buffers lie on."""
    faults: tuple[str, ...] = ()
    """The simulator's faults, as the user spelled them."""
    algorithms: str | None = None
    forced: tuple[tuple[str, str], ...] = ()
    """The variables that force an algorithm in this launch."""
    allow_known: bool = False
    hostfile: str | None = None
    replay: tuple[Trial, ...] = ()
    """Calls to make in place of a plan."""
    local: bool = False
    """Whether to launch ranks here even in a job that a launcher started."""
    perf: PerfSettings | None = None
    """A table to time, in place of a plan."""
    baseline: Baseline | None = None
    """Only rank 0 needs it, since the hosts may share no files."""
    baseline_error: str | None = None
    """Why rank 0 of a job has none. It must join before it says so, or the others would wait for it."""

    @property
    def ranks_flag(self) -> str:
        """The flag that sets `ranks`. To nccl-tests, -n means iterations."""
        return "-g" if self.perf else "-n"

    @property
    def simulated(self) -> bool:
        return self.backend == "sim"

    @property
    def chosen_paces(self) -> tuple[str, ...]:
        """All, unless some were named. The simulator has no clock for a pace to act on."""
        return self.paces or (("steady",) if self.simulated else PACE_CHOICES)

    @property
    def traits(self) -> Traits:
        """The back end's. The simulator has the defaults, and so has "auto" until it is chosen."""
        return Traits() if self.simulated or self.backend == "auto" else traits_of(self.backend)

    @property
    def is_on_gpu(self) -> bool:
        return self.traits.is_on_gpu(self.device)

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts.of(self.timeout, self.start_timeout)


def check_text(what: str, given: object) -> str:
    if not isinstance(given, str):
        raise UsageError(f"the {what} must be a string, not {given!r}")
    return given


def check_texts(what: str, given: object) -> tuple[str, ...]:
    """One string, or any number of them."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    return tuple(check_text(what, item) for item in items)


def check_backend(name: str) -> str:
    return choose_backend(check_text("back end", name), "sim")


def check_device(device: str | None) -> str | None:
    return None if device is None else choose("device", check_text("device", device), ("cpu", "cuda"))


def check_number(flag: str, number: int, lowest: int, highest: int) -> int:
    if isinstance(number, bool) or not isinstance(number, Integral) or not lowest <= number <= highest:
        raise UsageError(f"{flag} must be a whole number from {lowest:,} to {highest:,}, not {number!r}")
    return int(number)


def check_timeout(timeout: str | float | None) -> float:
    return DEFAULT_TIMEOUT if timeout is None else min(parse_duration(timeout, "--timeout"), _LONGEST_TIMEOUT)


def check_start_timeout(timeout: str | float | None) -> float | None:
    return None if timeout is None else min(parse_duration(timeout, "--start-timeout"), _LONGEST_TIMEOUT)


def check_ops(given: Names) -> tuple[str, ...] | None:
    return _check_names("op", given, OPS, _OP_ALIASES)


def check_dtypes(given: Names) -> tuple[str, ...] | None:
    return _check_names("dtype", given, DTYPES, _DTYPE_ALIASES)


def check_reductions(given: Names) -> tuple[str, ...] | None:
    return _check_names("reduction", given, REDUCTIONS, _REDUCTION_ALIASES)


def check_paces(given: Names) -> tuple[str, ...] | None:
    return _check_names("pace", given, PACE_CHOICES, {})


def check_calls(given: Calls) -> tuple[UserCall, ...]:
    """From "OP=MODULE:FUNCTION", several of those, or a mapping of ops to functions or their names."""
    pairs: list[tuple[str, object]] = list(given.items()) if isinstance(given, Mapping) else []
    if callable(given):
        raise UsageError('call must say which op the function stands for, as in call={"all_reduce": function}')
    for text in () if given is None or isinstance(given, Mapping) else check_texts("value of --call", given):
        op, has_op, target = text.partition("=")
        if not has_op:
            raise UsageError(f"{text!r} names no op: --call takes {SPELLING}")
        pairs.append((op, target))
    calls = [UserCall.of(op, function) for name, function in pairs for op in check_ops([name]) or ()]
    ops = [call.op for call in calls]
    if twice := next((op for op in ops if ops.count(op) > 1), None):
        raise UsageError(f"--call names two functions for {twice}: sweep one at a time")
    return tuple(sorted(calls, key=lambda call: OPS.index(call.op)))


def ops_to_run(ops: tuple[str, ...] | None, calls: tuple[UserCall, ...]) -> tuple[str, ...] | None:
    """With --call, only its ops are run, and --ops may choose among them."""
    replaced = tuple(call.op for call in calls)
    if calls and (others := [op for op in ops or () if op not in replaced]):
        raise UsageError(f"with --call only its own ops are run, and --ops names {others[0]}: leave --ops out")
    return ops or replaced or None


def check_sizes(given: Size | Iterable[Size] | None) -> tuple[int, ...] | None:
    """The sizes in bytes, in order, from one size, a list with commas, or an iterable."""
    if given is None:
        return None
    words = _split(
        "size",
        given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given],
        "4,32KiB,32MiB",
    )
    return tuple(sorted({parse_size(word, "--sizes") for word in words}))


def check_together(options: Options) -> Options:
    """Refuse options that contradict each other, or the back end. Call it again once "auto" has been chosen."""
    if options.faults and not options.simulated:
        raise UsageError("--fault plants a fault in the simulator: add --backend sim")
    if options.calls and options.simulated:
        raise UsageError(
            "--call runs your function on real ranks, and the simulator has none: choose another --backend"
        )
    if options.algorithms is not None:
        choose("value of --algorithms", check_text("value of --algorithms", options.algorithms), ("all",))
    if options.hostfile and (options.device or options.algorithms):
        raise UsageError("--hostfile runs MLX's transports, which take no --device or --algorithms")
    if options.hostfile and options.local:
        raise UsageError("--local tests this machine alone, and --hostfile names others: leave one out")
    if options.perf and options.simulated:
        raise UsageError("the simulator has no clock, so perf has nothing to time: choose another --backend")
    if options.backend != "auto":
        _check_against_traits(options)
    narrowest = min((DTYPES[name] for name in options.dtypes or DTYPES), key=lambda dtype: dtype.size)
    for size in options.sizes or ():
        if size % narrowest.size:
            raise UsageError(f"{size} bytes is no whole number of {narrowest.name}: use a multiple of {narrowest.size}")
        if options.max_size is not None and size > options.max_size:
            raise UsageError(f"--sizes asks for {size} bytes, above --max-size {options.max_size}")
    if options.max_size is not None and options.max_size < narrowest.size:
        raise UsageError(f"--max-size {options.max_size} is less than one {narrowest.name}, {narrowest.size} bytes")
    return options


def _check_against_traits(options: Options) -> None:
    name, traits = options.backend, options.traits
    if options.device and options.device not in traits.devices:
        able = " and ".join(other for other in CATALOG if options.device in CATALOG[other].devices)
        raise UsageError(
            f"--device {options.device} is for {able}, not {name}: choose such a --backend, or leave it out"
        )
    if options.algorithms and traits.algorithms is None:
        able = " or ".join(other for other in CATALOG if CATALOG[other].algorithms)
        raise UsageError(f"--algorithms needs the {able} back end: {name} has no switch to force one")


def _check_names(
    what: str, given: Names, choices: Collection[str], aliases: Mapping[str, str]
) -> tuple[str, ...] | None:
    if given is None:
        return None
    words = _split(what, check_texts(what, given), ", ".join(choices))
    chosen = {aliases.get(word.lower()) or choose(what, word, choices) for word in words}
    return tuple(name for name in choices if name in chosen)


def _split(what: str, given: Iterable[object], examples: str) -> list[str]:
    words = [word.strip() for item in given for word in str(item).split(",") if word.strip()]
    if not words:
        raise UsageError(f"no {what} was given; name at least one, such as: {examples}")
    return words
