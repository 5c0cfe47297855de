"""The `this_rank` fixture and the `on_ranks` marker. pytest loads this at every start, so it imports little."""

from dataclasses import dataclass
from typing import Any

import pytest

__all__ = ["Rank"]


@dataclass(frozen=True)
class Rank:
    """The process that a test body is running in. Its framework's default group is ready."""

    rank: int
    size: int
    backend: str


THIS_RANK = pytest.StashKey[Rank]()
"""Set only in the pytest that runs inside a rank."""


def pytest_configure(config: pytest.Config) -> None:
    text = "on_ranks(n=2, backend='auto', timeout=120): run the test's body once on each of n real ranks"
    config.addinivalue_line("markers", text)


@pytest.fixture
def this_rank(request: pytest.FixtureRequest) -> Rank | None:
    """Runs the test on real ranks (2, unless `on_ranks` says otherwise), and gives each its rank and the size."""
    return request.config.stash.get(THIS_RANK, None)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: Any) -> bool | None:
    marker = pyfuncitem.get_closest_marker("on_ranks")
    if THIS_RANK in pyfuncitem.config.stash or not (marker or "this_rank" in pyfuncitem.fixturenames):
        return None
    from rankproof.testing.launching import run_on_ranks

    run_on_ranks(pyfuncitem, *(marker.args if marker else ()), **(marker.kwargs if marker else {}))
    return True
