"""Which transport and addresses MLX will use, worked out as MLX does, since it falls back without a word."""

import json
import os
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path

from rankproof.comm.hub import Address
from rankproof.errors import UsageError

JACCL_CHECKS = (
    "check that `ibv_devices` there lists the host file's devices; if none, run `rdma_ctl enable` in recovery mode",
    "check the Thunderbolt cables, and that each RDMA port's interface is up and has an IPv4 address",
    "check that every host reaches the first host's address, and has macOS 26.2 or later",
)


# MLX reads either spelling, the first before the second.
_RING = ("JACCL_RING", "MLX_JACCL_RING")
_DEVICES = ("JACCL_IBV_DEVICES", "MLX_IBV_DEVICES")

Cabling = list[list[str | list[str] | None]]
"""For each pair of ranks, the RDMA device or devices that join them."""


def launched_transport(environ: Mapping[str, str]) -> str:
    """The back end that MLX itself would pick in this environment."""
    if not any(name in environ for name in _DEVICES):
        return "mlx-ring"
    cabling = read_cabling(environ)
    # Any value selects the ring, even 0.
    prefers_ring = any(name in environ for name in _RING)
    return "mlx-jaccl-ring" if is_ring(cabling) and (prefers_ring or not is_mesh(cabling)) else "mlx-jaccl"


def select_transport(name: str, environ: MutableMapping[str, str]) -> str:
    """Steer MLX to the named back end, or refuse. Returns the name that `mx.distributed.init` takes."""
    if name == "mlx-ring" and (hosts := environ.get("MLX_HOSTFILE")) and not Path(hosts).is_file():
        raise UsageError(f"MLX_HOSTFILE is {hosts}, which is no file: start the job with mlx.launch")
    if "jaccl" not in name:
        return name.removeprefix("mlx-")
    cabling = read_cabling(environ)
    if name == "mlx-jaccl-ring":
        if not is_ring(cabling):
            raise UsageError("the cabling is no ring, so MLX would not use mlx-jaccl-ring: check the host file")
        environ["MLX_JACCL_RING"] = "1"
    else:
        if not is_mesh(cabling):
            raise UsageError("the cabling is no full mesh, so MLX would fall back to its ring: use mlx-jaccl-ring")
        for variable in _RING:
            environ.pop(variable, None)
    return "jaccl"


def is_mesh(cabling: Cabling) -> bool:
    """Whether every two ranks have a cable between them."""
    links = ((i == j, link) for i, row in enumerate(cabling) for j, link in enumerate(row))
    return len(cabling) > 1 and all(bool(link) != is_self for is_self, link in links)


def is_ring(cabling: Cabling) -> bool:
    """Whether each rank has the same number of cables to both of its neighbours."""
    size = len(cabling)
    links = [cabling[i][(i + side) % size] for i in range(size) for side in (-1, 1)]
    wires = {1 if isinstance(link, str) else len(link or ()) for link in links}
    return size > 1 and len(wires) == 1 and wires != {0}


def read_cabling(environ: Mapping[str, str]) -> Cabling:
    """The table of RDMA devices that mlx.launch has written for this job."""
    path = next((environ[name] for name in _DEVICES if name in environ), None)
    if path is None:
        raise UsageError(
            "JACCL needs Macs joined by Thunderbolt, and MLX_IBV_DEVICES is not set: "
            "start rankproof with `mlx.launch --backend jaccl --hostfile FILE`"
        )
    try:
        cabling = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read MLX's list of RDMA devices, {path}: {error}") from error
    if not (isinstance(cabling, list) and all(isinstance(row, list) and len(row) == len(cabling) for row in cabling)):
        raise UsageError(f"{path} must hold one list a rank, each with one entry a rank")
    if not all(isinstance(link, str | list | None) for row in cabling for link in row):
        raise UsageError(f"each entry in {path} must be null, a name or a list of names")
    return cabling


def mlx_address(backend: str, environ: Mapping[str, str] = os.environ) -> Address | None:
    """Where rank 0 listens while MLX starts, if that is known."""
    if backend == "mlx-ring":
        return next(iter(ring_addresses(environ)), None)
    if backend.startswith("mlx-jaccl"):
        with suppress(ValueError, KeyError):
            return _split(environ.get("JACCL_COORDINATOR") or environ["MLX_JACCL_COORDINATOR"])
    return None


def ring_addresses(environ: Mapping[str, str] = os.environ) -> list[Address]:
    """The first address of each rank of MLX's TCP ring. Empty if its host file cannot be read."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        return [_split(addresses[0]) for addresses in json.loads(Path(environ["MLX_HOSTFILE"]).read_bytes())]
    return []


def _split(address: str) -> Address:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
