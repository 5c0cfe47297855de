"""A back end that another package adds, by an entry point and with no change to rankproof."""

from pathlib import Path

import pytest
from support.command import rankproof

TOY = {"PYTHONPATH": str(Path(__file__).with_name("toy"))}
SWEEP = ("sweep", "--backend", "Toy", "--dtypes", "int32", "--sizes", "400,8000")


def test_it_is_planned_and_passes():
    plan, result = rankproof(*SWEEP, "--dry-run", env=TOY).report, rankproof(*SWEEP, "-n", 3, env=TOY)
    (row,) = plan["plan"]
    assert (result.status, result.report["backend"], row["op"]) == (0, "toy", "all_gather"), result
    assert result.report["counts"]["passed"] == row["cases"] and len(result.report["calls_by_pace"]) == 5


@pytest.mark.slow
def test_its_bug_is_explained_shrunk_and_replayed():
    result = rankproof(*SWEEP, env=TOY | {"TOY_BUG": "1"})
    (finding,) = result.findings
    assert (result.status, finding["kind"], finding["op"]) == (1, "zeroed", "all_gather"), result
    assert "right up to 4000 bytes, wrong from 4004" in result.stdout
    assert [rankproof("replay", finding["replay"], env=TOY | {"TOY_BUG": bug}).status for bug in ("1", "")] == [1, 0]


def test_flags_that_it_does_not_declare_are_refused():
    for flags in (("--device", "cpu"), ("--algorithms", "all")):
        result = rankproof(*SWEEP, *flags, env=TOY)
        assert result.status == 2 and flags[0] in result.stderr and "toy" in result.stderr, result


@pytest.mark.parametrize(
    ("name", "words"), [("absent", "no_such_module"), ("no-traits", "no subclass"), ("bare", "do not set name")]
)
def test_one_that_does_not_load_is_bad_usage(name, words):
    result = rankproof("sweep", "--backend", name, env=TOY)
    assert result.status == 2 and words in result.stderr and "Traceback" not in result.stderr, result


def test_a_slip_in_its_code_is_no_finding_and_no_bug_of_ours():
    result = rankproof(*SWEEP, env=TOY | {"TOY_BUG": "slip"})
    assert result.status == 3 and "the back end's own code raised KeyError" in result.report["summary"], result
