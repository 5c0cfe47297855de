"""Several hosts, as network namespaces, with links that really corrupt and drop."""

import json
import signal
import subprocess
import time

import pytest
from support.command import rankproof
from support.hosts import network, on_each_host, through_hostfile

SMALL = ("--ops", "all_gather,all_reduce", "--dtypes", "int32", "--reduce", "sum", "--sizes", "16KiB")


def test_a_corrupting_link_among_4_gloo_hosts_is_named():
    with network(4) as hosts:
        hosts.corrupt(1, 2)
        first, *others = on_each_host(hosts, "sweep", *SMALL, "--explain-time", 10)
    assert [each.status for each in (first, *others)] == [1] * 4, first
    blame = first.findings[0]["blame"]
    assert (blame["culprit"], blame["ranks"]) == ("link", [1, 2]), first
    assert "the link from rank 1 (node1) to rank 2 (node2)" in first.stdout
    assert [(link["sender"], link["receiver"]) for link in first.report["links"] if link["wrong_calls"]] == [(1, 2)]


@pytest.mark.slow
def test_a_corrupting_link_in_a_ring_of_4_mlx_hosts_is_named_with_the_true_status():
    with network(4) as hosts:
        hosts.corrupt(0, 3)  # Small messages go round MLX's ring in this direction only.
        result = through_hostfile(hosts, "sweep", *SMALL, "--explain-time", 10).wait()
    assert result.status == 1, result
    assert (result.findings[0]["blame"]["culprit"], result.findings[0]["blame"]["ranks"]) == ("link", [0, 3]), result


def test_a_link_that_drops_ends_as_a_hang_that_names_the_case():
    with network(3) as hosts:
        hosts.drop(2, 1)
        result = through_hostfile(hosts, "sweep", *SMALL, "--timeout", 2).wait()
    (finding,) = result.findings
    assert (result.status, finding["kind"], finding["count"]) == (1, "hang", 4096), result
    assert 1 in finding["ranks"]


def test_healthy_hosts_pass_through_a_host_file_and_are_listed():
    with network(2) as hosts:
        result = through_hostfile(hosts, "sweep", *SMALL).wait()
    assert (result.status, result.report["backend"]) == (0, "mlx-ring"), result
    assert result.report["roster"]["host"] == {"node0": [[0, 1]], "node1": [[1, 2]]}


@pytest.mark.slow
def test_ctrl_c_reaches_the_ranks_behind_mlx_launch():
    with network(2) as hosts:
        running = through_hostfile(hosts, "sweep", *SMALL, "--duration", "5m")
        while not (running.json.exists() and json.loads(running.json.read_text())["calls"]):
            assert running.process.poll() is None
            time.sleep(0.2)
        running.process.send_signal(signal.SIGINT)
        result = running.wait()
    assert result.status == 3 and "interrupted" in result.report["summary"], result


def test_hosts_without_rankproof_are_inconclusive_and_say_why(tmp_path):
    (path := tmp_path / "hosts.json").write_text(json.dumps([{"ssh": "127.0.0.1", "ips": ["127.0.0.1"]}] * 2))
    result = rankproof("sweep", "--hostfile", path, env={"RANKPROOF_REMOTE_PYTHON": str(tmp_path / "python")})
    assert result.status == 3
    assert "No such file" in result.stdout and "every host needs rankproof" in result.stdout


@pytest.mark.slow
def test_quick_passes_under_torchrun_on_2_nodes():
    with network(2) as hosts:
        first, second = on_each_host(hosts, "sweep", "--profile", "quick", torchrun=True)
    assert (first.status, second.status, first.report["verdict"], second.report) == (0, 0, "pass", None), first


@pytest.mark.slow
def test_a_soak_shows_a_slow_link():
    with network(3) as hosts:
        shaping = "qdisc add dev eth0 root tbf rate 40mbit burst 32kb latency 1s".split()
        subprocess.run([*hosts.on(2), "tc", *shaping], check=True)
        first, *_ = on_each_host(hosts, "sweep", *SMALL[:-1], "512KiB", "--duration", "30s")
    slowest = sorted(first.report["links"], key=lambda link: link["bytes_per_second"])[:2]
    assert first.status == 0 and [link["sender"] for link in slowest] == [2, 2]
