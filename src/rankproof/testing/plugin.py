"""The `this_rank` fixture and the `on_ranks` marker. pytest loads this at every start, so it imports little."""

from typing import Any

import pytest

from rankproof.testing.this_rank import THIS_RANK, Rank

__all__ = ["Rank"]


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
