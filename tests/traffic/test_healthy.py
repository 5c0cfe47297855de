"""Healthy jobs pass, and end with the same bits as they do unguarded."""

import os

import pytest
from support.command import needs
from support.guarded import final_weights, guarded, unguarded

COMMON_WAYS = (
    "ddp",
    "bfloat16",
    "scaler",
    "fsdp2",
    "tensor_parallel",
    "fp16_hook",
    "uneven",
    "pipeline",
    "private_adapter",
    "local_heads",
)
OTHER_WAYS = (
    *("ddp_views", "static_graph", "power_sgd", "post_local_sgd", "by_hand", "local_sgd", "sharded_optimizer"),
    *("compiled", "inductor"),
)


def check_training(folder, steps, ways, ranks=2, env=None):
    result = guarded("train.py", steps, *ways, ranks=ranks, env=env, timeout=3000)
    report = result.report
    assert (result.status, report["verdict"], report["warnings"]) == (0, "pass", []), result
    assert report["calls"] >= steps * len(ways)
    unchecked = {row["detail"] for row in report["coverage"] if row["strength"] == "none" and row["op"] != "weights"}
    # torch's `join` never waits for the call by which a rank says that it still has data.
    assert unchecked == ({"the script did not wait for it"} if "uneven" in ways else set())
    weights = final_weights(result.stdout)
    assert len(weights) == ranks * len(ways)
    assert weights == final_weights(unguarded("torchrun", ranks, "train.py", steps, *ways, cwd=folder, env=env))
    return report


@pytest.mark.slow_except("common")
@pytest.mark.parametrize(
    ("ways", "ranks"),
    [(COMMON_WAYS, 2), (OTHER_WAYS, 2), (COMMON_WAYS, 3), (OTHER_WAYS, 3)],
    ids=["common", "other", "three ranks, common", "three ranks, other"],
)
def test_training_raises_nothing_and_ends_with_the_same_weights(tmp_path, ways, ranks):
    report = check_training(tmp_path, 16, ways, ranks)
    assert {"weights", "all_reduce", "broadcast"} <= {row["op"] for row in report["coverage"]}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["ddp", "fsdp2", "tensor_parallel", "bfloat16", "scaler", "long_run"])
def test_2000_steps_raise_nothing(tmp_path, way):
    report = check_training(tmp_path, 2000, [way])
    assert report["steps"] == 2000 or way == "scaler"  # It skips the steps that overflow.


@pytest.mark.slow
def test_2000_steps_of_the_trainer_of_transformers_raise_nothing(tmp_path):
    needs("RANKPROOF_NEW_TRANSFORMERS" in os.environ, "RANKPROOF_NEW_TRANSFORMERS")
    env = {"PYTHONPATH": os.environ["RANKPROOF_NEW_TRANSFORMERS"], "HF_HUB_OFFLINE": "1"}
    check_training(tmp_path, 2000, ["trainer"], env=env)


def test_every_op_is_checked_and_what_is_not_is_counted():
    result = guarded("calls.py", ranks=3)
    assert (result.status, result.report["verdict"]) == (0, "pass"), result
    calls = {(row["op"], row["strength"], row["detail"]): row["calls"] for row in result.report["coverage"]}
    each = {"all_gather": 34, "all_to_all": 32, "broadcast": 17, "gather": 16, "scatter": 16, "send_recv": 50}
    assert calls.items() >= {(op, "exact", ""): count for op, count in each.items()}.items()
    assert (calls["reduce_scatter", "rounding", "bfloat16"], calls["reduce", "exact", ""]) == (8, 4)
    assert calls["all_reduce", "agreement", "max of float32"] == 4
    assert [key for key in calls if key[1] == "none"] == [("all_reduce", "none", "its tensor is sparse")]
    assert result.stdout.splitlines()[-1].endswith("only for equal results); 1 call not checked")


@pytest.mark.slow
def test_a_nan_in_a_metric_and_infinities_that_are_meant_stop_no_training():
    result = guarded("train.py", 12, "meant_values")
    assert (result.status, result.report["verdict"], result.report["steps"]) == (0, "pass", 12), result
    assert [(warning["kind"], warning["blame"]["ranks"]) for warning in result.report["warnings"]] == [
        ("not-finite", [1])
    ]


@pytest.mark.slow
def test_a_rank_with_no_optimizer_costs_the_others_neither_memory_nor_waits():
    result = guarded("train.py", 600, "teacher")
    assert (result.status, result.report["verdict"]) == (0, "pass"), result
    assert not any("a verdict took" in note for note in result.report["notes"])


@pytest.mark.slow
def test_a_sample_checks_its_share_and_counts_the_rest():
    report = guarded("calls.py", ranks=3, flags=("--every", 4)).report
    assert (report["verdict"], report["calls"] + report["counts"]["unsupported"]) == ("pass", 259)
    assert 40 <= report["calls"] <= 90


def test_mlx_inference_passes_and_gives_the_same_outputs(tmp_path):
    result = guarded("inference.py", ranks=3)
    assert (result.status, result.report["verdict"]) == (0, "pass"), result
    assert {row["op"] for row in result.report["coverage"]} == {"all_reduce", "all_gather", "send_recv"}
    assert any("mx.vmap" in note for note in result.report["notes"])
    outputs = final_weights(result.stdout)
    assert len(outputs) == 3 and outputs == final_weights(unguarded("mlx.launch", 3, "inference.py", cwd=tmp_path))
