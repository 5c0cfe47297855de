"""What a back end declares about itself. Code outside its folder asks these, and never tests its name.

Traits import no framework, so that options can be checked and a sweep planned on any machine.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rankproof.backends.dialect import Dialect
from rankproof.backends.protocol import Capabilities
from rankproof.jobs.environment import free_ports, inherited_variables, torchrun_variables
from rankproof.jobs.launchers import Launcher
from rankproof.jobs.supervisor import Command
from rankproof.model.cases import Case
from rankproof.model.sweep import Library
from rankproof.units import MIB

Variables = tuple[tuple[str, str], ...]

JOB_FOLDER = "RANKPROOF_JOB_FOLDER"
"""Set for the ranks that we start on this machine, by the default `local_commands`: a folder that they share."""


@dataclass(frozen=True)
class Algorithm:
    """One of a library's algorithms, and the variables that force it."""

    name: str
    choice: Variables
    """The variables that name it."""
    switches: Variables
    """The variables that make the library heed the choice."""
    ops: tuple[str, ...]


class Algorithms(Protocol):
    """How `--algorithms` forces a library's choice."""

    def offered(self) -> list[Algorithm]:
        """The algorithms that can be forced on this machine."""

    def left_out(self) -> list[str]:
        """Notes on the algorithms that exist and are not offered."""

    def is_forcing(self, name: str, value: str) -> bool:
        """Whether setting this variable forces an algorithm, and does nothing else."""

    def reached_by(self, variables: Variables) -> Callable[[Case], bool]:
        """A test of whether a case runs the algorithm that these force."""

    def may_fall_back(self, libraries: Sequence[Library]) -> bool:
        """Whether this release uses another algorithm, without a word, where the forced one does not suit."""


class Traits:
    """A back end, as known before its library is loaded. A subclass sets the first four, and whatever differs."""

    name: str
    package: str
    """The top-level module that must be installed."""
    install: str
    """The command that installs it."""
    module: str
    """Where its `connect` is, which `catalog.open_backend` describes. That module may import the framework."""

    devices: tuple[str, ...] = ()
    """The values that `--device` may have."""
    dialect: Dialect | None = None
    """How a finding's stand-alone script makes the calls. Without one, findings have no script."""
    algorithms: Algorithms | None = None
    buffer_copies = 1
    """2 if the library makes its own copy of each buffer."""
    base_memory = 150 * MIB
    """The most bytes that a rank takes on its host besides its buffers: Python, the library and rankproof."""
    case_seconds = 0.002
    """About how long a small case takes at 2 ranks. A plan must be the same in every run, so it cannot ask a clock."""
    counts_arrivals = False
    """Whether `connect` can tell which ranks have come, and so limits its own wait for the rest."""
    must_all_connect = False
    """Whether a rank that leaves before `connect` keeps the others waiting, with no word from the launcher."""
    keeps_peer_connections = False
    """Whether sending to a peer costs memory for as long as the group lives, so that `preflight` avoids it."""
    sums_alike = False
    """Whether an all_reduce adds each element once and hands it round, so that every rank gets the same bytes."""
    start_advice: tuple[str, ...] = ("check that the hosts reach each other, on the interface that the library chose",)
    """What to check when the library fails to start."""
    connect_advice: tuple[str, ...] = ()
    """What to check when a first call hangs."""

    def capabilities(self, size: int, device: str | None) -> Capabilities:
        """What current releases can do on this many ranks. By default, every plain call."""
        return _PlainCalls(size)

    def is_on_gpu(self, device: str | None) -> bool:
        """Whether the buffers lie on a GPU, given the value of `--device`."""
        return device == "cuda"

    def ring_step(self, op: str, piece_bytes: int) -> int | None:
        """If the op passes finished pieces round one ring: what a rank adds to its number to get the next one's."""
        return None

    def is_default_under(self, launcher: Launcher, environ: Mapping[str, str]) -> bool:
        """Whether `--backend auto` means this back end in that job."""
        return False

    def why_not_local(self) -> str | None:
        """Why its ranks cannot be started on this machine, although the package is installed."""
        return None

    def local_commands(self, ranks: int, argv: Sequence[str], folder: Path) -> list[Command]:
        """The commands that run `argv` once per rank on loopback. By default, with the variables of torchrun."""
        (port,) = free_ports(1)
        shared = inherited_variables() | {JOB_FOLDER: str(folder)}
        return [Command(tuple(argv), shared | torchrun_variables(rank, ranks, port), (rank,)) for rank in range(ranks)]

    def exposure(self) -> str | None:
        """What to tell the user first, if those commands open a port to the network."""
        return None


@dataclass(frozen=True)
class _PlainCalls(Capabilities):
    size: int
