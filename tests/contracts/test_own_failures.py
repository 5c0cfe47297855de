"""A failure of rankproof's own code around the function is inconclusive, and never the function's finding."""

import pytest
from support.command import rankproof

from rankproof.contracts import assert_contract, check_contract
from rankproof.contracts.calling.process import ProcessCaller

MEAN = "def mean(values): return sum(values) / len(values) if values else None\n"
# The user's module is imported in the worker, so it can plant a fault in our code there.
PLANTING = """
import os, signal
from rankproof.contracts.calling import outcome
def fail(*args): raise KeyError("planted")
"""


def mean(values):
    return sum(values) / len(values) if values else None


def fail(*args):
    raise KeyError("planted")


def assert_our_bug(report, words):
    assert (report.exit_status, report.findings) == (3, ()), report.summary
    assert "a bug in rankproof" in report.summary and words in report.summary
    assert "please report it" in report.notes[0]


@pytest.mark.parametrize("function", ["_plain", "_text", "re.sub"])
def test_a_bug_in_the_calling_thread_is_neither_an_error_nor_a_hang(function, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(f"rankproof.contracts.calling.outcome.{function}", fail)
        report = check_contract("replica-mean", mean, timeout=60)
    assert_our_bug(report, "planted")


def test_a_test_that_meets_our_bug_fails_and_asks_for_a_report(monkeypatch):
    monkeypatch.setattr("rankproof.contracts.calling.outcome._plain", fail)
    with pytest.raises(AssertionError, match=r"(?s)a bug in rankproof.*please report it"):
        assert_contract("replica-mean", mean, timeout=60)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("outcome._text = fail", "planted"),
        ("outcome._plain = lambda *args: lambda: 'cannot be pickled'", "pickle"),
        (
            "from rankproof.jobs.lifeline import *; Lifeline._inbox = property(lambda self: os._exit(7))",
            "outside your function, the worker ended the interpreter",
        ),
    ],
)
def test_a_worker_that_fails_in_our_code_is_no_crash(fault, words, tmp_path):
    (tmp_path / "mine.py").write_text(f"{PLANTING}{MEAN}{fault}")
    assert_our_bug(check_contract("replica-mean", f"{tmp_path}/mine.py:mean", timeout=60), words)


def test_a_worker_that_cannot_start_is_not_blamed_on_the_users_module(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MEAN)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['rankproof.contracts.calling.outcome'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    report = check_contract("replica-mean", f"{tmp_path}/mine.py:mean", timeout=60)
    assert_our_bug(report, "outside your function")
    assert "ModuleNotFoundError" in report.notes[-1]


def test_an_error_of_ours_while_waiting_for_the_worker_is_no_crash(tmp_path, monkeypatch):
    def fail_once_started(caller):
        if caller._running:
            raise OSError("planted")
        return poll(caller)

    poll = ProcessCaller._poll
    monkeypatch.setattr(ProcessCaller, "_poll", fail_once_started)
    (tmp_path / "mine.py").write_text(MEAN)
    with pytest.raises(OSError, match="planted"):
        check_contract("replica-mean", f"{tmp_path}/mine.py:mean", timeout=60)


def test_the_command_exits_3_and_shows_our_frames(tmp_path):
    (tmp_path / "mine.py").write_text(f"{PLANTING}{MEAN}outcome._plain = fail")
    result = rankproof("contract", "replica-mean", "mine:mean", "--timeout", 60, cwd=tmp_path)
    assert (result.status, result.findings) == (3, []), result
    assert "please report it" in result.stdout and "in observe" in result.stdout


class BrokenArray:
    tolist = fail


@pytest.mark.parametrize(
    "function", [lambda rows: (fail() for _ in "x"), lambda rows: map(int, "x"), lambda rows: BrokenArray()]
)
def test_a_result_that_raises_while_it_is_read_is_still_the_functions_error(function):
    assert [found.kind for found in check_contract("reduce-slots", function, timeout=60).findings] == ["error"]
