import os

from hypothesis import HealthCheck, settings

# Two tests run at once, and MPICH's ranks would spin on the cores that the other one needs.
os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
