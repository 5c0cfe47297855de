"""Faults in real jobs. The damage is done in the sockets, below Python, or by the script."""

import re

import pytest
from support.guarded import SCRIPTS, guarded
from support.hosts import network, on_each_host

# For each function of `calls.py`: the kind of its finding, and who is at fault.
PLANTED = {
    "wrong_sum": ("wrong-sum", []),
    "swapped_in_a_sum": ("wrong-sum", []),
    "wrong_integer_sum": ("wrong-sum", []),
    "wrong_copy_of_a_sum": ("results-differ", [1]),
    "last_bit_of_a_copy": ("results-differ", []),
    "changed_in_a_gather": ("changed-piece", [1]),
    "swapped_in_a_message": ("changed-piece", [2, 1]),
    "changed_in_a_subgroup": ("changed-piece", [2, 1]),
    "written_before_the_wait": ("buffer-written", [1]),
    "input_reused": ("buffer-written", [1]),
    "other_dtypes": ("calls-differ", [1]),
    "nan": ("not-finite", [1]),
}


def function_at(site):
    lines = (SCRIPTS / "calls.py").read_text().splitlines()[: int(site.rpartition(":")[2])]
    return re.findall(r"^def (\w+)", "\n".join(lines), flags=re.MULTILINE)[-1]


def test_each_fault_gets_its_kind_its_line_and_its_culprit():
    result = guarded("calls.py", "faults", *PLANTED, ranks=3, flags=["--report-only"])
    found = {function_at(one["sites"][0]): (one["kind"], one["blame"]["ranks"]) for one in result.findings}
    assert (found, len(result.findings)) == (PLANTED, len(PLANTED)), result
    assert (result.status, result.report["was_stopped"]) == (1, False)
    assert result.stderr.count("rankproof guard: FAIL") == len(PLANTED)


@pytest.mark.slow_except("ddp")
@pytest.mark.parametrize(
    ("way", "fault", "kind"),
    [
        ("ddp", "high-bit", "wrong-sum"),
        ("bfloat16", "high-bit", "wrong-sum"),
        ("fsdp2", "low-bit", "changed-piece"),
        ("tensor_parallel", "zero", "wrong-sum"),
        ("compiled", "swap", "wrong-sum"),
        ("inductor", "zero", "wrong-sum"),
    ],
)
def test_a_damaged_message_stops_the_job_before_its_step_is_saved(tmp_path, way, fault, kind):
    result = guarded("train.py", 50, way, f"{fault}@5", "saving", ranks=3, cwd=tmp_path)
    assert [(finding["kind"], finding["step"]) for finding in result.findings] == [(kind, 5)], result
    assert (result.status, result.report["was_stopped"]) == (1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"step-{step}.pt" for step in range(1, 5)]


@pytest.mark.slow_except("ddp")
@pytest.mark.parametrize("way", ["ddp", "by_hand", "new_optimizers"])
def test_one_flipped_bit_in_a_weight_names_its_rank_among_three(way):
    result = guarded("train.py", 50, way, "weight@10", ranks=3)
    [finding] = result.findings
    assert (finding["kind"], finding["blame"]["ranks"]) == ("weights-differ", [1])
    assert finding["parameters"] == ["2.weight"]
    assert 10 <= finding["step"] <= 12 and result.status == 1


@pytest.mark.slow
@pytest.mark.parametrize("way", ["past_the_wrapper", "one_step_without_sync"])
def test_ddp_replicas_that_the_script_lets_part_fail(way):
    assert [finding["kind"] for finding in guarded("train.py", 20, way).findings] == ["weights-differ"]


@pytest.mark.slow
def test_infinite_weights_are_not_saved(tmp_path):
    result = guarded("train.py", 20, "sgd", "inf-gradient@5", "saving", cwd=tmp_path)
    assert [(one["kind"], one["step"], one["blame"]["ranks"]) for one in result.findings] == [("not-finite", 5, [1])]
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"step-{step}.pt" for step in range(1, 5)]


@pytest.mark.slow
def test_a_nan_in_a_few_figures_fails_a_job_that_never_trains_only_at_its_end():
    result = guarded("calls.py", "faults", "nan_in_a_metric", ranks=3)
    assert [(finding["kind"], finding["blame"]["ranks"]) for finding in result.findings] == [("not-finite", [1])]
    assert (result.status, result.report["was_stopped"]) == (1, False)


@pytest.mark.slow
def test_a_private_parameter_may_differ():
    result = guarded("train.py", 20, "ddp", "weight@10", flags=["--private", "2.weight"])
    assert (result.status, result.report["verdict"]) == (0, "pass"), result


@pytest.mark.slow_except("ddp-nan")
@pytest.mark.parametrize(("way", "value"), [("ddp", "nan"), ("ddp", "inf"), ("fsdp2", "nan"), ("by_hand", "nan")])
def test_a_nan_that_reaches_the_weights_names_the_rank_that_brought_it(way, value):
    result = guarded("train.py", 50, way, f"{value}@5")
    assert [(one["kind"], one["step"], one["blame"]["ranks"]) for one in result.findings] == [("not-finite", 5, [1])]


@pytest.mark.slow_except("sum:high-bit", "gather")
@pytest.mark.parametrize(
    ("fault", "kind", "culprits"),
    [("sum:high-bit", "wrong-sum", []), ("gather:low-bit", "changed-piece", [1]), ("sum:nan", "not-finite", [1])],
)
def test_faults_in_an_mlx_job(fault, kind, culprits):
    result = guarded("inference.py", fault, ranks=3)
    assert [(finding["kind"], finding["blame"]["ranks"]) for finding in result.findings] == [(kind, culprits)], result
    assert result.status == 1


@pytest.mark.slow
def test_a_corrupting_link_between_hosts_is_found():
    with network(3) as hosts:
        hosts.corrupt(0, 1)
        results = on_each_host(hosts, "guard", SCRIPTS / "train.py", 50, "fsdp2")
    finding = results[0].findings[0]
    assert (finding["kind"], finding["blame"]["hosts"][-1]) == ("changed-piece", "node1"), results[0]
    assert [result.status for result in results] == [1, 1, 1]
