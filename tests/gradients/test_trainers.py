"""Real trainers. Each variable names a folder that `pip install --target` filled: see docs/grad.md."""

import os
from pathlib import Path

import pytest
from support.command import needs
from support.grad_batch import check_all

pytestmark = pytest.mark.slow


def outcomes(variable, *lines):
    needs(variable in os.environ, variable)
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), os.environ[variable])))
    script = Path(__file__).parent / "scripts" / "trainers.py"
    jobs = {line: {"script": script, "args": line.split()} for line in lines}
    reports = check_all(jobs, env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"})
    return [each["findings"][0]["kind"] if each["findings"] else each["verdict"] for each in reports.values()]


def test_the_trainer_of_transformers_4_45_takes_a_mean_of_means():
    assert outcomes("RANKPROOF_OLD_TRANSFORMERS", "trainer") == ["mean-of-means"]


def test_the_current_trainer_passes_and_accelerate_passes_when_tokens_are_counted():
    found = outcomes("RANKPROOF_NEW_TRANSFORMERS", "trainer", "accelerate", "accelerate means")
    assert found == ["pass", "pass", "mean-of-means"]


def test_lightning_passes_unless_the_token_counts_are_uneven():
    assert outcomes("RANKPROOF_LIGHTNING", "lightning", "lightning means") == ["pass", "mean-of-means"]
