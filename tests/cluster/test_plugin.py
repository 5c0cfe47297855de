import os
import subprocess
import sys

import pytest

TESTS = """
import os, signal, time
import pytest
from mpi4py import rc
rc.initialize = "PMI_RANK" in os.environ
from mpi4py import MPI

pytestmark = pytest.mark.on_ranks(2, backend="mpi")

@pytest.mark.parametrize("word", ["a b::c"])
def test_passes(this_rank, word):
    assert MPI.COMM_WORLD.allgather((this_rank.rank, word)) == [(0, "a b::c"), (1, "a b::c")]

def test_fails(this_rank):
    assert this_rank.rank == 0, "only on one"
    MPI.COMM_WORLD.Barrier()

@pytest.mark.on_ranks(2, backend="mpi", timeout=5)
def test_hangs(this_rank):
    time.sleep(600 * this_rank.rank)

def test_crashes(this_rank):
    if this_rank.rank:
        os.kill(os.getpid(), signal.SIGSEGV)

def test_skips():
    pytest.skip("not today")

@pytest.mark.on_ranks(2, backend="glo")
def test_misspelt():
    pass
"""


@pytest.fixture(scope="module")
def sections(tmp_path_factory):
    """What pytest prints of each test that failed, and under "" its summary."""
    folder = tmp_path_factory.mktemp("suite")
    (folder / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "no:rankproof", "-p", "rankproof.testing.plugin", "-rs"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    text = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=400).stdout
    return {"": text.rpartition("short test summary")[2]} | {each.split()[0]: each for each in text.split("__ test_")}


def test_passes_and_skips_come_through(sections):
    assert "4 failed, 1 passed, 1 skipped" in sections[""] and "not today" in sections[""]


def test_a_failure_shows_the_traceback_of_the_rank_that_failed_and_of_the_one_left_waiting(sections):
    failed, waiting = sections["fails"].split("--- rank 0 of 2 ---")
    assert "--- rank 1 of 2 ---" in failed and "only on one" in failed and "assert 1 == 0" in failed
    assert "was left waiting" in waiting and "line 16 in test_fails" in waiting


def test_a_timeout_shows_where_the_rank_was(sections):
    assert "--- rank 1 of 2 ---\ndid not end within 5 s" in sections["hangs"]
    assert "in test_hangs" in sections["hangs"]


def test_a_crash_shows_where_the_rank_was(sections):
    assert "Segmentation fault" in sections["crashes"] and "in test_crashes" in sections["crashes"]


def test_a_wrong_back_end_gets_the_choices(sections):
    assert "did you mean gloo?" in sections["misspelt"]


def test_loading_the_plugin_imports_nothing_heavy():
    code = "import sys, rankproof.testing.plugin; print({'numpy', 'torch', 'rich', 'psutil'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"
