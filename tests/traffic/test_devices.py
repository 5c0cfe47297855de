"""The guard's code for GPUs, on a model of their events."""

import pytest
from support.guarded import SCRIPTS, guarded


def on_a_device(script, *args, **options):
    return guarded("as_on_a_gpu.py", SCRIPTS / script, *args, **options)


@pytest.mark.slow_except("fp16_hook")
@pytest.mark.parametrize("way", ["fp16_hook", "ddp", "fsdp2"])
def test_digests_that_come_late_still_stop_the_job_before_its_save(tmp_path, way):
    result = on_a_device("train.py", 50, way, "zero@5", "saving", cwd=tmp_path)
    assert ([finding["step"] for finding in result.findings], result.status) == ([5], 1), result
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"step-{step}.pt" for step in range(1, 5)]


@pytest.mark.slow
def test_a_capture_is_left_alone_and_calls_that_share_a_tensor_are_not_judged():
    result = on_a_device("streams.py")
    assert (result.status, result.report["verdict"], result.report["calls"]) == (0, "pass", 4), result
    unchecked = {row["op"]: row["detail"] for row in result.report["coverage"] if row["strength"] == "none"}
    assert unchecked["all_gather"] == "it shares a tensor with a call that is under way"
    assert any("CUDA graph" in note for note in result.report["notes"])


@pytest.mark.slow
@pytest.mark.parametrize(("way", "listed_in", "status"), [("by_hand", "warnings", 0), ("ddp", "findings", 1)])
def test_replicas_that_may_drift_only_warn_and_the_other_parameters_are_still_compared(way, listed_in, status):
    result = on_a_device("train.py", 30, way, "weight@10", ranks=3)
    said = [(one["kind"], one["blame"]["ranks"], one["parameters"]) for one in result.report[listed_in]]
    assert (result.status, said) == (status, [("weights-differ", [1], ["2.weight"])]), result
    assert status or any("only the rest were compared" in row["detail"] for row in result.report["coverage"])
