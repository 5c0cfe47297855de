"""What the sweep does on a model of NCCL when the library refuses, is slow to connect, or really is at fault."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from support.command import rankproof
from support.launchers import under
from support.nccl import on_nccl

from rankproof.backends.catalog import capabilities
from rankproof.backends.protocol import Library
from rankproof.backends.torch_capabilities import TorchCapabilities
from rankproof.cases import Case
from rankproof.collectives.diagnose.examiner import Examiner
from rankproof.collectives.evidence import Trial
from rankproof.collectives.options import Options
from rankproof.collectives.plan.choice import plan_sweep
from rankproof.collectives.plan.launches import list_launches
from rankproof.collectives.run import rank
from rankproof.collectives.run.pulse import PULSE_BYTES, Pulse
from rankproof.collectives.run.replay import _fit

NCCL = ("sweep", "--backend", "nccl")
ONE_CASE = ("--ops", "all_reduce", "--dtypes", "int32", "--reduce", "sum", "--sizes", 140)


def test_an_unforeseen_refusal_that_leaves_the_group_open_is_inconclusive_and_invents_no_wrong_bytes():
    flags = ("--ops", "all_gather,scatter", "--dtypes", "int8,bool", "--sizes", 35)
    result = rankproof(*NCCL, *flags, env=on_nccl(also_unmapped=["int8"]))
    assert (result.status, result.findings) == (3, []), result
    # all_gather was refused first, which did no harm.
    assert "refused scatter of int8 (Unconvertible NCCL type int8)" in result.report["summary"]


def test_a_first_call_may_outlast_the_timeout_even_after_an_empty_one():
    flags = ("--ops", "all_reduce,all_gather", "--dtypes", "int32", "--reduce", "sum", "--sizes", "0,4", "--timeout", 1)
    result = rankproof(*NCCL, *flags, env=on_nccl(connect_seconds=2.5))
    assert (result.status, result.report["counts"]["passed"]) == (0, 4), result


def test_a_first_call_that_never_ends_is_said_to_be_connecting():
    flags = ("--timeout", 1, "--start-timeout", 8)
    result = rankproof(*NCCL, *ONE_CASE, *flags, **under("torchrun", 2, env=on_nccl(connect_seconds=600)))
    (finding,) = result.findings
    assert (finding["kind"], finding["ranks"]) == ("hang", [0, 1]), result
    assert "within 9 s" in finding["summary"] and "connecting" in finding["summary"]


def test_a_bad_rank_is_blamed_and_the_searchs_pairs_are_not_kept():
    settings = on_nccl(corrupts_rank=2, most_communicators=1 + 3)  # A rank is in three pairs.
    result = rankproof(*NCCL, "-n", 4, *ONE_CASE, env=settings)
    assert [(each["kind"], each["blame"]["ranks"]) for each in result.findings] == [("bit-flip", [2])], result


class SlowToConnect(TorchCapabilities):
    """Rank 0 of two, on whose clock the first call on each group takes 100 s, and any other 1 s."""

    rank, device, libraries, errors, connects_lazily = 0, "host", (Library("slow", "1"),), (), True
    now = 0.0

    def __init__(self):
        super().__init__("nccl", 2, on_gpu=False)
        self._connected = set()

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
    crew = rank.RankCrew(backend, alone, Pulse(bytearray(PULSE_BYTES)), Examiner(2, 0))
    trials = [Trial(Case("broadcast", "int32", 1, group=(0, 1)), 3)]
    seconds = [crew.run(trials).seconds, crew.run(trials).seconds]
    crew.release_groups()
    assert [*seconds, crew.run(trials).seconds] == [2, 3, 2]


def test_a_soak_times_every_link_with_one_pair_at_a_time():
    result = rankproof(*NCCL, "-n", 3, *ONE_CASE, "--duration", "1s", env=on_nccl(most_communicators=2))
    assert (result.status, len(result.report["links"])) == (0, 6), result


@pytest.mark.parametrize("uuids", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_two_ranks_on_one_gpu_are_refused(uuids):
    result = rankproof(*NCCL, *ONE_CASE, **under("torchrun", 2, env=on_nccl(gpus=1, uuids=uuids)))
    assert result.report["findings"] == [] and "one GPU per rank" in result.stdout + result.stderr, result
    assert "frame #" not in result.stdout + result.stderr


@pytest.mark.parametrize("profile", ["quick", "standard", "deep"])
def test_a_plan_sends_unbatched_only_to_the_neighbours_and_in_batches_to_all_the_others(profile):
    options = Options(backend="nccl", profile=profile, ops=("send_recv",), dtypes=("int32",))
    offer = capabilities("nccl", 32, None)
    cases = [trial.case for trial in plan_sweep(options, offer) if offer.lacks(trial.case) is None]
    assert {(case.group, case.root) for case in cases if case.api == "plain"} == {(None, 0), (None, 30)}
    assert {case.root for case in cases if case.group is None} == set(range(31))
    assert any(case.group for case in cases) == (profile == "deep")


def test_a_stored_token_of_a_distant_send_replays_as_a_batch():
    trial = Trial(Case("send_recv", "int32", 35, root=2), 2)
    assert _fit(trial, capabilities("nccl", 8, None)).case.api == "batch"
    assert _fit(trial, capabilities("gloo", 8, None)) == trial


def test_ll128_is_forced_only_on_request_and_nothing_that_needs_several_hosts_is(monkeypatch):
    def names():
        return [launch.name for launch in list_launches(Options(backend="nccl"))]

    assert names() == ["Ring Simple", "Ring LL", "Tree Simple", "Tree LL", "NVLS Simple"]
    monkeypatch.setenv("NCCL_PROTO", "ll128")
    assert {"Ring LL128", "Tree LL128"} <= set(names())


def force_each_algorithm(**settings):
    flags = ("--ops", "all_gather", "--dtypes", "int32", "--sizes", "0,140", "--algorithms", "all")
    result = rankproof(*NCCL, *flags, env=on_nccl(**settings))
    assert result.status == 0, result
    return result, {row[0]: row[2] for row in result.report["tables"][-1]["rows"]}


def test_an_algorithm_under_which_only_empty_calls_passed_is_unavailable():
    result, passed = force_each_algorithm()
    assert passed == {"the default choice": "2", "Ring Simple": "2", "Ring LL": "2", "NVLS Simple": "unavailable"}
    assert result.report["counts"]["passed"] == 6
    assert "without a word" not in result.stdout


@pytest.mark.slow
def test_an_nccl_that_falls_back_in_silence_is_said_to():
    result, _ = force_each_algorithm(version=(2, 20, 5))
    assert "may use another without a word" in result.stdout
