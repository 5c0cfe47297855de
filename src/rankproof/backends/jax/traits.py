"""What is known of the jax back end without importing JAX."""

from collections.abc import Mapping

from rankproof.backends.jax.capabilities import JaxCapabilities
from rankproof.backends.jax.script import DIALECT
from rankproof.backends.traits import Traits
from rankproof.jobs.launchers import Launcher
from rankproof.units import MIB


class JaxTraits(Traits):
    name = package = "jax"
    install = "pip install jax"
    module = "rankproof.backends.jax.backend"
    dialect = DIALECT
    buffer_copies = 2
    base_memory = 250 * MIB
    case_seconds = 0.04  # Each case is compiled.
    start_advice = ("check that every host reaches the coordinator's address, which JAX_COORDINATOR_ADDRESS sets",)

    def capabilities(self, size: int, device: str | None) -> JaxCapabilities:
        return JaxCapabilities(size)

    def is_default_under(self, launcher: Launcher, environ: Mapping[str, str]) -> bool:
        return launcher.name == "jax.distributed"
