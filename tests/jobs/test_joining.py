"""Jobs that do not start: the report names the ranks and hosts that came, and those that did not."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from support.command import BIN, Running, rankproof
from support.hosts import network
from support.launchers import QUIET_MPI, by_hand, under

from rankproof import UsageError
from rankproof.backends.torch.store import StoreMailbox, meet, own_connection
from rankproof.jobs.environment import free_ports
from rankproof.jobs.joining import JoinError
from rankproof.jobs.launchers import find_launcher

ONE_CASE = ("sweep", "--ops", "all_reduce", "--dtypes", "int32", "--reduce", "sum", "--sizes", 4)
HASTY = (*ONE_CASE, "--start-timeout", 6)


def run_all(ranks, *args):
    return [job.wait() for job in [Running(*args, **rank) for rank in ranks]]


def check_inconclusive(results):
    for result in results:
        assert result.status == 3, result
        assert "frame #" not in result.stdout + result.stderr and "Traceback" not in result.stderr, result


@pytest.mark.slow
def test_a_torch_rank_that_never_starts_is_named_once_with_the_hosts_that_came():
    with by_hand([0, 2], 3) as ranks:
        first, other = results = run_all(ranks, *HASTY)
    check_inconclusive(results)
    assert first.report["summary"] == "rank 1 did not join the job within 6 s; ranks 0, 2 (node0, node1) did"
    assert (first.report["never_joined"], first.findings, other.stdout) == ([1], [], "")


@pytest.mark.parametrize(
    ("ranks", "clue"),
    [([(0, 2), (1, 3)], "came with WORLD_SIZE="), ([(0, 3), (1, 3), (1, 3)], "more than one process came with RANK=1")],
)
def test_ranks_whose_variables_contradict_each_other_are_told_so(ranks, clue):
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        errors = [job.exception() for job in [pool.submit(meet, store, rank, size, 2) for rank, size in ranks]]
    assert all(clue in " ".join(error.details) for error in errors)


def test_a_rank_0_that_dies_while_the_others_wait_is_named_without_frames():
    with by_hand([0, 1], 3) as ranks:
        first, other = (Running(*ONE_CASE, **rank) for rank in ranks)
        # Rank 0 is a client of its own store too, and the namespace's tables list both ends of each connection.
        tables = [Path(f"/proc/{other.process.pid}/net/{name}") for name in ("tcp", "tcp6")]
        while other.process.poll() is None and sum(t.read_text().count(" 01 ") for t in tables if t.exists()) < 4:
            time.sleep(0.1)
        time.sleep(1)
        first.process.kill()
        first.wait()
        result = other.wait()
    check_inconclusive([result])
    assert "rank 0, which hosts the job's store, has left" in result.stdout


def test_a_rank_that_comes_too_late_does_not_blame_rank_0():
    store = dist.HashStore()
    for rank in (0, 1):
        with pytest.raises(JoinError) as raised:
            meet(store, rank, 2, 0.1)
        assert raised.value.missing == (1,)


@pytest.mark.slow
def test_the_start_timeout_does_not_cover_importing_the_library(tmp_path):
    hook = "lambda event, args: event == 'import' and args[0] == 'torch.distributed' and time.sleep(6)"
    (tmp_path / "sitecustomize.py").write_text(f"import sys, time; sys.addaudithook({hook})")
    slow_import = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = rankproof(*ONE_CASE, "--backend", "gloo", "--start-timeout", "5s", env=slow_import)
    assert result.status == 0, result


def test_a_launcher_that_gives_torch_no_size_is_bad_usage():
    result = rankproof(*ONE_CASE, "--backend", "gloo", env={"PMIX_RANK": "0"})
    assert result.status == 2 and "torch needs RANK and WORLD_SIZE" in result.stderr, result


def test_mpi_starts_at_the_thread_level_that_mpi4py_is_asked_for():
    code = "from rankproof.backends.mpi.library import *; start_mpi(); print(MPI.Query_thread() == MPI.THREAD_SINGLE)"
    environ = os.environ | QUIET_MPI | {"MPI4PY_RC_THREAD_LEVEL": "single"}
    assert subprocess.run([sys.executable, "-c", code], env=environ, capture_output=True).stdout == b"True\n"


@pytest.mark.slow
def test_grad_names_a_rank_that_never_starts_too(tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit('the script must not start')")
    with by_hand([0], 2) as ranks:
        (result,) = run_all(ranks, "grad", "--timeout", 1, tmp_path / "train.py")
    check_inconclusive([result])
    assert result.report["summary"] == "rank 1 did not join the job within 1 s; rank 0 (node0) did"


def test_grad_names_the_variables_that_contradict_n():
    result = rankproof("grad", "-n", 3, __file__, env={"RANK": "0", "WORLD_SIZE": "2"})
    assert result.status == 2 and "RANK=0 and WORLD_SIZE=2 made this process join a job" in result.stderr, result


def test_without_rank_0_the_address_that_does_not_answer_is_named():
    with by_hand([1], 2) as ranks:
        (result,) = run_all(ranks, *ONE_CASE, "--start-timeout", 1)
    check_inconclusive([result])
    assert result.report["never_joined"] == [0] and "nothing answers at 127.0.0.1:29500" in result.stdout


def stalled(rank_variable, rank):
    """A prefix under which this rank's process never reaches Python."""
    return ["sh", "-c", f'if [ "${rank_variable}" = {rank} ]; then exec sleep 60; fi; exec "$@"', "sh"]


