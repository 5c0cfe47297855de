"""What a back end contributes to a finding's stand-alone script."""

from collections.abc import Callable
from dataclasses import dataclass

from rankproof.model.cases import Case
from rankproof.model.sweep import Library


@dataclass(frozen=True)
class ScriptJob:
    """The job that a script starts."""

    backend: str
    ranks: int
    device: str | None
    library: Library


@dataclass(frozen=True)
class CallLines:
    """Lines that make one call.

    They may use `rank` and `SIZE` (within the group), the numpy arrays `source` and `target`, and `input_view` and
    `output_view`, which pick `sent` and `received` elements out of them.
    """

    start: list[str]
    finish: list[str]
    """With several calls under way, `start` leaves its handle in `pending`, and these lines get it back there."""
    setup: str = ""
    between: str = ""
    """A line run on the list `started`, when all calls have been started and none finished."""
    teardown: str = ""
    shares: bool = False
    """Whether there is only `source`, which the call overwrites."""
    returns: bool = False
    """Whether there is no `target`, and the lines leave a numpy array in `result`."""


@dataclass(frozen=True)
class Dialect:
    """The lines of a script that depend on the framework."""

    opening: Callable[[ScriptJob], str]
    """Starts the ranks unless a launcher has, joins them, and sets `world_rank`."""
    call: Callable[[Case, int, ScriptJob], CallLines]
    """For a case and its group's size."""
    closing: str = ""
    lacks: tuple[str, ...] = ()
    """The values of `Case.api` for which it has no lines."""


def start_each(variable: str, ranks: int, prepare: list[str], environ: str) -> str:
    """Lines that start one copy of the script per rank, unless a launcher has set `variable`."""
    lines = [
        *prepare,
        f"ranks = [subprocess.Popen([sys.executable, __file__], env={environ}) for rank in range({ranks})]",
        "failed = any(os.wait()[1] for _ in ranks)",
        "for each in ranks:",
        "    each.kill()",
        "sys.exit(int(failed))",
    ]
    return f'if "{variable}" not in os.environ:  # No launcher: start the ranks here.\n    ' + "\n    ".join(lines)


def start_by_mpiexec(ranks: int, *, open_mpi: bool, prepare: tuple[str, ...] = ()) -> str:
    """Lines that run the script under mpiexec, unless it runs under a launcher already."""
    if open_mpi:
        find = 'shutil.which("mpiexec", path=path)'
        flags = '"--oversubscribe", "--bind-to", "none", "--allow-run-as-root", '
    else:
        find, flags = 'shutil.which("mpiexec.gforker", path=path) or shutil.which("mpiexec", path=path)', ""
        prepare = ('os.environ.setdefault("UCX_TLS", "self,sm")', *prepare)
    lines = [
        'path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]',
        f'mpiexec = os.environ.get("MPIEXEC") or {find}',
        *prepare,
        f'command = [mpiexec, {flags}"-n", "{ranks}", sys.executable, __file__]',
        "print(said := subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout)",
        f'sys.exit(int(said.count(": right") != {ranks}))  # Some launchers exit with 0 after a crash.',
    ]
    test = 'if not {"PMI_RANK", "PMIX_RANK"} & os.environ.keys():  # No launcher: start the ranks here.'
    return "\n    ".join([test, *lines])


def neighbours(case: Case) -> str:
    """The line that sets send_recv's `to` and `origin`."""
    return f"to, origin = (rank + {case.root + 1}) % SIZE, (rank - {case.root + 1}) % SIZE"


def views(*, shares: bool) -> str:
    """The line that sets `x` to the input, and `y` to the output unless they share a buffer."""
    return (
        "x = input_view(source, sent)" if shares else "x, y = input_view(source, sent), output_view(target, received)"
    )


def carrier(case: Case) -> str:
    """The numpy dtype that holds the values: numpy itself has no bfloat16 or float8."""
    return "float32" if case.dtype.startswith(("bfloat", "float8")) else case.dtype
