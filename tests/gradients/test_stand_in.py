"""`grad` on a script that is written for NCCL and CUDA, with gloo and the CPU in their place."""

from pathlib import Path

import pytest
from support.grad_batch import check_all, kinds, passed

SCRIPT = Path(__file__).parent / "scripts" / "gpu.py"
RIGHT = ("tour", "amp", "fsdp")
# Each switch, the text of the line that cannot run, and what the verdict must say of it.
LIMITS = {
    "graph": ("CUDAGraph()", "run grad on a machine with GPUs"),
    "eight-gpus": ("device_count() == 8", "change -n"),
    "premul": ("premul_sum", "a call that gloo lacks"),
}


@pytest.fixture(scope="module")
def reports():
    return check_all(
        {
            switch: {"script": SCRIPT, "args": [switch], "steps": 2, "cpu": True, "replay": switch in ("amp", "fsdp")}
            for switch in (*RIGHT, *LIMITS, "falls-back", "bypass", "typo")
        }
    )


def notes_of_stand_in(report):
    return [note for note in report["notes"] if "stood in" in note]


@pytest.mark.parametrize("switch", RIGHT)
def test_a_right_script_for_gpus_passes_with_one_note(reports, switch):
    assert reports[switch]["verdict"] == "pass", reports[switch]["findings"] or reports[switch]["summary"]
    assert len(notes_of_stand_in(reports[switch])) == 1


def test_the_replay_is_stood_in_for_too(reports):
    assert "replay" in passed(reports["amp"]), reports["amp"]["checks"]


def test_a_script_that_falls_back_by_itself_is_left_alone(reports):
    assert (reports["falls-back"]["verdict"], notes_of_stand_in(reports["falls-back"])) == ("pass", [])


def test_a_fault_in_a_script_for_gpus_is_found(reports):
    assert kinds(reports["bypass"]) == ["not-reduced"]


@pytest.mark.parametrize("switch", LIMITS)
def test_what_needs_a_real_gpu_is_inconclusive_with_its_line(reports, switch):
    source, advice = LIMITS[switch]
    line = next(number for number, text in enumerate(SCRIPT.read_text().splitlines(), 1) if source in text)
    assert reports[switch]["verdict"] == "inconclusive"
    assert f"gpu.py:{line} " in reports[switch]["summary"]
    assert advice in reports[switch]["summary"]


def test_a_malformed_device_is_the_scripts_own_crash(reports):
    assert (reports["typo"]["verdict"], kinds(reports["typo"])) == ("fail", ["crash"])
    assert "cuda:None" in str(reports["typo"]["findings"])
