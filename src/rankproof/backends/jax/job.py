"""Joining a `jax.distributed` job, and the side channel that its coordinator offers."""

import os
from importlib import import_module
from typing import Any

import jax

from rankproof.backends.traits import JOB_FOLDER
from rankproof.errors import UsageError
from rankproof.jobs.launchers import find_launcher, local_rank

_LOOPBACK = ("127.0.0.1", "localhost")
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def join_job(timeout: float) -> bool:
    """Start JAX's client. Returns False if the user's script has started it already."""
    if jax.distributed.is_initialized():
        return False
    environ = os.environ
    settings: dict[str, Any] = {"initialization_timeout": int(timeout), "heartbeat_timeout_seconds": int(timeout)}
    if (launcher := find_launcher()) is not None and launcher.size is not None:
        settings |= {"process_id": launcher.rank, "num_processes": launcher.size}
    if "JAX_LOCAL_DEVICE_IDS" not in environ and (gpu := _own_gpu()) is not None:
        settings["local_device_ids"] = [gpu]
    address = _coordinator()
    if address is not None and address.rpartition(":")[0] in _LOOPBACK:
        settings |= {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        _keep_gloo_on_loopback()
    if JOB_FOLDER in environ:
        # Ranks that share one machine would each claim all of its accelerators.
        jax.config.update("jax_platforms", environ.get("JAX_PLATFORMS") or "cpu")
    try:
        jax.distributed.initialize(address, **settings)
    except ValueError as error:
        advice = "set JAX_COORDINATOR_ADDRESS to rank 0's HOST:PORT"
        raise UsageError(f"JAX cannot tell how to join this job ({str(error).rstrip('.')}): {advice}") from error
    return True


def _own_gpu() -> int | None:
    """This rank's place among the GPUs that it sees. Under torchrun, JAX would give all of a host's ranks GPU 0."""
    rank = local_rank()
    visible = next(filter(None, map(os.environ.get, _VISIBLE_GPUS)), None)
    return rank if rank is None or visible is None else rank % len(visible.split(","))


def _coordinator() -> str | None:
    """The coordinator's address. None leaves it to JAX, which knows Slurm, Open MPI and the clouds."""
    environ = os.environ
    if JOB_FOLDER in environ:
        return f"{environ['MASTER_ADDR']}:{environ['MASTER_PORT']}"
    if "JAX_COORDINATOR_ADDRESS" in environ:
        return environ["JAX_COORDINATOR_ADDRESS"]
    if "MASTER_ADDR" in environ and environ.get("MASTER_PORT", "").isdecimal():
        # torchrun's own store has the port itself.
        return f"{environ['MASTER_ADDR']}:{int(environ['MASTER_PORT']) + 1}"
    return None


def _keep_gloo_on_loopback() -> None:
    """Bind gloo to loopback. JAX has no setting for this, and would listen on whatever address the host's name has."""
    bridge, native = import_module("jax._src.xla_bridge"), import_module("jaxlib._jax")

    def make_client() -> Any:
        return bridge.make_cpu_client(native.make_gloo_tcp_collectives(_client(), hostname="127.0.0.1"))

    if jax.config.jax_cpu_collectives_implementation == "gloo":
        bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def _client() -> Any:
    return import_module("jax._src.distributed").global_state.client


class CoordinatorMailbox:
    """The coordinator's key-value store, which shares no connection with the collectives."""

    def __init__(self, rank: int) -> None:
        self._client, self._rank = _client(), rank

    def put(self, to: int, topic: str, message: bytes) -> None:
        self._client.key_value_set_bytes(f"rankproof/{to}/{topic}", message, allow_overwrite=True)

    def take(self, topic: str) -> bytes | None:
        key = f"rankproof/{self._rank}/{topic}"
        try:
            message = bytes(self._client.key_value_try_get_bytes(key))
        except RuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise
        self._client.key_value_delete(key)
        return message
