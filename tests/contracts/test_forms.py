"""A function gets its values in the form that it takes, or is told that it cannot."""

import functools
import re

import numpy as np
import pytest
from support.command import rankproof

from rankproof import UsageError
from rankproof.contracts import assert_contract, case_record, check_contract


def check(name, function, **options):
    return check_contract(name, function, timeout=60, **options)


def guarded(function):
    return lambda values: function(values) if len(values) else None


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def assert_passes(report, form):
    assert (report.verdict, report.warnings, report.counts.unsupported) == ("pass", (), 0), report.findings
    assert form in report.notes[0]


@pytest.mark.parametrize(
    ("mean", "form"),
    [
        (lambda torch, v: torch.stack(v).mean(0), "each value as a float32 torch tensor with no dimensions"),
        (lambda torch, v: torch.stack(v).sum().item() / len(v), "torch tensor with no dimensions"),
        (lambda torch, v: sum((x / len(v)).double() for x in v), "torch tensor with no dimensions"),
        (lambda torch, v: torch.cat(v).mean(0, keepdim=True), "torch tensor of one element"),
        (lambda torch, v: torch.mean(v), "all values as one float32 torch tensor"),
        (lambda torch, v: v.mean(axis=0), "all values as one float32 numpy array"),
        (lambda torch, v: np.concatenate(v).mean(), "numpy array of one element"),
    ],
)
def test_a_right_mean_of_arrays_passes_and_the_report_names_the_form(torch, mean, form):
    assert_passes(check("replica-mean", guarded(functools.partial(mean, torch))), form)


def test_a_function_that_returns_none_for_all_but_tensors_gets_them(torch):
    def mean(values):
        tensors = [value for value in values if torch.is_tensor(value)]
        return sum(tensors) / len(tensors) if tensors else None

    assert_passes(check("replica-mean", mean), "torch tensor")


def test_a_function_gets_mlx_arrays():
    mx = pytest.importorskip("mlx.core")
    assert_passes(check("replica-mean", guarded(lambda values: mx.stack(values).mean(0))), "MLX array")


def test_a_function_that_takes_several_libraries_arrays_gets_those_that_it_returns():
    jnp = pytest.importorskip("jax.numpy")
    assert_passes(check("replica-mean", guarded(lambda values: jnp.array(np.mean(values.tolist())))), "JAX array")


def sum_slots(torch, rows):
    slots = sorted({row[0] for row in rows})
    return [[slot, torch.stack([row[2] for row in rows if row[0] == slot]).sum(0)] for slot in slots]


def join_shards(torch, shards, total):
    reached, parts = 0, [torch.zeros(0)]
    for start, values in sorted(shards, key=lambda shard: shard[0]):
        if values.numel() and start != reached:
            return None
        reached += values.numel()
        parts.append(values)
    return torch.cat(parts) if reached == total else None


def test_the_other_contracts_give_tensors_too(torch):
    assert_passes(check("reduce-slots", functools.partial(sum_slots, torch)), "torch tensor")
    assert_passes(check("assemble-shards", functools.partial(join_shards, torch)), "each shard's values as one")


def test_a_strict_check_leaves_out_and_counts_what_float32_cannot_hold(torch):
    report = check("replica-mean", guarded(lambda v: torch.stack(v).sort().values.mean(0)), strict=True)
    assert (report.verdict, report.counts.unsupported) == ("pass", 25)
    assert "float32 cannot hold them: near overflow" in report.notes[1]
    assert check("assemble-shards", functools.partial(join_shards, torch), strict=True).verdict == "pass"


@pytest.mark.parametrize(
    ("mean", "kind", "mistake"),
    [
        (lambda torch, v: torch.stack(v).sum(0) / (len(v) + 1), "wrong-result", "divisor-one-more"),
        (lambda torch, v: torch.stack(v).unique().mean(0), "wrong-result", "equal-values-merged"),
        (lambda torch, v: torch.stack(v).mean(0) * 1.0001, "wrong-result", None),
        (lambda torch, v: torch.stack(v).bfloat16().mean(0), "wrong-result", None),
        (lambda torch, v: functools.reduce(torch.Tensor.add_, v) / len(v), "input-changed", None),
    ],
)
def test_a_wrong_mean_of_tensors_fails(torch, mean, kind, mistake):
    (finding,) = check("replica-mean", guarded(functools.partial(mean, torch))).findings
    assert (finding.kind, finding.mistake) == (kind, mistake)
    assert "it was given each value as a float32 torch tensor with no dimensions" in finding.details


def test_the_command_imports_a_library_for_a_function_that_does_not(tmp_path, torch):
    source = "def mean(values): return sum(value.detach() for value in values) / len(values) if values else None"
    (tmp_path / "mine.py").write_text(source)
    result = rankproof("contract", "replica-mean", "mine:mean", "--timeout", 60, cwd=tmp_path)
    assert result.status == 0, result
    assert result.report["summary"] == "mine:mean, given torch tensors, keeps replica-mean on all 181 cases"


@pytest.mark.parametrize(
    ("name", "function", "words"),
    [
        ("replica-mean", lambda values, weights: 0, "with (values), but this one takes (values, weights)"),
        ("replica-mean", lambda values, *, group: 0, "'group'"),
        ("reduce-slots", lambda: 0, "too many positional arguments"),
        ("assemble-shards", lambda shards: 0, "with (shards, total), but this one takes (shards)"),
    ],
)
def test_a_wrong_signature_is_bad_usage(name, function, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        check(name, function)


def test_the_command_exits_2_for_a_wrong_signature(tmp_path):
    (tmp_path / "mine.py").write_text("def mean(values, weights): ...")
    result = rankproof("contract", "replica-mean", "mine:mean", cwd=tmp_path)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_a_decorator_may_supply_an_argument():
    def mean(values, axis):
        return np.mean(values.tolist(), axis)

    assert check("replica-mean", functools.wraps(mean)(guarded(lambda values: mean(values, 0)))).verdict == "pass"


def test_a_function_that_wants_another_form_is_told_what_was_tried():
    with pytest.raises(UsageError, match=r"(?s)nothing was checked.*Python numbers.*no attribute 'keys'.*numpy arrays"):
        check("replica-mean", guarded(lambda states: states[0].keys()))


def test_a_function_that_always_raises_gives_one_finding_that_is_not_about_arithmetic():
    report = check("replica-mean", lambda values: {}["key"])
    assert ([finding.kind for finding in report.findings], report.counts.unsupported) == (["error"], 175)
    assert "none of its arithmetic was checked" in report.summary


def test_a_type_error_on_the_first_case_alone_is_a_finding():
    report = check("replica-mean", guarded(lambda values: len(None) if len(values) == 2 else np.mean(values)))
    assert [(finding.kind, finding.args) for finding in report.findings] == [("error", [[0, 0]])]


@pytest.mark.parametrize("call", [check_contract, assert_contract])
@pytest.mark.parametrize("argument", ["name", "function", "strict", "seed", "timeout"])
@pytest.mark.parametrize("wrong", [None, [1], b"1"])
def test_an_argument_of_the_wrong_type_is_bad_usage_and_is_named(call, argument, wrong):
    with pytest.raises(UsageError, match=f"^{argument} must be"):
        call(**{"name": "replica-mean", "function": sum, argument: wrong})


def test_a_wrong_progress_or_record_name_is_bad_usage():
    with pytest.raises(UsageError, match=r"^progress must be"):
        check_contract("replica-mean", sum, progress=print)
    with pytest.raises(UsageError, match=r"^name must be"):
        case_record(3)
