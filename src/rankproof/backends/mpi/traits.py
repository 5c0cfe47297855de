"""What is known of the mpi back end without loading MPI."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rankproof.backends.mpi.algorithms import MpiAlgorithms
from rankproof.backends.mpi.capabilities import MpiCapabilities
from rankproof.backends.mpi.launch import Mpiexec, find_mpiexec, mpi4py_vendor
from rankproof.backends.mpi.script import DIALECT
from rankproof.backends.traits import Traits
from rankproof.errors import UsageError
from rankproof.jobs.launchers import Launcher
from rankproof.jobs.supervisor import Command


class MpiTraits(Traits):
    name = "mpi"
    package = "mpi4py"
    install = "pip install mpi4py mpich (leave out mpich to test the MPI that you have)"
    module = "rankproof.backends.mpi.backend"
    dialect = DIALECT
    algorithms = MpiAlgorithms()
    case_seconds = 0.001
    must_all_connect = True
    start_advice = ("check that the launcher belongs to this MPI library, and that the hosts reach each other",)

    def capabilities(self, size: int, device: str | None) -> MpiCapabilities:
        return MpiCapabilities(size)

    def is_default_under(self, launcher: Launcher, environ: Mapping[str, str]) -> bool:
        return launcher.name in ("mpiexec", "srun")

    def why_not_local(self) -> str | None:
        try:
            self._mpiexec()
        except UsageError as error:
            return str(error)
        return None

    def local_commands(self, ranks: int, argv: Sequence[str], folder: Path) -> list[Command]:
        return [self._mpiexec().command(ranks, argv, folder)]

    def exposure(self) -> str | None:
        return self._mpiexec().exposure

    def _mpiexec(self) -> Mpiexec:
        return find_mpiexec(mpi4py_vendor(), self.name)
