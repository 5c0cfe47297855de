import json
from dataclasses import replace

import pytest

from rankproof import Counts, UsageError
from rankproof.backends.catalog import backend_under
from rankproof.backends.mlx.hostfile import Host, HostFile, choose_transports, read_hostfile
from rankproof.collectives.job.hostfile_rank import StatusMessage
from rankproof.collectives.options import Options
from rankproof.collectives.verdict.conclude import lone_rank
from rankproof.collectives.verdict.merging import combine_transports
from rankproof.comm.framing import from_word, to_word
from rankproof.jobs.launchers import find_launcher
from rankproof.model.sweep import SweepFinding


def cabled(size, joined, backend=""):
    rows = [[f"rdma_en{j}" if i != j and joined(i, j) else None for j in range(size)] for i in range(size)]
    return HostFile([Host(f"mac{i}", ["127.0.0.1"], row) for i, row in enumerate(rows)], backend)


MESH, RING = cabled(4, lambda i, j: True), cabled(4, lambda i, j: (i - j) % 2)


def test_auto_runs_every_transport_that_the_cabling_allows():
    assert choose_transports(MESH, "auto") == ["mlx-jaccl", "mlx-jaccl-ring"]
    assert choose_transports(RING, "auto") == ["mlx-jaccl-ring"]
    assert choose_transports(cabled(3, lambda i, j: False), "auto") == ["mlx-ring"]
    assert choose_transports(replace(MESH, backend="ring"), "auto") == ["mlx-ring"]


@pytest.mark.parametrize(
    ("file", "asked", "words"),
    [
        (RING, "mlx-jaccl", "no full mesh"),
        (cabled(4, lambda i, j: i < 1), "auto", "no ring"),
        (MESH, "gloo", "cannot run"),
    ],
)
def test_a_transport_that_the_file_does_not_allow_is_refused(file, asked, words):
    with pytest.raises(UsageError, match=words):
        choose_transports(file, asked)


def test_both_forms_of_the_file_read_alike(tmp_path):
    hosts = [{"ssh": "mac0", "ips": ["127.0.0.1"]}]
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbf\r\n" + json.dumps(hosts).encode())
    (tmp_path / "object").write_text(json.dumps({"hosts": hosts}))
    assert read_hostfile(tmp_path / "list") == read_hostfile(tmp_path / "object")


@pytest.mark.parametrize("text", ["", "mac0 slots=1", "[]", '[["127.0.0.1:5000"]]', '[{"ssh": "-v"}]', '{"a": 1}'])
def test_a_bad_file_is_named(tmp_path, text):
    (path := tmp_path / "hosts.json").write_text(text)
    with pytest.raises(UsageError, match=r"hosts\.json"):
        read_hostfile(path)


def test_a_failing_ring_is_not_hidden_by_a_passing_mesh():
    mesh = replace(lone_rank(Options(backend="mlx-jaccl")), verdict="pass", counts=Counts(5))
    finding = SweepFinding(kind="misplaced", summary="", title="all_gather")
    ring = replace(mesh, backend="mlx-jaccl-ring", verdict="fail", counts=Counts(4, 1), findings=(finding,))
    both = combine_transports([mesh, from_word(to_word(StatusMessage(report=ring)), StatusMessage).report])
    assert (both.exit_status, both.counts) == (1, Counts(9, 1))
    assert [each.title for each in both.findings] == ["all_gather  on mlx-jaccl-ring"]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "3", "MASTER_ADDR": "node0"}, ("srun", "gloo", 3)),
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "3", "PMI_RANK": "3"}, ("srun", "mpi", 3)),
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "RANK": "9", "WORLD_SIZE": "16"}, ("torchrun", "gloo", 9)),
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "3", "PMI_RANK": "3", "MASTER_ADDR": "node0"}, ("srun", "mpi", 3)),
        ({"OMPI_COMM_WORLD_RANK": "2", "MLX_MPI_LIBNAME": "libmpi.so"}, ("mpiexec", "mlx-mpi", 2)),
        ({"MLX_RANK": "1"}, ("mlx.launch", "mlx-ring", 1)),
        ({"SLURM_PROCID": "0"}, None),
    ],
)
def test_the_innermost_launcher_is_the_one_joined(environ, expected):
    launcher = find_launcher(environ)
    assert (launcher and (launcher.name, backend_under(launcher, environ), launcher.rank)) == expected
