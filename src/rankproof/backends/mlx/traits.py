"""What is known of MLX's four transports without importing MLX."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from rankproof.backends.mlx.capabilities import MlxCapabilities
from rankproof.backends.mlx.script import DIALECT
from rankproof.backends.mlx.transport import JACCL_CHECKS, launched_transport
from rankproof.backends.mpi.launch import OPEN_MPI, find_mpiexec
from rankproof.backends.traits import Traits
from rankproof.errors import UsageError
from rankproof.jobs.environment import LOOPBACK, free_ports, inherited_variables
from rankproof.jobs.launchers import Launcher
from rankproof.jobs.supervisor import Command
from rankproof.units import KIB

# From this size, half of each piece goes round the other way (mlx/distributed/ring/ring.cpp).
_BOTH_WAYS = 512 * KIB


class _MlxTraits(Traits):
    package = "mlx"
    install = 'pip install "mlx[cpu]" (on a Mac: pip install mlx)'
    module = "rankproof.backends.mlx.backend"
    dialect = DIALECT
    buffer_copies = 2
    counts_arrivals = True

    def capabilities(self, size: int, device: str | None) -> MlxCapabilities:
        return MlxCapabilities(self.name, size)

    def is_default_under(self, launcher: Launcher, environ: Mapping[str, str]) -> bool:
        return launcher.name == "mlx.launch" and launched_transport(environ) == self.name


class _RingTraits(_MlxTraits):
    name = "mlx-ring"
    sums_alike = True
    start_advice = ("check that each host reaches the next one at the host file's ips",)

    def ring_step(self, op: str, piece_bytes: int) -> int | None:
        return -1 if op in ("all_gather", "all_reduce") and piece_bytes < _BOTH_WAYS else None

    def local_commands(self, ranks: int, argv: Sequence[str], folder: Path) -> list[Command]:
        variables = enumerate(ring_variables(free_ports(ranks), folder))
        return [Command(tuple(argv), inherited_variables() | own, (rank,)) for rank, own in variables]


def ring_variables(ports: Sequence[int], folder: Path) -> list[dict[str, str]]:
    """What mlx.launch would set for each rank of a ring on loopback. It writes the host file into `folder`."""
    hosts = folder / "hosts.json"
    hosts.write_text(json.dumps([[f"{LOOPBACK}:{port}"] for port in ports]))
    return [{"MLX_HOSTFILE": str(hosts), "MLX_RANK": str(rank)} for rank in range(len(ports))]


class _OverMpiTraits(_MlxTraits):
    name = "mlx-mpi"
    counts_arrivals = False
    must_all_connect = True

    def is_default_under(self, launcher: Launcher, environ: Mapping[str, str]) -> bool:
        return launcher.name == "mpiexec" and environ.keys() >= {"OMPI_COMM_WORLD_RANK", "MLX_MPI_LIBNAME"}

    def local_commands(self, ranks: int, argv: Sequence[str], folder: Path) -> list[Command]:
        mpiexec = find_mpiexec(OPEN_MPI, self.name)
        # With no version in its name, the wheel's file is a linker script that cannot be loaded.
        library = max((mpiexec.path.parent.parent / "lib").glob("libmpi.*[0-9]*"), default="libmpi.so.40")
        return [mpiexec.command(ranks, argv, folder, {"MLX_MPI_LIBNAME": str(library)})]

    def exposure(self) -> str | None:
        return find_mpiexec(OPEN_MPI, self.name).exposure


class _JacclTraits(_MlxTraits):
    start_advice = JACCL_CHECKS

    def __init__(self, name: str) -> None:
        self.name = name

    def why_not_local(self) -> str:
        return (
            f"{self.name} runs between Macs joined by Thunderbolt, not on one machine: start it with "
            f"`mlx.launch --backend {self.name.removeprefix('mlx-')} --hostfile FILE "
            "-- env /path/to/python -m rankproof sweep`"
        )

    def local_commands(self, ranks: int, argv: Sequence[str], folder: Path) -> list[Command]:
        raise UsageError(self.why_not_local())


MLX_TRAITS = (_RingTraits(), _OverMpiTraits(), _JacclTraits("mlx-jaccl"), _JacclTraits("mlx-jaccl-ring"))
