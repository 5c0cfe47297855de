"""What is known of the gloo and nccl back ends without importing torch."""

from collections.abc import Mapping

from rankproof.backends.torch.algorithms import NcclAlgorithms
from rankproof.backends.torch.capabilities import TorchCapabilities
from rankproof.backends.torch.script import DIALECT
from rankproof.backends.traits import Traits
from rankproof.jobs.launchers import Launcher
from rankproof.units import MIB


class _TorchTraits(Traits):
    package = "torch"
    module = "rankproof.backends.torch.backend"
    dialect = DIALECT
    counts_arrivals = True
    sums_alike = True
    base_memory = 250 * MIB

    def capabilities(self, size: int, device: str | None) -> TorchCapabilities:
        return TorchCapabilities(self.name, size, on_gpu=self.is_on_gpu(device))


class GlooTraits(_TorchTraits):
    name = "gloo"
    install = "pip install torch"
    devices = ("cpu", "cuda")
    start_advice = ("check that the hosts reach each other, on the interface that gloo chose (GLOO_SOCKET_IFNAME)",)
    connect_advice = start_advice

    def ring_step(self, op: str, piece_bytes: int) -> int | None:
        return {"all_gather": 1, "all_reduce": -1}.get(op)

    def is_default_under(self, launcher: Launcher, environ: Mapping[str, str]) -> bool:
        if launcher.name == "srun":
            return not launcher.has_pmi and "MASTER_ADDR" in environ
        return launcher.name == "torchrun"


class NcclTraits(_TorchTraits):
    name = "nccl"
    install = "pip install torch (a CUDA build)"
    devices = ("cuda",)
    algorithms = NcclAlgorithms()
    buffer_copies = 2  # torch flattens a list of tensors before it gives it to NCCL.
    keeps_peer_connections = True
    start_advice = ("NCCL_DEBUG=INFO shows how far NCCL got: check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and the firewall",)
    connect_advice = start_advice

    def is_on_gpu(self, device: str | None) -> bool:
        return True
