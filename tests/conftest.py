import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

from rankproof.backends.mpi.shared_memory import mapped_segments

# Two tests run at once, and MPICH's ranks would spin on the cores that the other one needs.
os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

STARTED = time.time()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (quick := item.get_closest_marker("slow_except")) and not item.callspec.id.startswith(quick.args):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def no_dead_mpich_memory():
    """Tests also crash plain MPI programs, whose shared memory would break a later job with the same process id."""
    yield
    for path in Path("/dev/shm").glob("mpich_shm_*"):
        with suppress(OSError):
            ours = STARTED < path.stat().st_ctime < time.time() - 10
            if ours and not any(path in mapped_segments(pid) for pid in psutil.pids()):
                path.unlink()
