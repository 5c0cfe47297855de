"""nccl-tests' flags mean what they mean there, or are refused by name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.perf import perf_report, row, settings
from support.reports import run_here, store, sweep
from support.timing import roster_of

from rankproof.backends.mpi.launch import Mpiexec
from rankproof.collectives.options import Options
from rankproof.collectives.perf.baseline import as_baseline, why_placed_differently
from rankproof.collectives.perf.flags import (
    check_datatype,
    check_for_ranks,
    check_op,
    check_settings,
    parse_bytes,
)
from rankproof.collectives.plan.footprint import check_fits
from rankproof.collectives.plan.table import count_for, sizes_of
from rankproof.errors import UsageError
from rankproof.model.cases import DTYPES, OPS
from rankproof.model.perf import TYPE_NAMES, bus_factor
from rankproof.units import MIB

LACKED = "-t -m -p -z -y -G -C -S -R -x -D -V -M -u -I -K --nthreads --agg_iters --cudagraph --blocking".split()


def refusal(*args):
    result = run_here("perf", *args)
    assert result.status == 2 and not result.stdout and "Traceback" not in result.stderr, result
    return result.stderr


@pytest.mark.parametrize("flag", LACKED)
def test_a_flag_that_we_lack_is_refused_by_name_wherever_it_stands(flag):
    joined = f"{flag}=2" if flag.startswith("--") else f"{flag}2"
    for args in (("all_reduce", flag, 2), (flag, 2, "all_reduce"), ("all_reduce", joined, "-b", 8)):
        assert "lacks" in (message := refusal(*args)) and flag in message


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("all_reduce -G 0 -t 1 -z0 --agg_iters=1 -b 64M", "above -e"),
        ("all_reduce -G", "-G"),
        ("all_reduce --sizes 8", "no flag --sizes"),
        ("hypercube_perf", "unknown op 'hypercube'"),
        ("all_reduce all_gather", "one op"),
        ("all_reduce -b 0 -f 2", "never grow"),
        ("all_reduce -b 8 -i 0", "never grow"),
        ("all_reduce -b 8 -e 1G -i 8", "10,000 sizes"),
        ("all_reduce -e 1X", "-e: '1X' is not a size"),
        ("all_reduce -n 0", "-n must be"),
        ("all_reduce -a 4", "-a must be"),
        ("all_reduce -g 0", "-g must be"),
        ("all_reduce -d flaot", "unknown dtype"),
        ("all_reduce -o mulsum", "mulsum"),
        ("broadcast -r 2 -g 2", "-r is 2"),
        ("all_reduce --min-busbw nan", "--min-busbw"),
        ("all_reduce -N 0 --find-slow", "-N 0"),
        ("all_reduce --backend sim", "no clock"),
        ("all_reduce --call gather=json:loads", "--call names gather"),
        ("all_reduce --local --hostfile hosts.json", "--local"),
        ("all_reduce -b 4000G -e 4000G", "lower -e or -g"),
    ],
)
def test_bad_usage_names_its_cause_before_any_rank_starts(args, words):
    assert words in (message := refusal(*args.split())) and "launching" not in message


@pytest.mark.parametrize("setting", ["SPLIT=MOD 8", "SPLIT=OR 0x0", "SPLIT_MASK=0x7", "MIN_BW=0.5", "DEVICE=0"])
def test_a_variable_of_nccl_tests_is_not_ignored(monkeypatch, setting):
    name, value = f"NCCL_TESTS_{setting}".split("=")
    monkeypatch.setenv(name, value)
    assert f"{name} is set" in refusal("all_reduce")


@pytest.mark.parametrize("setting", ["SPLIT=AND 0x0", "SPLIT=%1", "SPLIT_MASK=0x0", "SPLIT_MASK=", "MIN_BW=0.0"])
def test_a_variable_whose_value_changes_nothing_is_accepted(monkeypatch, setting):
    monkeypatch.setenv(*f"NCCL_TESTS_{setting}".split("="))
    assert check_settings(settings(), ()) == settings()


def test_in_a_job_each_process_is_one_rank(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "-g is 4" in refusal("all_reduce", "-g", 4)


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (sweep(), "holds no timings"),
        (perf_report(row(8, 5), settings=settings(op="gather")), "of gather"),
        (perf_report(row(8, 5), ranks=8), "with 8 ranks"),
        (perf_report(row(8, 5), backend="gloo"), "is of gloo"),
        (perf_report(row(16, 5)), "no row of this run"),
        (perf_report(row(8, 5)), "largest size"),
        (perf_report(row(32, 5), verdict="fail"), "a run that failed"),
        (perf_report(row(32, 5), functions={"all_reduce": "mine:reduce"}), "timed mine:reduce"),
        (perf_report(row(8, -5)), "damaged"),
    ],
)
def test_a_baseline_of_another_run_is_refused(stored, words, tmp_path):
    path = store(tmp_path / "old.json", stored)
    assert words in refusal("all_reduce", "-b", 8, "-e", 32, "-f", 4, "--backend", "mpi", "--baseline", path)


@pytest.mark.parametrize(
    ("roster", "words"),
    [(roster_of(2, 2, "cuda:1"), None), (roster_of(2, 1, "cuda:0"), "on 2 hosts"), (roster_of(2, 2), "is on host")],
)
def test_a_baseline_must_have_as_many_hosts_and_the_same_kind_of_device(roster, words):
    stored = perf_report(row(8, 5), roster={"host": {"another": ((0, 2),)}, "device": {"cuda:0": ((0, 2),)}})
    reason = why_placed_differently(as_baseline(stored, settings()), roster)
    assert words in reason if words else reason is None


def test_rank_0_takes_a_bad_baseline_into_the_job_so_that_no_rank_waits(monkeypatch, tmp_path):
    def join(launcher, options, progress):
        with pytest.raises(UsageError, match=r"absent\.json"):
            check_for_ranks(options, 2)
        raise UsageError("it joined")

    monkeypatch.setattr("rankproof.collectives.api.join", join)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "it joined" in refusal("all_reduce", "--backend", "mpi", "--baseline", tmp_path / "absent.json")


@pytest.mark.parametrize(
    ("backend", "size", "peak"),
    [("mpi", 128 * MIB, 374), ("gloo", 8, 230), ("mlx-ring", 128 * MIB, 589), ("jax", 128 * MIB, 845)],
)
def test_a_size_is_refused_with_no_more_memory_than_its_measured_peak(backend, size, peak):
    table = settings(minbytes=size, maxbytes=size)
    options = Options(backend=backend, perf=table, dtypes=("float32",), reductions=("sum",))
    with pytest.raises(UsageError, match="lower -e"):
        check_fits(options, 2, 1, peak * MIB)


def test_a_local_mpiexec_sees_no_allocation_and_keeps_the_users_variables(monkeypatch, tmp_path):
    kept = "SLURM_JOB_ID SLURM_TMPDIR PBS_O_WORKDIR HYDRA_IFACE HYDRA_BINDING OMPI_MCA_pmix_base_verbose".split()
    dropped = "SLURM_JOBID SLURM_NODELIST SLURM_JOB_NODELIST PBS_NODEFILE LSB_MCPU_HOSTS HYDRA_HOST_FILE".split()
    for name in (*kept, *dropped):
        monkeypatch.setenv(name, "1")
    environ = Mpiexec(tmp_path / "mpiexec", "MPICH").command(2, ["true"], tmp_path).environ
    assert [name for name in (*kept, *dropped) if name in environ] == kept


def test_the_baseline_is_never_overwritten(tmp_path):
    path = store(tmp_path / "old.json", perf_report(row(8, 5)))
    assert "would overwrite the baseline" in refusal("all_reduce", "--baseline", path, "-J", path)


def test_help_shows_a_launcher():
    assert "mpiexec -n 16 rankproof perf" in run_here("perf", "--help").stdout


def test_each_program_of_nccl_tests_names_its_op():
    programs = "all_reduce all_gather reduce_scatter broadcast reduce gather scatter alltoall sendrecv".split()
    assert tuple(check_op(f"{name}_perf") for name in programs) == tuple(map(check_op, programs)) == OPS


def test_each_type_of_nccl_tests_is_one_of_ours():
    assert [check_datatype(name) for name in TYPE_NAMES.values()] == [(dtype,) for dtype in check_datatype("all")]


@given(st.integers(0, 4096), st.sampled_from("KMGkmg"), st.sampled_from(["", "B", "i", "iB"]))
def test_sizes_are_binary_however_they_are_spelt(number, letter, ending):
    assert parse_bytes(f"{number}{letter}{ending}", "-b") == number << 10 * (1 + "kmg".index(letter.lower()))


def test_a_size_may_have_an_exponent():
    assert [parse_bytes(text, "-e") for text in ("1e6", "2.5E+09")] == [10**6, 25 * 10**8]


@given(st.text(max_size=12))
def test_any_text_is_a_size_or_bad_usage(text):
    try:
        assert parse_bytes(text, "-b") >= 0
    except UsageError as error:
        assert "-b" in str(error)


def test_sizes_step_by_a_factor_or_else_by_bytes():
    assert [*sizes_of(settings(minbytes=8, maxbytes=200, stepfactor=4))] == [8, 32, 128]
    assert [*sizes_of(settings(minbytes=8, maxbytes=28, stepfactor=1, stepbytes=10))] == [8, 18, 28]


@given(st.sampled_from([*TYPE_NAMES]), st.integers(0, 1 << 40), st.integers(2, 4096))
def test_a_piece_is_the_largest_multiple_of_16_bytes_that_fits(dtype, size, ranks):
    piece = count_for("all_gather", dtype, size, ranks) * DTYPES[dtype].size
    assert piece % 16 == 0 and piece * ranks <= size < (piece + 16) * ranks


def test_the_bus_factors_are_those_of_nccl_tests():
    assert [bus_factor(op, 4) for op in OPS] == [1.5, 0.75, 0.75, 1, 1, 0.75, 0.75, 0.75, 1]
