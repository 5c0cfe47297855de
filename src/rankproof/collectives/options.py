"""What the user asked a sweep to do, checked."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from rankproof.backends.catalog import CATALOG
from rankproof.collectives.evidence import Trial
from rankproof.errors import UsageError, choose
from rankproof.model.cases import DTYPES, OPS, REDUCTIONS
from rankproof.units import parse_duration, parse_size

PROFILES = ("quick", "standard", "deep")
DEFAULT_TIMEOUT = 30.0
MAX_REPEAT = 10_000_000
_LONGEST_TIMEOUT = 7 * 86400

_OP_ALIASES = {op.replace("_", ""): op for op in OPS} | {"bcast": "broadcast", "sum_scatter": "reduce_scatter"}
_DTYPE_ALIASES = {f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)}
_DTYPE_ALIASES |= {"bf16": "bfloat16", "half": "float16", "float": "float32", "double": "float64"}
_REDUCTION_ALIASES = {"product": "prod", "mean": "avg"}

Names = str | Iterable[str] | None
Size = str | int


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


def check_backend(name: str) -> str:
    return choose("back end", name, ["auto", *CATALOG, "sim"])


def check_device(device: str | None) -> str | None:
    return None if device is None else choose("device", device, ("cpu", "cuda"))


def check_number(flag: str, number: int, lowest: int, highest: int) -> int:
    if not isinstance(number, int) or not lowest <= number <= highest:
        raise UsageError(f"{flag} must be a whole number from {lowest:,} to {highest:,}, not {number!r}")
    return number


def check_timeout(timeout: str | float | None) -> float:
    return DEFAULT_TIMEOUT if timeout is None else min(parse_duration(timeout), _LONGEST_TIMEOUT)


def check_start_timeout(timeout: str | float | None) -> float | None:
    return None if timeout is None else check_timeout(timeout)


def check_ops(given: Names) -> tuple[str, ...] | None:
    return _check_names("op", given, OPS, _OP_ALIASES)


def check_dtypes(given: Names) -> tuple[str, ...] | None:
    return _check_names("dtype", given, DTYPES, _DTYPE_ALIASES)


def check_reductions(given: Names) -> tuple[str, ...] | None:
    return _check_names("reduction", given, REDUCTIONS, _REDUCTION_ALIASES)


def check_sizes(given: Size | Iterable[Size] | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    words = _split("size", [given] if isinstance(given, str | int) else given, "4,32KiB,32MiB")
    return tuple(sorted({parse_size(word) for word in words}))


def check_together(options: Options) -> Options:
    """Refuse options that contradict each other. `--sizes` promises exactly those sizes."""
    if options.faults and options.backend != "sim":
        raise UsageError("--fault plants a fault in the simulator: add --backend sim")
    if options.device == "cpu" and options.backend == "nccl":
        raise UsageError("nccl carries only CUDA tensors: leave out --device cpu, or use --backend gloo")
    if options.algorithms and (options.backend == "sim" or options.hostfile):
        raise UsageError("--algorithms needs the mpi or nccl back end")
    if options.device and options.backend not in ("auto", "gloo", "nccl"):
        raise UsageError(f"--device is for gloo and nccl, not {options.backend}")
    if options.device and options.hostfile:
        raise UsageError("--hostfile runs MLX's transports, which take no --device")
    narrowest = min((DTYPES[name] for name in options.dtypes or DTYPES), key=lambda dtype: dtype.size)
    for size in options.sizes or ():
        if size % narrowest.size:
            raise UsageError(f"{size} bytes is no whole number of {narrowest.name}: use a multiple of {narrowest.size}")
        if options.max_size is not None and size > options.max_size:
            raise UsageError(f"--sizes asks for {size} bytes, above --max-size {options.max_size}")
    if options.max_size is not None and options.max_size < narrowest.size:
        raise UsageError(f"--max-size {options.max_size} is less than one {narrowest.name}, {narrowest.size} bytes")
    return options


def _check_names(
    what: str, given: Names, choices: Collection[str], aliases: Mapping[str, str]
) -> tuple[str, ...] | None:
    if given is None:
        return None
    words = _split(what, [given] if isinstance(given, str) else given, ", ".join(choices))
    chosen = {aliases.get(word.lower()) or choose(what, word, choices) for word in words}
    return tuple(name for name in choices if name in chosen)


def _split(what: str, given: Iterable[object], examples: str) -> list[str]:
    words = [word.strip() for item in given for word in str(item).split(",") if word.strip()]
    if not words:
        raise UsageError(f"no {what} was given; name at least one, such as: {examples}")
    return words
