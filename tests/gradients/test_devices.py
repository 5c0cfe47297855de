"""`grad` on tensors that are not on the CPU. No GPU is used: scripts/device.py says what stands in for one."""

from pathlib import Path

import pytest
from support.grad_batch import check_all, kinds, passed

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parent / "scripts" / "device.py"
UNREPEATABLE = ("noise", "dropout unforeseeable", "dropout no-generator")


@pytest.fixture(scope="module")
def reports():
    lines = ("zeros", "dropout", "loader", *UNREPEATABLE)
    return check_all({line: {"script": SCRIPT, "args": line.split(), "steps": 2} for line in lines})


def test_a_rank_with_nothing_to_add_may_reduce_zeros_on_any_device(reports):
    assert (reports["zeros"]["verdict"], "collectives" in passed(reports["zeros"])) == ("pass", True)


def test_inputs_from_each_ranks_own_device_are_joined_on_one(reports):
    assert "replay" in passed(reports["zeros"]), reports["zeros"]["checks"]


def test_dropout_on_a_device_is_replayed(reports):
    assert "replay" in passed(reports["dropout"]), reports["dropout"]["checks"]


@pytest.mark.parametrize("line", UNREPEATABLE)
def test_randomness_on_a_device_that_was_not_recorded_rules_out_the_replay(reports, line):
    replay = next(check for check in reports[line]["checks"] if check["name"] == "replay")
    assert (reports[line]["verdict"], replay["status"]) == ("pass", "not applied")
    assert "draws random numbers" in replay["detail"]


def test_one_dataset_is_recognised_on_different_devices(reports):
    assert kinds(reports["loader"]) == ["duplicate-samples"]