@pytest.mark.parametrize("launcher", ["gforker", pytest.param("hydra", marks=pytest.mark.slow)])
def test_an_mpi_rank_that_never_starts_is_named(launcher):
    job = under(launcher, 3)
    result = rankproof(
        *ONE_CASE, "--start-timeout", 3, **job | {"launcher": [*job["launcher"], *stalled("PMI_RANK", 1)]}
    )
    assert (result.report["verdict"], result.report["never_joined"]) == ("inconclusive", [1]), result
    assert result.status != 0 and "Traceback" not in result.stderr and "Timeout (" not in result.stderr


@pytest.mark.slow
def test_a_jax_rank_that_never_starts_is_named():
    launcher = [BIN / "mpiexec.gforker", "-n", 2, *stalled("PMI_RANK", 1)]
    env = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_ports(1)[0]}"}
    result = rankproof(*HASTY, "--backend", "jax", launcher=launcher, env=env)
    assert (result.report["verdict"], result.report["never_joined"]) == ("inconclusive", [1]), result


@pytest.mark.slow
def test_a_rank_that_we_launched_and_that_never_starts_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os, time\nif os.getenv('PMI_RANK') == '2': time.sleep(60)")
    result = rankproof(*HASTY, "--backend", "mpi", "-n", 3, env=QUIET_MPI | {"PYTHONPATH": str(tmp_path)})
    check_inconclusive([result])
    assert result.report["summary"] == "rank 2 did not join the job within 6 s; ranks 0, 1 did"


def mlx_ranks(ranks, **variables):
    return [{"env": {"MLX_RANK": str(rank), "RANKPROOF_HOST": f"mac{rank}", **variables}} for rank in ranks]


@pytest.mark.slow
def test_a_gap_in_an_mlx_ring_hides_no_other_rank(tmp_path):
    ports = free_ports(4)
    (path := tmp_path / "ring.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
    first, *_ = results = run_all(mlx_ranks([0, 2, 3], MLX_HOSTFILE=str(path)), *HASTY)
    check_inconclusive(results)
    assert first.report["summary"] == "rank 1 did not join the job within 6 s; ranks 0, 2, 3 (mac0, mac2, mac3) did"
    assert f"rank 1 should be at 127.0.0.1:{ports[1]}" in first.stdout


def test_an_address_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        (path := tmp_path / "ring.json").write_text(json.dumps([[address], ["127.0.0.1:1"]]))
        (result,) = run_all(mlx_ranks([0], MLX_HOSTFILE=str(path)), *HASTY)
    assert result.status == 2 and f"on rank 0 (mac0): cannot listen at {address}" in result.stderr, result


def through_ssh(hosts, *args, jaccl=False, before=""):
    """`before` is a line for the stand-in ssh to run first."""
    entries = [{"ssh": name, "ips": [address]} for name, address in zip(hosts.names, hosts.addresses, strict=True)]
    for rank, entry in enumerate(entries if jaccl else ()):
        entry["rdma"] = [None if other == rank else f"rdma_en{other}" for other in range(len(entries))]
    (path := hosts.folder / "hosts.json").write_text(json.dumps(entries))
    ssh = hosts.ssh_folder() / "ssh"
    ssh.write_text(ssh.read_text().replace("\n", f"\n{before}\n", 1))
    return rankproof(*args, "--hostfile", path, env={"PATH": f"{hosts.folder}{os.pathsep}{os.environ['PATH']}"})


def test_a_failed_jaccl_start_names_the_host_and_what_to_check():
    with network(2) as hosts:
        result = through_ssh(hosts, *ONE_CASE, jaccl=True)
    assert result.status == 2 and "(node" in result.stderr and "could not start its jaccl" in result.stderr, result
    assert result.stderr.count("rdma_ctl enable") == 1


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("exit 255", "rank 1 (node1) exited with status 255"),
        pytest.param("exec sleep 600", "look at rank 1 (node1)", marks=pytest.mark.slow),
    ],
)
def test_a_host_that_ssh_cannot_reach_is_named(trouble, words):
    with network(3) as hosts:
        result = through_ssh(hosts, *HASTY, before=f'case "$*" in *node1\\ *MLX_RANK*) {trouble};; esac')
    assert (result.status, result.report["never_joined"]) == (3, [1]) and words in result.stdout, result


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"RANK": "0", "WORLD_SIZE": "4"}, "RANK=0 and WORLD_SIZE=4"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "RANK=0 and WORLD_SIZE=2"),
        ({"MLX_RANK": "0"}, "MLX_RANK=0"),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "8"}, "OMPI_COMM_WORLD_SIZE=8"),
    ],
)
def test_variables_left_by_a_launcher_are_named_when_they_get_in_the_way_of_n(variables, named):
    result = rankproof(*ONE_CASE, "-n", 2, env=QUIET_MPI | variables)
    assert result.status == 2 and named in result.stderr, result


