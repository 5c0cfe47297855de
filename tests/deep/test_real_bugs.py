"""The deep profile on released libraries, with no case written for their bugs."""

import os

import pytest
from support.command import rankproof
from support.scripts import open_mpi, run_script

DEEP = ("sweep", "--profile", "deep", "--pace", "steady", "--explain-time", 5)
SATURATION = (*DEEP, "--backend", "mpi", "--ops", "all_reduce", "--dtypes", "uint8", "--reduce", "sum", "--sizes", 35)


def known(result):
    return {(finding["known"] or "new").rpartition("/")[2]: finding for finding in result.findings}


def test_it_finds_gloos_bugs_with_views_and_in_a_manager(tmp_path):
    flags = ("--repeat", 1, "--ops", "all_reduce,scatter", "--dtypes", "int32", "--reduce", "sum", "--sizes", 140)
    result = rankproof(*DEEP, "--backend", "gloo", *flags)
    assert (result.status, known(result).keys()) == (1, {"192920", "24836", "torch-manager-reduction"}), result
    script = known(result)["192920"]["script"]
    assert "rankproof" not in "".join(line for line in script.splitlines() if not line.startswith("#"))
    ran = run_script(script, tmp_path)
    assert ran.returncode == 1 and "buffer cells" in ran.stdout, ran


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "flags"),
    [
        ("gloo-all-to-all-views", ("--ops", "all_to_all", "--dtypes", "int32")),
        ("gloo-complex-product", ("--ops", "reduce_scatter", "--dtypes", "complex64", "--reduce", "prod")),
    ],
)
def test_it_finds_the_calls_that_gloo_should_refuse_and_gets_wrong(bug, flags, tmp_path):
    finding = known(rankproof(*DEEP, "--backend", "gloo", "--sizes", 280, *flags))[bug]
    assert run_script(finding["script"], tmp_path).returncode == 1


@pytest.mark.slow
def test_it_finds_jaxs_float16_sum_and_the_script_carries_the_rare_values(tmp_path):
    flags = ("--ops", "all_reduce", "--dtypes", "float16", "--reduce", "sum", "--sizes", "256KiB")
    result = rankproof(*DEEP, "--backend", "jax", *flags)
    assert (result.status, known(result).keys()) == (1, {"152300"}), result
    ran = run_script(result.findings[0]["script"], tmp_path)
    assert ran.returncode == 1 and "output cells" in ran.stdout, ran


def test_it_finds_open_mpis_saturating_sums_and_the_work_around_cures_the_script(tmp_path):
    if "avx2" not in open("/proc/cpuinfo").read():  # noqa: SIM115
        pytest.skip("Open MPI saturates only in its AVX loops")
    result = rankproof(*SATURATION, "--allow-known", **open_mpi())
    assert (result.status, result.findings) == (0, []), result
    assert "ompi/issues/8045" in result.stdout
    (finding,) = rankproof(*SATURATION, **open_mpi()).findings
    assert run_script(finding["script"], tmp_path, **open_mpi()).returncode == 1
    cured = os.environ | {"OMPI_MCA_op": "^avx"}
    assert run_script(finding["script"], tmp_path, env=cured, **open_mpi()).returncode == 0


def test_a_nan_in_a_maximum_is_a_note_and_no_failure():
    flags = ("--ops", "all_reduce", "--dtypes", "float32", "--reduce", "max", "--sizes", 140)
    result = rankproof(*DEEP, "--backend", "mpi", *flags)
    assert result.status == 0 and "a NaN in max" in result.stdout, result


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_on_mpich_every_finding_is_known_and_shown_by_its_script(ranks, tmp_path):
    result = rankproof("sweep", "--profile", "deep", "--backend", "mpi", "-n", ranks, timeout=3600)
    assert result.status in (0, 1) and "new" not in known(result), result
    for finding in result.findings:
        assert run_script(finding["script"], tmp_path).returncode == 1
