"""`--call`: a user's function in an op's place, on real ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.command import ROOT, rankproof
from support.launchers import under
from support.nccl import on_nccl

from rankproof import UsageError, sweep
from rankproof.collectives.api import replay
from rankproof.collectives.evidence import Trial
from rankproof.collectives.tokens import Replay, encode
from rankproof.model.cases import OPS, Case

HERE, EXAMPLE = Path(__file__).parent, ROOT / "examples" / "own_collective"
SMALL = ("--dtypes", "int32", "--sizes", "12,4KiB", "--repeat", 2, "--explain-time", 2)


def call(target, *flags, backend="mpi", **where):
    return rankproof("sweep", "--backend", backend, "--call", f"all_reduce={target}", *flags, cwd=HERE, **where)


def test_the_examples_race_is_found_and_its_token_passes_on_the_repair():
    flags = ("sweep", "--backend", "mpi", "--dtypes", "int32", "--sizes", "4KiB", "--explain-time", 3)
    racy = rankproof(*flags, "--call", "all_reduce=inbox:racy_sum", cwd=EXAMPLE)
    assert racy.status == 1 and racy.findings[0]["kind"] == "overtaken", racy
    assert "input to the next call" in racy.stdout and "a missing exit barrier" in racy.stdout, racy
    token = racy.findings[0]["replay"]
    assert rankproof("replay", token, cwd=EXAMPLE).status == 1
    assert rankproof("replay", token, "--call", "all_reduce=inbox:safe_sum", cwd=EXAMPLE).status == 0
    safe = rankproof(*flags, "--call", "all_reduce=inbox:safe_sum", cwd=EXAMPLE)
    assert (safe.status, safe.report["functions"]) == (0, {"all_reduce": "inbox:safe_sum"}), safe


@pytest.mark.slow
def test_a_right_function_passes_for_every_op_root_reduction_and_pace():
    calls = [word for op in OPS for word in ("--call", f"{op}=kernels:{op}")]
    result = rankproof("sweep", "--backend", "mpi", "-n", 3, *calls, *SMALL, cwd=HERE)
    assert result.status == 0, result
    assert len(result.report["calls_by_pace"]) == 5 and "refused: no prod" in result.stdout


def test_a_wrong_function_is_explained_and_shrunk():
    (finding,) = call(
        "kernels:drops_an_odd_tail", "--dtypes", "int32", "--profile", "quick", "--pace", "steady"
    ).findings
    assert (finding["kind"], finding["count"], finding["particulars"]["remainders"]) == ("unwritten", 1, [1])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("too_short", "returned 0 x int32, not 1 x int32"),
        ("widened", "returned 1 x float64, not 1 x int32"),
        ("returns_nothing", "returned None, not its output as a numpy array"),
        ("raises", "KeyError: 'workspace' (at kernels.py:"),
        ("exits", "it tried to exit"),
    ],
)
@pytest.mark.slow_except("too_short")
def test_a_bad_result_or_an_exception_is_a_finding(name, words):
    result = call(f"kernels:{name}", *SMALL, "--sizes", 12)
    assert (result.status, [finding["kind"] for finding in result.findings]) == (1, ["error"]), result
    assert words in result.findings[0]["summary"] and "Traceback" not in result.stderr


def test_a_function_that_never_returns_is_a_hang():
    result = call("kernels:hangs", *SMALL, "--timeout", 2)
    assert (result.status, result.findings[0]["kind"]) == (1, "hang"), result


def test_a_function_that_declines_everything_is_no_pass():
    result = call("kernels:declines", *SMALL)
    assert result.status == 3 and "the function declined every case" in result.stdout, result


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("absent:f", "cannot import absent: ModuleNotFoundError"),
        ("kernels:absent", "kernels has no function 'absent'; it has: all_reduce"),
        ("kernels:NOT_A_FUNCTION", "is not a function"),
        ("kernels:needs_a_group", "missing a required argument: 'group'"),
        ("kernels:is_a_coroutine", "is a coroutine"),
        ("kernels", "names no function"),
    ],
)
@pytest.mark.slow_except("absent:f")
def test_a_function_that_cannot_be_called_is_bad_usage(target, words):
    result = call(target, *SMALL)
    assert (result.status, result.stderr.count(words), "Traceback" in result.stderr) == (2, 1, False), result


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"call": "kernels:plain_sum"}, "names no op"),
        ({"call": len}, "must say which op"),
        ({"call": {"all_reduce": lambda x: x}}, "the ranks cannot import"),
        ({"call": ["all_reduce=a:b", "allreduce=a:c"]}, "two functions for all_reduce"),
        ({"call": "all_reduce=a:b", "ops": "gather"}, "leave --ops out"),
        ({"call": "all_reduce=a:b", "backend": "sim"}, "the simulator has none"),
        ({"pace": "brisk"}, "brisk"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(options, words):
    with pytest.raises(UsageError, match=words):
        sweep(**options)


@pytest.mark.parametrize(("backend", "name"), [("gloo", "torch_sum"), ("mlx-ring", "mlx_sum"), ("jax", "jax_sum")])
@pytest.mark.slow_except("mlx-ring", "gloo")
def test_each_back_end_gives_its_own_arrays(backend, name):
    right = call(f"framework_kernels:{name}", *SMALL, "--sizes", 64, backend=backend)
    assert right.status == 0 and right.report["calls_by_pace"]["burst"], right
    wrong = call("framework_kernels:only_its_own", *SMALL, "--sizes", 64, "--pace", "burst", backend=backend)
    assert (wrong.status, wrong.findings[0]["kind"]) == (1, "unwritten"), wrong


def test_on_a_gpu_a_burst_waits_for_the_device_only_at_its_end():
    flags = ("--dtypes", "float32", "--sizes", "1KiB", "--pace", "burst", "--repeat", 48)
    result = call("framework_kernels:counts_synchronisations", *flags, backend="nccl", env=on_nccl())
    assert result.status == 0 and result.report["calls"] >= 96, result


def test_under_a_launcher_a_fault_and_a_bad_name_keep_their_exit_status():
    assert call("kernels:drops_an_odd_tail", *SMALL, **under("gforker", 2)).status == 1
    assert call("kernels:absent", *SMALL, **under("gforker", 2)).status == 2


USERS_TEST = """
import rankproof

