"""What the sweep does on a model of NCCL when the library refuses, is slow to connect, or really is at fault."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from support.command import rankproof
from support.launchers import under
from support.nccl import on_nccl

from rankproof.backends.catalog import CATALOG
from rankproof.backends.torch.calls import sends_before_receiving
from rankproof.backends.torch.capabilities import TorchCapabilities
from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.evidence import Trial
from rankproof.collectives.job.halts import explain_stall
from rankproof.collectives.options import Options
from rankproof.collectives.plan.algorithms import list_algorithms
from rankproof.collectives.plan.choice import plan_sweep
from rankproof.collectives.replay import adapt_trial
from rankproof.collectives.run import rank
from rankproof.jobs.heartbeat import Heartbeat, Phase, RankState, Timeouts
from rankproof.model.cases import Case
from rankproof.model.sweep import Library

NCCL = ("sweep", "--backend", "nccl")
ONE_CASE = ("--ops", "all_reduce", "--dtypes", "int32", "--reduce", "sum", "--sizes", 140)


def test_an_unforeseen_refusal_that_leaves_the_group_open_is_inconclusive_and_invents_no_wrong_bytes():
    flags = ("--ops", "all_gather,scatter", "--dtypes", "int8,bool", "--sizes", 35)
    result = rankproof(*NCCL, *flags, env=on_nccl(also_unmapped=["int8"]))
    assert (result.status, result.findings) == (3, []), result
    # all_gather was refused first, which did no harm.
    assert "refused scatter of int8 (Unconvertible NCCL type int8)" in result.report["summary"]


def test_an_error_that_leaves_the_group_open_ends_the_sweep_and_invents_no_wrong_bytes():
    flags = ("--ops", "all_to_all,send_recv", "--dtypes", "int32", "--sizes", 140)
    result = rankproof(*NCCL, *flags, env=on_nccl(fails_in_group=True))
    assert [finding["kind"] for finding in result.findings] == ["error"] and "ran no further call" in result.stdout


def test_a_gpu_that_fills_up_is_no_finding_and_loses_none():
    flags = ("--ops", "all_reduce,all_to_all", "--dtypes", "int32", "--reduce", "sum", "--sizes", 140)
    result = rankproof(*NCCL, *flags, env=on_nccl(corrupts_rank=1, full_from_call=1))
    assert [finding["kind"] for finding in result.findings] == ["bit-flip"], result
    assert "is full: lower --sizes" in result.stdout and "a bug in rankproof" not in result.stdout


def test_a_probe_after_a_refusal_may_take_as_long_as_a_first_call_and_then_decides_nothing():
    probing = RankState(Phase.RECOVERING, 5, Trial(Case("gather", "int8", 1), 1), 0, None)
    assert Timeouts(call=30, join=120, connect=300).patience([probing]) == 330
    assert explain_stall([0], {0: probing}, 330).kind == "inconclusive"


@pytest.mark.parametrize("size", [2, 3, 6, 7])
def test_a_ring_of_blocking_sends_connects_in_three_rounds_at_most(size):
    case = Case("send_recv", "int32", 1)
    steps = [["send", "receive"][:: 1 if sends_before_receiving(case, place, size) else -1] for place in range(size)]
    for _ in range(3):
        met = [at for at in range(size) if (steps[at][:1], steps[(at + 1) % size][:1]) == (["send"], ["receive"])]
        for at in met:
            del steps[at][0], steps[(at + 1) % size][0]
    assert not any(steps)


def test_only_the_ring_is_taken_to_carry_uneven_pieces():
    uneven = Case("all_gather", "int32", 8, uneven=True)
    assert [CATALOG["nccl"].algorithms.reached_by([("NCCL_ALGO", name)])(uneven) for name in ("Ring", "NVLS")] == [
        True,
        False,
    ]


@pytest.mark.slow
def test_a_first_call_may_outlast_the_timeout_even_after_an_empty_one():
    flags = ("--ops", "all_reduce,all_gather", "--dtypes", "int32", "--reduce", "sum", "--sizes", "0,4", "--timeout", 1)
    result = rankproof(*NCCL, *flags, env=on_nccl(connect_seconds=2.5))
    assert (result.status, result.report["skipped"], result.report["counts"]["unsupported"]) == (0, 0, 0), result


@pytest.mark.slow
def test_a_first_call_that_never_ends_is_said_to_be_connecting():
    flags = ("--timeout", 1, "--start-timeout", 8)
    result = rankproof(*NCCL, *ONE_CASE, *flags, **under("torchrun", 2, env=on_nccl(connect_seconds=600)))
    (finding,) = result.findings
    assert (finding["kind"], finding["ranks"]) == ("hang", [0, 1]), result
    assert "within 9 s" in finding["summary"] and "connecting" in finding["summary"]


@pytest.mark.slow
def test_a_bad_rank_is_blamed_and_the_searchs_pairs_are_not_kept():
    settings = on_nccl(corrupts_rank=2, most_communicators=1 + 2)  # A rank is in three pairs.
    result = rankproof(*NCCL, "-n", 4, *ONE_CASE, "--explain-time", 10, env=settings)
    assert [(each["kind"], each["blame"]["ranks"]) for each in result.findings] == [("bit-flip", [2])], result


class SlowToConnect(TorchCapabilities):
    """Rank 0 of two, on whose clock the first call on each group takes 100 s, and any other 1 s."""

    rank, device, libraries, errors, connects_lazily = 0, "host", (Library("slow", "1"),), (), True
    now = 0.0

    def __init__(self):
        super().__init__("nccl", 2, on_gpu=False)
        self._connected = set()

    def keeps_input(self, case):
        return True

    def enter_group(self, group):
        pass

    def release_groups(self):
        self._connected.clear()

    def bind(self, requests):
        def call():
            self.now += 1 if requests[0].case.group in self._connected else 100
            self._connected.add(requests[0].case.group)

        return nullcontext(call)


def test_connecting_spends_none_of_a_searchs_time_even_when_a_pair_is_made_again(monkeypatch):
    backend = SlowToConnect()
    monkeypatch.setattr(rank, "time", SimpleNamespace(monotonic=lambda: backend.now))
    alone = SimpleNamespace(combine=lambda value, merge: value)
    runner = rank.RankRunner(backend, alone, rank.Monitor(Heartbeat(Trial)), Diagnoser(2, 0))
    trials = [Trial(Case("broadcast", "int32", 1, group=(0, 1)), 3)]
    seconds = [runner.run(trials).seconds, runner.run(trials).seconds]
    runner.release_groups()
    assert [*seconds, runner.run(trials).seconds] == [2, 3, 2]


def test_later_calls_may_take_as_long_as_the_slowest_first_call(monkeypatch):
    backend, heartbeat = SlowToConnect(), Heartbeat(Trial)
    monkeypatch.setattr(rank, "time", SimpleNamespace(monotonic=lambda: backend.now))
    runner = rank.RankRunner(
        backend, SimpleNamespace(combine=lambda value, merge: value), rank.Monitor(heartbeat), Diagnoser(2, 0)
    )
    runner.run([Trial(Case("broadcast", "int32", count), 1) for count in (1, 2)])
    assert heartbeat.read().allowance >= 100


@pytest.mark.slow
def test_a_soak_times_every_link_with_two_pairs_at_a_time():
    # A link that lags is timed again beside a good one. A rank is in three pairs.
    result = rankproof(*NCCL, "-n", 4, *ONE_CASE, "--duration", "1s", env=on_nccl(most_communicators=1 + 2))
    assert (result.status, len(result.report["links"])) == (0, 12), result


@pytest.mark.parametrize("uuids", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_two_ranks_on_one_gpu_are_refused(uuids):
    result = rankproof(*NCCL, *ONE_CASE, **under("torchrun", 2, env=on_nccl(gpus=1, uuids=uuids)))
    assert result.report["findings"] == [] and "one GPU per rank" in result.stdout + result.stderr, result
    assert "frame #" not in result.stdout + result.stderr


@pytest.mark.parametrize("profile", ["quick", "standard", "deep"])
def test_a_plan_sends_unbatched_only_to_the_neighbours_and_in_batches_to_all_the_others(profile):
    options = Options(backend="nccl", profile=profile, ops=("send_recv",), dtypes=("int32",))
    capabilities = CATALOG["nccl"].capabilities(32, None)
    cases = [
        trial.case for trial in plan_sweep(options, capabilities) if capabilities.why_unsupported(trial.case) is None
    ]
    assert {(case.group, case.root) for case in cases if case.api == "plain"} == {(None, 0), (None, 30)}
    assert {case.root for case in cases if case.group is None} == set(range(31))
    assert any(case.group for case in cases) == (profile == "deep")


def test_a_stored_token_of_a_distant_send_replays_as_a_batch():
    trial = Trial(Case("send_recv", "int32", 35, root=2), 2)
    assert adapt_trial(trial, CATALOG["nccl"].capabilities(8, None)).case.api == "batch"
    assert adapt_trial(trial, CATALOG["gloo"].capabilities(8, None)) == trial


def test_ll128_is_forced_only_on_request_and_nothing_that_needs_several_hosts_is(monkeypatch):
    def names():
        return [launch.name for launch in list_algorithms(Options(backend="nccl"))]

    assert names() == ["Ring Simple", "Ring LL", "Tree Simple", "Tree LL", "NVLS Simple"]
    monkeypatch.setenv("NCCL_PROTO", "ll128")
    assert {"Ring LL128", "Tree LL128"} <= set(names())


def force_each_algorithm(**settings):
    flags = ("--ops", "all_gather", "--dtypes", "int32", "--sizes", "0,140", "--pace", "steady", "--algorithms", "all")
    result = rankproof(*NCCL, *flags, env=on_nccl(**settings))
    assert result.status == 0, result
    return result, {row[0]: row[2] for row in result.report["tables"][-1]["rows"]}


@pytest.mark.slow
def test_an_algorithm_under_which_only_empty_calls_passed_is_unavailable():
    result, passed = force_each_algorithm()
    assert passed == {"the default choice": "5", "Ring Simple": "5", "Ring LL": "5", "NVLS Simple": "unavailable"}
    assert result.report["counts"]["passed"] == 15
    assert "without a word" not in result.stdout


@pytest.mark.slow
def test_an_nccl_that_falls_back_in_silence_is_said_to():
    result, _ = force_each_algorithm(version=(2, 20, 5))
    assert "may use another without a word" in result.stdout
