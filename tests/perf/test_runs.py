"""`rankproof perf` on real ranks. No test asserts on a time, unless it has planted a delay that dwarfs any load."""

import json
import signal
import subprocess

import pytest
from support.command import BIN, ROOT, Running, rankproof
from support.launchers import LAUNCHERS, QUIET_MPI, under
from support.nccl import on_nccl
from support.perf import FUNCTIONS, last_line, perf, perf_report, row, table
from support.reports import store
from support.shim import plant

from rankproof.backends.catalog import traits_of
from rankproof.jobs.environment import free_ports, torchrun_variables
from rankproof.model.cases import OPS, PIECED_OPS, Case

SMALL = ("-b", "3K", "-e", "48K", "-f", 16, "-n", 3)
ONE_SIZE = ("-b", "4K", "-e", "4K", "-n", 3)
OWN = ("all_reduce", "--backend", "mpi", "--call", "all_reduce=slow_kernels:all_reduce", *ONE_SIZE)
QUICK = {("mpi", "all_reduce"), ("mpi", "scatter"), ("mlx-ring", "all_reduce")}


def slow_unless(is_quick, *values):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("backend", "op"),
    [slow_unless((name, op) in QUICK, name, op) for name in ("mpi", "gloo", "mlx-ring", "jax") for op in OPS],
)
def test_each_op_has_nccl_tests_rows_or_is_said_to_be_lacking(backend, op):
    result = perf(op, "--backend", backend, "-g", 3, *SMALL)
    if traits_of(backend).capabilities(3, None).why_unsupported(Case(op, "float32", 4)):
        assert result.status == 3 and f"no {op}" in last_line(result) and not table(result), result
        return
    assert result.status == 0 and last_line(result).startswith(f"# PASS: {op} right in 2 rows"), result
    assert "\n# Out of bounds values : 0 OK\n# Avg bus bandwidth    : " in result.stdout
    pieces, factor = (3, 2 / 3) if op in PIECED_OPS else (1, 4 / 3 if op == "all_reduce" else 1)
    for size, words, stored in zip((3072, 49152), table(result), result.report["rows"], strict=True):
        plain = stored["out_of_place"]
        assert (words[:3], words[8]) == ([str(size), str(size // 4 // pieces), "float"], "0")
        assert float(words[5]) == pytest.approx(plain["time_us"], rel=0.01)
        assert plain["algbw"] == pytest.approx(size / plain["time_us"] / 1000, rel=1e-4)
        assert plain["busbw"] == pytest.approx(plain["algbw"] * factor, rel=1e-4)
        assert 0 < plain["median_us"] <= plain["p99_us"] and plain["slowest_rank"] in range(3)


def assert_links_were_timed_and_right(result):
    """On busy cores a link may well be slow, or the time run out, so the verdict may be any."""
    assert result.report["counts"]["failed"] == 0 and {found["kind"] for found in result.findings} <= {"slow"}, result
    links = [(link["sender"], link["wrong_calls"], link["bytes_per_second"] > 0) for link in result.report["links"]]
    assert links == [(0, 0, True), (1, 0, True)], result


@pytest.mark.slow
def test_jax_times_a_donated_input_and_each_link_one_way():
    result = perf("all_reduce", "--backend", "jax", *ONE_SIZE, "--find-slow")
    assert table(result)[0][12] == "0", result
    assert_links_were_timed_and_right(result)


def test_on_the_model_of_nccl_it_runs_and_refuses_what_a_gpu_cannot_hold():
    flags = ("all_gather", "--backend", "nccl", "-n", 3, "-b", "4K", "-f", 1 << 18)
    result = perf(*flags, "-e", "4K", env=on_nccl())
    assert result.status == 0 and table(result)[0][8::4] == ["0", "0"], result
    result = perf(*flags, "-e", "1G", env=on_nccl())
    assert result.status == 2 and "on a GPU that has 1 GiB free" in result.stderr and not result.stdout, result


@pytest.mark.parametrize("launcher", [slow_unless(name == "gforker", name) for name in LAUNCHERS])
def test_under_a_launcher_one_table_is_printed(launcher):
    result = rankproof("perf", "all_gather", "-g", 1, *SMALL, "--find-slow", **under(launcher, 2))
    assert len(table(result)) == 2, result
    assert_links_were_timed_and_right(result)


@pytest.mark.slow
def test_a_host_file_brings_the_table_and_the_gates_back(tmp_path):
    (hosts := tmp_path / "hosts.json").write_text(json.dumps([{"ssh": "127.0.0.1", "ips": ["127.0.0.1"]}] * 2))
    result = perf("all_reduce", *SMALL, "--hostfile", hosts, "--min-busbw", 1e6)
    assert (result.status, len(table(result)), len(result.report["links"])) == (1, 2, 2), result


@pytest.mark.slow
def test_all_types_reductions_roots_and_cycles_make_rows_and_the_rest_are_counted():
    result = perf("reduce", "--backend", "mpi", *ONE_SIZE, "-d", "all", "-o", "all", "-r", "all", "-N", 2)
    rows = table(result)
    assert result.status == 0 and len(rows) + result.report["counts"]["unsupported"] == 12 * 5 * 2 * 2, result
    assert {("double", "max", "1"), ("int8", "prod", "0")} <= {tuple(row[2:5]) for row in rows}


def test_wrong_elements_are_counted_explained_and_blamed_in_comments():
    result = perf("all_gather", "--backend", "mpi", "-g", 3, *SMALL, env=plant("sent-bit", rank=2, above=2048))
    assert result.status == 1 and [row[8] for row in table(result)] == ["0", "3"], result
    assert "Out of bounds values : 1 FAILED" in result.stdout and "right up to 2048 bytes" in result.stdout
    assert "\n# FAIL  rank 2 sends wrong data, in all_gather" in result.stdout
    assert last_line(result) == "# FAIL: rank 2 sends wrong data: bit-flip in all_gather"
    assert result.findings[0]["blame"]["hosts"] == [*result.report["roster"]["host"]]


def test_without_checks_it_claims_none():
    result = perf("all_reduce", "--backend", "mpi", *ONE_SIZE, "-c", 0, env=plant("bit"))
    assert (result.status, result.report["verdict"], table(result)[0][8]) == (0, "inconclusive", "N/A"), result
    assert last_line(result).startswith("# TIMED: all_reduce was not checked")


def test_a_rank_that_dies_is_blamed_and_the_rows_before_it_stand():
    result = perf("all_reduce", "--backend", "mpi", *SMALL, env=plant("crash", rank=1, above=4096))
    assert result.status == 1 and last_line(result) == "# FAIL: rank 1 died: crash in all_reduce", result
    assert "0 OK" not in result.stdout and result.findings[0]["blame"]["ranks"] == [1]


@pytest.mark.slow
def test_a_rank_that_is_stopped_is_blamed_for_the_hang():
    stop = plant("crash", rank=2, above=4096, signal=int(signal.SIGSTOP))
    result = rankproof("perf", "all_reduce", *SMALL, "-T", 2, **under("hydra", 3, env=stop))
    assert "\n# FAIL: rank 2 stopped responding: hang in all_reduce\n" in result.stdout, result
    assert result.findings[0]["blame"]["hosts"] == [*result.report["roster"]["host"]]


def test_a_function_is_called_as_often_as_the_flags_say(tmp_path):
    result = perf(*OWN, "-w", 5, "-c", 2, cwd=FUNCTIONS, env={"COUNT_IN": str(tmp_path / "calls")})
    assert result.status == 0 and table(result)[0][9:] == ["N/A"] * 4, result
    assert int((tmp_path / "calls").read_text()) == 1 + 5 + 3 + 2


def test_a_function_that_raises_while_it_is_timed_is_a_finding():
    result = perf(*OWN, cwd=FUNCTIONS, env={"RAISE_AT": "4"})
    assert (result.status, result.findings[0]["kind"]) == (1, "error") and "the kernel timed out" in result.stdout


@pytest.mark.slow
def test_a_rank_that_arrives_late_is_not_taken_for_a_link():
    result = perf(*OWN, "-g", 3, "--min-busbw", 1, cwd=FUNCTIONS, env={"LATE_RANK": "1", "LATE_MS": "80"})
    (finding,) = result.findings
    assert (result.status, finding["blame"]["culprit"], finding["blame"]["ranks"]) == (1, "late", [1]), result
    assert last_line(result).startswith("# FAIL: rank 1 arrives ") and "below --min-busbw 1" in finding["summary"]


def test_a_run_behind_its_baseline_fails_and_one_ahead_of_it_passes(tmp_path):
    fast, slow = tmp_path / "fast.json", tmp_path / "slow.json"
    fast.write_text(json.dumps(perf(*OWN, cwd=FUNCTIONS).report))
    behind = perf(*OWN, "--baseline", fast, "--explain-time", 1, cwd=FUNCTIONS, env={"LATE_MS": "150"})
    assert behind.status == 1 and "times the baseline's time" in last_line(behind), behind
    assert behind.findings[0]["blame"]["ranks"] == [] and "0 OK" in behind.stdout
    passed = behind.report | {"verdict": "pass", "findings": []}  # A run that failed is no baseline.
    slow.write_bytes(b"\xef\xbb\xbf" + json.dumps(passed, indent=1).replace("\n", "\r\n").encode())
    ahead = perf(*OWN, "--baseline", slow, "--min-busbw", 1e-9, cwd=FUNCTIONS)
    assert ahead.status == 0 and "within the baseline's noise" in last_line(ahead), ahead


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "words"), [(None, "old.json"), ("a", "is of a run on 1 host")])
def test_every_rank_of_a_job_refuses_a_bad_baseline(stored, words, tmp_path):
    if stored:
        store(tmp_path / "old.json", perf_report(row(4096, 5), backend="gloo", roster={"host": {stored: ((0, 2),)}}))
    (port,) = free_ports(1)
    flags = ("perf", "all_reduce", "--backend", "gloo", *ONE_SIZE, "--baseline", tmp_path / "old.json")
    jobs = [
        Running(*flags, env=torchrun_variables(rank, 2, port) | {"RANKPROOF_HOST": f"node{rank}"}) for rank in range(2)
    ]
    results = [job.wait() for job in jobs]
    assert [result.status for result in results] == [2, 2] and words in results[0].stderr, results


@pytest.mark.parametrize(
    "args",
    [("perf", "all_reduce", *ONE_SIZE), ("sweep", "--ops", "gather", "--dtypes", "int32", "--sizes", 8)],
    ids=["perf", "sweep"],
)
def test_local_ignores_the_job_around_it(args):
    job = {"RANK": "5", "WORLD_SIZE": "4", "PMI_RANK": "3", "PMI_SIZE": "8", "SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0"}
    result = rankproof(*args, "--local", env=QUIET_MPI | job | {"SLURM_PROCID": "3", "SLURM_NODELIST": "far[1-8]"})
    assert (result.status, result.report["ranks"], result.report["job_id"]) == (0, 2, "77"), result


def test_endless_cycles_print_rows_as_they_come_and_are_no_pass():
    running = Running("perf", "all_reduce", "--backend", "mpi", *ONE_SIZE, "-N", 0, env=QUIET_MPI)
    try:
        assert any(not line.startswith("#") for line in running.process.stdout)
    finally:
        running.process.send_signal(signal.SIGINT)
        result = running.wait()
    assert result.status == 3 and "interrupted" in last_line(result) and " INCOMPLETE\n" in result.stdout, result


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mpi", "gloo", "mlx-ring", "jax"])
def test_the_usual_line_runs(backend):
    result = perf("all_reduce", "-b", 8, "-e", "128M", "-f", 2, "--backend", backend)
    assert result.status == 0 and [int(row[0]) for row in table(result)] == [8 << step for step in range(25)], result


def run_prolog(folder, command, flags=""):
    """Run the example with a stand-in for scontrol, which writes its arguments to `drained`. Gives its status."""
    write_script(folder / "scontrol", f'printf "%s\\n" "$@" > {folder}/drained')
    write_script(folder / "logger", "")
    env = {
        "PATH": f"{folder}:/usr/bin:/bin",
        "RANKPROOF": command,
        "FLAGS": flags,
        **dict.fromkeys(("REPORTS", "TEXTFILES"), folder),
        "SLURMD_NODENAME": "node7",
        "SLURM_JOB_ID": "5",
        **QUIET_MPI,
    }
    return subprocess.run([ROOT / "examples/slurm/prolog.sh"], env=env, timeout=300).returncode


def write_script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(("busbw", "status"), [slow_unless(False, 0, 0), (1e6, 1)])
def test_the_example_prolog_drains_a_slow_node_with_the_last_line(busbw, status, tmp_path):
    assert run_prolog(tmp_path, BIN / "rankproof", f"--backend mpi -b 4K -e 4K --min-busbw {busbw}") == status
    metric = f'rankproof_exit_status{{report="{tmp_path}/prolog.json",command="perf"}} {status}'
    assert metric in (tmp_path / "rankproof.prom").read_text().splitlines()
    assert (tmp_path / "drained").exists() == bool(status)
    if status:
        assert "NodeName=node7\nState=DRAIN\nReason=rankproof FAIL: all_reduce" in (tmp_path / "drained").read_text()


@pytest.mark.parametrize(("status", "drains"), [(2, False), (124, True), (137, True)])
def test_the_example_prolog_drains_a_node_that_hangs_and_never_repeats_an_old_verdict(status, drains, tmp_path):
    old = [tmp_path / "prolog.json", tmp_path / "rankproof.prom"]
    for path in old:
        path.write_text("an earlier pass")
    assert run_prolog(tmp_path, write_script(tmp_path / "rankproof", f"exit {status}")) == int(drains)
    assert (tmp_path / "drained").exists() == drains and not any(path.exists() for path in old)