def fused_sum(x):
    from mpi4py import MPI
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x)
    return x

def doubled(x):
    return x + x

SMALL = dict(backend="mpi", dtypes="int32", sizes=64, repeat=2, explain_time=2)

def test_right():
    rankproof.assert_collective("all_reduce", fused_sum, **SMALL)

def test_wrong():
    rankproof.assert_collective("all_reduce", doubled, **SMALL)
"""


def test_one_line_checks_a_function_in_a_users_pytest(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    ran = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (
        "FAILED test_mine.py::test_wrong" in ran.stdout
        and "1 failed, 1 passed" in ran.stdout
        and "miscounted" in ran.stdout
        and "rankproof replay" in ran.stdout
    ), ran


@pytest.mark.slow
def test_a_burst_may_outlast_the_timeout_of_one_call():
    flags = ("--dtypes", "int32", "--sizes", 4, "--pace", "burst", "--repeat", 1, "--timeout", 2)
    assert call("kernels:slow", *flags).status == 0


def test_only_not_implemented_error_declines_a_case():
    result = call("framework_kernels:fails_in_a_refusals_words", *SMALL, "--pace", "steady", backend="gloo")
    assert (result.status, result.findings[0]["kind"]) == (1, "error"), result


def test_a_lazy_result_is_computed_on_the_ranks_that_ignore_it():
    flags = ("--backend", "mlx-ring", "--call", "gather=framework_kernels:mlx_gather", *SMALL, "--timeout", 10)
    assert rankproof("sweep", *flags, cwd=HERE).status == 0


def test_a_call_that_returns_before_its_input_is_read_needs_the_input_overwritten():
    flags = ("--dtypes", "int32", "--sizes", "1KiB", "--pace", "burst", "--repeat", 16, "--explain-time", 4)
    result = call("kernels:returns_while_it_is_still_sending", *flags)
    assert [finding["kind"] for finding in result.findings] == ["overtaken"], result
    assert "burst-overwrite" in result.findings[0]["title"] and "still being read" in result.stdout, result


def test_under_a_launcher_an_import_that_fails_on_one_rank_is_bad_usage(tmp_path):
    module = "from mpi4py.MPI import COMM_WORLD as W\nif W.rank: import absent\nW.Barrier()\nf = abs\n"
    (tmp_path / "uneven.py").write_text(module)
    result = call(f"{tmp_path / 'uneven.py'}:f", *SMALL, **under("gforker", 2))
    assert result.status == 2 and "on rank 1" in result.stderr and "No module named 'absent'" in result.stderr, result


def test_a_replay_refuses_a_function_that_it_would_never_call():
    token = encode(Replay("mpi", 2, (Trial(Case("all_gather", "int32", 4), 1),)))
    with pytest.raises(UsageError, match="calls only all_gather"):
        replay(token, call="all_reduce=kernels:all_reduce")


@pytest.mark.parametrize(("name", "reduction"), [("late_sum", "sum"), ("late_max", "max")])
def test_a_late_rank_meets_each_range_of_sizes_and_each_reduction(name, reduction):
    flags = ("--dtypes", "int32", "--max-size", "64KiB", "--pace", "skewed", "--explain-time", 0.5)
    result = call(f"kernels:{name}", *flags)
    assert (result.status, result.findings[0]["case"]["reduce"]) == (1, reduction), result


def test_a_fault_that_begins_after_many_calls_says_so():
    result = call(
        "kernels:wears_out", "--dtypes", "int32", "--profile", "quick", "--max-size", 4096, "--explain-time", 2
    )
    assert "it began part-way, after 40 calls" in result.stdout and "only sums were checked" in result.stdout, result


def test_sends_that_are_still_queued_go_on_while_a_rank_waits_for_the_others():
    flags = ("--dtypes", "int32", "--sizes", 16, "--pace", "burst", "--repeat", 160, "--timeout", 10)
    result = rankproof("sweep", "--backend", "mpi", "--call", "broadcast=kernels:buffered_broadcast", *flags, cwd=HERE)
    assert result.status == 0, result
