import hashlib
import json
import re
import signal
import time
from pathlib import Path

import pytest
from support.command import Running, rankproof

from rankproof import UsageError
from rankproof.contracts import check_contract

MEAN = "sum(values) / len(values) if values else None"


def contract(folder, source, *flags, target="mine:mean"):
    (folder / "mine.py").write_text(source, encoding="utf-8")
    return rankproof("contract", "replica-mean", target, "--timeout", 60, *flags, cwd=folder)


def test_the_case_record_is_the_stored_sample_with_a_digest_of_its_content():
    result = rankproof("contract", "Replica_Mean")
    sample = json.loads((Path(__file__).parent / "record-1.json").read_text())
    assert (result.status, result.report["record"], result.report["digest"]) == (0, sample["record"], sample["digest"])
    canonical = json.dumps(sample["record"], sort_keys=True, separators=(",", ":"))
    assert hashlib.sha256(canonical.encode()).hexdigest() == sample["digest"]
    for each in sample["record"]["implementations"]:
        assert each["source"] in result.stdout and each["sha256"] in result.stdout


def test_a_right_function_that_prints_passes_and_leaves_nothing_in_the_folder(tmp_path):
    source = f"\ufeffprint('loading')\r\ndef mean(values):\r\n    print('\\x1b[2J' * 9999)\r\n    return {MEAN}\r\n"
    result = contract(tmp_path, source)
    assert (result.status, result.report["counts"]) == (0, {"passed": 181, "failed": 0, "unsupported": 0})
    assert "\x1b" not in result.stdout + result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]


def test_a_wrong_function_gets_a_table_and_its_mechanism(tmp_path):
    result = contract(tmp_path, "def mean(values): return sum(values) / max(1, len(values) - 1) if values else None")
    assert result.status == 1
    assert ["two", "values", "4.0", "2", "FAIL"] in [line.split() for line in result.stdout.splitlines()]
    assert "The divisor is one less" in result.stdout
    seen = {"check": "two values", "args": [[1, 3]], "actual": 4.0, "expected": 2, "passed": False}
    assert (result.report["observations"][0], result.findings[0]["args"]) == (seen, [[0, 1]])


def test_a_method_in_a_file_named_like_a_standard_module_is_found(tmp_path):
    (tmp_path / "random.py").write_text(f"class Pool:\n    mean = staticmethod(lambda values: {MEAN})")
    # `python -m`, unlike the installed command, would itself load the folder's random.py.
    result = rankproof(
        "contract", "replica-mean", "random:Pool.mean", "--timeout", 60, cwd=tmp_path, env={"PYTHONSAFEPATH": "1"}
    )
    assert result.status == 0


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [
        ("values[0]", "error", "at mine.py:3: if not values: values[0]"),
        ("os._exit(0)", "crash", "ended the interpreter with status 0"),
        ("os.kill(os.getpid(), 11)", "crash", "line 3 in mean"),
        ("subprocess.Popen(['sleep', '600']); sum(itertools.count())", "hang", "did not return within 2 s"),
    ],
)
def test_a_function_that_does_not_return_is_a_finding(tmp_path, statement, kind, words):
    source = f"import itertools, os, subprocess\ndef mean(values):\n    if not values: {statement}\n    return {MEAN}"
    result = contract(tmp_path, source, "--timeout", 2 if kind == "hang" else 60, target="./mine.py:mean")
    assert (result.status, [(each["kind"], each["args"]) for each in result.findings]) == (1, [(kind, [[]])])
    assert words in result.stdout


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("", "mine", "write MODULE:FUNCTION"),
        ("", "absent:mean", "No module named 'absent' in the current folder or the environment"),
        ("def average(values): ...", "mine:mean", "mine has no function 'mean'; it has: average"),
        ("mean = 3", "mine:mean", "is not a function"),
        ("def mean(:", "mine:mean", "SyntaxError: invalid syntax (at mine.py:1)"),
        ("import os; os._exit(0)", "mine:mean", "cannot import mine: it ended the interpreter with status 0"),
    ],
)
def test_a_function_that_cannot_be_had_is_bad_usage_and_says_why(tmp_path, monkeypatch, source, target, words):
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=re.escape(words)):
        check_contract("replica-mean", target)


def test_a_failed_import_exits_2_with_one_line(tmp_path):
    result = contract(tmp_path, "import absent")
    assert (result.status, result.report, result.stdout) == (2, None, "")
    assert (
        result.stderr == "rankproof: cannot import mine: ModuleNotFoundError: No module named 'absent' "
        "(at mine.py:1: import absent)\n"
    )


def test_an_unknown_contract_exits_2_and_lists_the_known_ones():
    result = rankproof("contract", "replica-means")
    assert result.status == 2
    assert "did you mean replica-mean?" in result.stderr


def test_killing_the_command_ends_the_function_too(tmp_path):
    (tmp_path / "mine.py").write_text("def mean(values):\n    open('called', 'w')\n    while True: pass")
    running = Running("contract", "replica-mean", "mine:mean", "--timeout", 300, cwd=tmp_path)
    while not (tmp_path / "called").exists() and running.process.poll() is None:
        time.sleep(0.05)
    running.process.kill()
    assert running.wait().status == -signal.SIGKILL


def test_a_function_that_eats_memory_is_stopped_before_its_timeout(tmp_path, monkeypatch):
    source = f"def mean(values):\n    while not values: held = b'x' * 10**8\n    return {MEAN}"
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.setattr("rankproof.contracts.calling.process._MOST_GROWTH", 32 << 20)
    (finding,) = check_contract("replica-mean", f"{tmp_path}/mine.py:mean", timeout=120).findings
    assert (finding.kind, finding.actual) == ("hang", "took over 32 MiB of memory without returning")