def test_a_rank_beyond_the_size_is_refused():
    with pytest.raises(UsageError, match="RANK=4 and WORLD_SIZE=4 contradict"):
        find_launcher({"RANK": "4", "WORLD_SIZE": "4"})


def test_under_torchrun_a_missing_rank_is_placed_on_its_host(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert JoinError({0: "a", 1: "a", 2: "b"}, {3, 4, 5}, 6, 9).details == (
        "look for rank 3 on b",
        "look for ranks 4, 5 on the host with node rank 2",
    )


def meet_all(store, ranks, size, seconds):
    """Each rank's session, or its error. Rank 0 comes last, so that the others first see what was left before."""
    with ThreadPoolExecutor(len(ranks)) as pool:
        meetings = [pool.submit(meet, store, rank, size, seconds) for rank in ranks if rank]
        time.sleep(0.2)
        meetings += [pool.submit(meet, store, 0, size, seconds)] if 0 in ranks else []
        return [meeting.exception() or meeting.result() for meeting in meetings]


def test_a_restarted_job_never_reads_the_messages_of_an_earlier_attempt():
    store = dist.HashStore()
    (old,) = set(meet_all(store, [0, 1, 2], 3, 60))
    StoreMailbox(store, old, 0).put(1, "call", b"exit with 1")
    (new,) = set(meet_all(store, [0, 1, 2], 3, 60))
    assert StoreMailbox(store, new, 1).take("call") is None
    assert StoreMailbox(store, old, 1).take("call") == b"exit with 1"


def test_an_attempt_that_died_while_the_ranks_met_does_not_mislead_the_next():
    store = dist.HashStore()
    store.set("rankproof/session-of-2", "dead")
    store.add("dead/present", 1)
    (session,) = set(meet_all(store, [0, 1], 2, 60))
    assert session != "dead"


def test_an_old_attempts_rank_0_does_not_count_as_present():
    store = dist.HashStore()
    meet_all(store, [0, 1], 2, 60)
    (error,) = meet_all(store, [1], 2, 0.3)
    assert isinstance(error, JoinError) and error.missing == (0,)


def test_the_mailbox_answers_while_the_groups_own_client_waits():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, patience = listener.getsockname()[1], timedelta(seconds=20)
        server = dist.TCPStore("127.0.0.1", port, is_master=True, timeout=patience, master_listen_fd=listener.detach())
    shared = dist.PrefixStore("default_pg", dist.TCPStore("127.0.0.1", port, timeout=patience))
    mailbox = StoreMailbox(own_connection(shared), "session", 0)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(shared.get, "a lost peer's id")
        time.sleep(0.3)
        mailbox.put(0, "call", b"who is there?")
        assert mailbox.take("call") == b"who is there?" and not waiting.done()
        server.set("default_pg/a lost peer's id", "found")
        assert waiting.result() == b"found"


LONELY = """
import os, time, rankproof
from mpi4py import MPI
try:
    rankproof.preflight(start_timeout=0.5) if MPI.COMM_WORLD.rank == 0 else time.sleep(30)
except rankproof.PreflightError as error:
    print(error.report.verdict, error, flush=True)
    os._exit(0)
"""


def test_preflight_does_not_wait_for_ever_for_an_mpi_rank():
    command = [BIN / "mpiexec.gforker", "-n", "2", sys.executable, "-c", LONELY]
    ran = subprocess.run(command, env=os.environ | QUIET_MPI, capture_output=True, text=True, timeout=100)
    assert "inconclusive" in ran.stdout and "rank 1 did not join the job within 0.5 s" in ran.stdout, ran
