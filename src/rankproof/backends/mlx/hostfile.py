"""MLX's host file, and the mlx.launch command that starts one rank on each of its hosts."""

import os
import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rankproof.backends.mlx.transport import is_mesh, is_ring
from rankproof.errors import UsageError
from rankproof.units import plural

_LARGEST_FILE = 1 << 20


@dataclass(frozen=True)
class Host:
    """One entry of MLX's host file. `rdma` names its device or devices for each other host."""

    ssh: str
    ips: list[str] = field(default_factory=list)
    rdma: list[str | list[str] | None] = field(default_factory=list)


@dataclass(frozen=True)
class HostFile:
    hosts: list[Host]
    backend: str = ""
    envs: list[str] = field(default_factory=list)


def read_hostfile(path: Path, ranks: int | None = None) -> HostFile:
    """Either of MLX's forms: a list of hosts, or an object that holds one. `ranks` is what -n asked for."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE).removeprefix(b"\xef\xbb\xbf")
        is_list = content.lstrip().startswith(b"[")
        read = (
            HostFile(msgspec.json.decode(content, type=list[Host]))
            if is_list
            else msgspec.json.decode(content, type=HostFile)
        )
    except OSError as error:
        raise UsageError(f"cannot read the host file {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        example = '[{"ssh": "mac1", "ips": ["192.0.2.1"]}, ...]'
        raise UsageError(f"{path} is not MLX's JSON host file, such as {example}: {error}") from error
    if not read.hosts:
        raise UsageError(f"{path} lists no hosts")
    for host in read.hosts:
        if not host.ssh or host.ssh.startswith("-"):
            raise UsageError(f"in {path}, {host.ssh!r} is not a host that ssh can be given")
    if ranks not in (None, len(read.hosts)):
        raise UsageError(f"-n is {ranks}, but the host file has {plural(len(read.hosts), 'host')}: leave -n out")
    return read


def choose_transports(file: HostFile, asked: str) -> list[str]:
    """The back ends to run in turn: with `auto`, each of JACCL's that the cabling allows, or else the TCP ring."""
    cabling = [host.rdma for host in file.hosts]
    wired = all(len(row) == len(cabling) and not row[rank] for rank, row in enumerate(cabling))
    obstacles = {
        "mlx-jaccl": None if wired and is_mesh(cabling) else "its rdma lists are no full mesh",
        "mlx-jaccl-ring": None if wired and is_ring(cabling) else "its rdma lists are no ring",
        "mlx-ring": None if all(host.ips for host in file.hosts) else "some host has no ips",
        "mlx-mpi": None,
    }
    if asked == "auto":
        has_rdma = file.backend.startswith("jaccl") or (not file.backend and any(map(any, cabling)))
        names = ["mlx-jaccl", "mlx-jaccl-ring"] if has_rdma else [f"mlx-{file.backend or 'ring'}"]
    else:
        names = [asked]
    if names[0] not in obstacles:
        raise UsageError(f"--hostfile goes through mlx.launch, which cannot run {names[0]}: use {', '.join(obstacles)}")
    if all(obstacles[name] for name in names):
        raise UsageError(f"the host file does not allow {' or '.join(f'{name} ({obstacles[name]})' for name in names)}")
    if "jaccl" in names[0] and not file.hosts[0].ips:
        raise UsageError("the host file's first host needs ips: an address that every other host can reach")
    return [name for name in names if not obstacles[name]]


def mlx_launch_command(file: HostFile, backend: str, folder: Path, argv: Sequence[str]) -> list[str]:
    """The command that runs `argv` on every host. It writes its own copy of the host file into `folder`."""
    launcher = shutil.which("mlx.launch", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if launcher is None:
        raise UsageError('--hostfile needs mlx.launch: pip install mlx (on Linux: pip install "mlx[cpu]")')
    (path := folder / "hosts.json").write_bytes(msgspec.json.encode(file))
    # Before MLX 0.32, a first word that names a file is run as a Python script, even if it is the interpreter.
    return [launcher, "--backend", backend.removeprefix("mlx-"), "--hostfile", str(path), "--", "env", *argv]
