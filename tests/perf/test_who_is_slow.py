"""The survey of links: its rules on a model whose times are given, and the whole of it on throttled hosts."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.hosts import network, on_each_host, through_hostfile
from support.perf import last_line
from support.timing import LATENCY, TimedModel, blamed, perf_on, roster_of

from rankproof.backends.mpi.capabilities import MpiCapabilities
from rankproof.collectives.blame.locate import survey_after_soak
from rankproof.collectives.blame.rounds import choose_pairs, in_rounds
from rankproof.collectives.evidence import Gap, Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.probe import Prober
from rankproof.model.cases import Case
from rankproof.model.hosts import Hosts
from rankproof.units import KIB, MIB

FLAGS = ("all_reduce", "-b", "256K", "-e", "256K", "-n", 3)


def throttled(size, is_slow):
    return TimedModel(size, lambda sender, receiver: 0.04 if is_slow(sender, receiver) else 1)


def find_slow(model, per_host=1, **flags):
    return perf_on(model, per_host, find_slow=True, **flags)


@pytest.mark.parametrize(
    ("size", "per_host", "is_slow", "expected"),
    [
        (5, 1, lambda a, b: False, []),
        (5, 1, lambda a, b: True, []),
        (2, 1, lambda a, b: a == 1, [("link", ("node1", "node0"))]),
        (5, 1, lambda a, b: (a, b) == (3, 1), [("link", ("node3", "node1"))]),
        (5, 1, lambda a, b: a == 2, [("sender", ("node2",))]),
        (5, 1, lambda a, b: b == 2, [("receiver", ("node2",))]),
        (3, 1, lambda a, b: 2 in (a, b), [("rank", ("node2",))]),
        (8, 2, lambda a, b: a // 2 == 1 != b // 2, [("host", ("node1",))]),
        (8, 4, lambda a, b: a // 4 > b // 4, [("link", ("node1", "node0"))]),
        (256, 8, lambda a, b: (a // 8 == 9) != (b // 8 == 9), [("host", ("node9",))]),
        (6, 1, lambda a, b: a in (1, 4), [("sender", ("node1",)), ("sender", ("node4",))]),
        (6, 1, lambda a, b: a == 0 or (a, b) == (2, 3), [("sender", ("node0",)), ("link", ("node2", "node3"))]),
        (8, 1, lambda a, b: a // 4 != b // 4, [("undecided", ())]),
        (8, 2, lambda a, b: a // 2 != b // 2, []),
        (5, 1, lambda a, b: a != 0, []),
    ],
)
def test_the_smallest_part_that_explains_the_slow_links_is_named(size, per_host, is_slow, expected):
    report = find_slow(throttled(size, is_slow), per_host)
    assert (blamed(report), report.exit_status, report.warnings) == (expected, 1 if expected else 0, ())


def test_slow_links_that_name_nobody_fail_and_are_in_the_last_line():
    report = find_slow(throttled(6, lambda a, b: (a, b) in ((0, 1), (2, 3), (4, 5))))
    assert (report.exit_status, report.summary) == (1, "some links are slow, and no one rank or link is named")
    assert [link.share for link in report.links if link.slow] == pytest.approx([0.04] * 3, rel=0.05)


def test_half_speed_shows_between_steady_hosts_but_not_in_one_hosts_memory():
    model = TimedModel(4, lambda a, b: 0.5 if (a, b) == (0, 1) else 1)
    assert blamed(find_slow(model)) == [("link", ("node0", "node1"))]
    assert blamed(find_slow(model, per_host=4)) == []


def test_an_mpi_broadcast_that_is_slow_from_one_root_makes_no_link_slow():
    class RelaysThroughFirstRank(TimedModel):
        def why_unsupported(self, case):
            return MpiCapabilities(self.size).why_unsupported(case)

        def seconds(self, case, ranks):
            is_relayed = (case.op, case.api, case.root) == ("broadcast", "plain", 1)
            return super().seconds(case, ranks) * (15 if is_relayed else 1)

    assert find_slow(RelaysThroughFirstRank(2), per_host=2).summary.endswith("none of 2 links lags the others")
    throttled_link = RelaysThroughFirstRank(2, lambda sender, receiver: 0.04 if sender == 1 else 1)
    assert blamed(find_slow(throttled_link)) == [("link", ("node1", "node0"))]


def test_a_link_that_was_slow_for_a_moment_is_cleared():
    def is_slow(sender, receiver):
        retimings = [trial for trial in model.trials if trial.timing and trial.timing.new_buffers]
        return (sender, receiver) == (0, 1) and len(retimings) <= 2  # The first turn of the good link, and of this one.

    model = throttled(4, is_slow)
    assert find_slow(model).verdict == "pass" and not is_slow(0, 1)


@pytest.mark.parametrize(("size", "delay"), [(2, 0.02), (5, 0.02), (100, 0.02), (8, 0.15), (64, 0.08), (3, 0.3)])
def test_a_late_rank_is_called_late_and_its_links_are_not_called_slow(size, delay):
    assert blamed(find_slow(TimedModel(size, delays={1: delay}))) == [("late", ("node1",))]


class LateFunction(TimedModel):
    """As with --call: the delay is in the timed op alone, and the links are clean."""

    def seconds(self, case, ranks):
        return super().seconds(case, ranks) + (2.0 if case.op == "all_reduce" and 1 in ranks else 0)


def test_a_rank_too_late_to_be_found_in_the_time_is_no_pass():
    report = find_slow(LateFunction(8))
    assert (report.exit_status, report.summary) == (3, f"a rank may be arriving late: {Gap.NO_TIME.value}")
    assert blamed(find_slow(LateFunction(8), explain_time=300)) == [("late", ("node1",))]


def test_a_failed_gate_clears_no_rank_that_was_not_tried():
    (finding,) = perf_on(LateFunction(8), min_busbw=1).findings
    assert "none of the 56 links timed" in finding.details[0] and "no rank" not in finding.details[0]
    assert finding.details[-1].endswith("a longer --explain-time")


def test_a_root_is_not_late_for_having_more_to_do():
    class BusyRoot(TimedModel):
        def seconds(self, case, ranks):
            return 0.02 if case.op == "gather" and case.root in ranks else LATENCY

    assert find_slow(BusyRoot(4), op="gather").verdict == "pass"


def test_links_that_there_was_no_time_for_are_counted_and_are_no_pass():
    report = find_slow(TimedModel(6, lambda a, b: 0.1), explain_time=2)
    ((reason, count),) = report.untimed_links.items()
    assert (reason, count + len(report.links)) == (Gap.NO_TIME.value, 30) and report.links
    assert (report.exit_status, report.summary) == (3, f"{count} links could not be timed: {reason}")


def test_links_that_are_never_paired_are_counted_and_may_pass():
    report = find_slow(TimedModel(32), 8)
    assert report.summary.endswith(
        f"none of {32 * 31 - report.untimed_links[Gap.NOT_PAIRED.value]} links lags the others"
    )


@pytest.mark.parametrize(
    "raises",
    [
        lambda trial: trial.case.group == (1, 2),
        lambda trial: trial.case.group == (1, 2) and trial.timing is not None and trial.case.size > MIB,
        lambda trial: trial.timing is not None and bool(trial.timing.last),
    ],
    ids=["a link's first call", "a link's large message", "a call that a rank enters last"],
)
def test_a_call_that_raises_during_the_search_is_a_finding(raises):
    report = find_slow(TimedModel(4, delays=dict.fromkeys(range(4), 0.002), raises=raises))
    assert (report.exit_status, {finding.kind for finding in report.findings}) == (1, {"error"})


def test_a_search_that_is_interrupted_is_no_pass():
    def interrupt(ledger):
        model.is_interrupted = any(trial.case.size == 4 * MIB for trial in model.trials)

    model = TimedModel(2)
    assert find_slow(model, publish=interrupt).exit_status == 3


def test_more_time_is_not_advised_where_there_are_too_many_suspects():
    report = find_slow(throttled(16, lambda a, b: a // 8 != b // 8), explain_time=1e6)
    assert f"80 links lagged once, and could not be judged: {Gap.TOO_MANY.value}" in report.notes
    assert report.exit_status == 1 and sum(link.slow is None for link in report.links) == 80


def test_a_soaks_survey_climbs_to_its_planned_size_and_takes_under_8_seconds():
    model, ledger = TimedModel(16, lambda a, b: 0.0005), Ledger(roster_of(16))
    ledger.add_run(Trial(Case("all_reduce", "uint8", 8, "sum"), 1), None, again=False)
    prober = Prober(model, ledger, 0, lambda: None)
    survey_after_soak(prober, Options(backend="mpi", duration=2, sizes=(8, 32 * KIB)), ledger)
    assert max(trial.case.size for trial in model.trials) == 32 * KIB
    assert ledger.untimed_links[Gap.NO_TIME] and 0 < prober.seconds_left < 8


@given(st.integers(2, 80), st.integers(1, 8))
def test_no_rank_is_in_two_pairs_of_a_round_and_each_has_partners(size, per_host):
    rounds = in_rounds(choose_pairs(Hosts([str(rank // per_host) for rank in range(size)])))
    assert all(len({rank for pair in pairs for rank in pair}) == 2 * len(pairs) for pairs in rounds)
    assert len(rounds) <= 16
    assert all(sum(rank in pair for pairs in rounds for pair in pairs) >= min(3, size - 1) for rank in range(size))


def test_a_throttled_link_of_a_ring_is_named_with_its_direction():
    with network(3) as hosts:
        hosts.throttle(2, 1, "12mbit")
        result = through_hostfile(hosts, "perf", "all_reduce", "-b", 64, "-e", 64, "-n", 3, "--find-slow").wait()
    (finding,) = result.findings
    assert (result.status, finding["blame"]["hosts"]) == (1, ["node2", "node1"]), result
    assert last_line(result).startswith("# FAIL: the link from node2 (rank 2) to node1 (rank 1) is slow")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ends", "asking", "expected"),
    [((1, 3), ("--find-slow",), ("link", ["node1", "node3"])), ((2,), ("--min-busbw", 1), ("sender", ["node2"]))],
)
def test_a_throttled_link_and_a_throttled_host_are_named_among_5(ends, asking, expected):
    with network(5) as hosts:
        hosts.throttle(*ends)
        first, *others = on_each_host(hosts, "perf", *FLAGS, *asking)
    assert [result.status for result in (first, *others)] == [1] * 5, first
    assert [(found["blame"]["culprit"], found["blame"]["hosts"]) for found in first.findings] == [expected], first


@pytest.mark.slow
def test_a_soak_warns_of_a_throttled_link_and_times_all_20():
    with network(5) as hosts:
        hosts.throttle(1, 3)
        first, *_ = on_each_host(hosts, "sweep", "--profile", "quick", "--duration", "2s")
    assert first.status == 0 and [found["blame"]["hosts"] for found in first.report["warnings"]] == [["node1", "node3"]]
    assert len(first.report["links"]) == 20 and "is slow" in last_line(first), first


@pytest.mark.slow
def test_20_healthy_runs_name_nobody():
    with network(5) as hosts:
        for _ in range(20):
            first, *_ = on_each_host(hosts, "perf", *FLAGS, "--find-slow")
            assert (first.status, first.report["warnings"]) == (0, []), first
            assert last_line(first).endswith("none of 20 links lags the others")


@pytest.mark.parametrize("ranks", [3, 4])
def test_late_ranks_are_named_though_they_are_most(ranks):
    report = find_slow(TimedModel(ranks, delays=dict.fromkeys(range(1, ranks), 0.03)))
    assert blamed(report) == [("late", (f"node{rank}",)) for rank in range(1, ranks)]


def test_an_error_on_one_rank_is_in_the_last_line():
    class RaisesOnRank0(TimedModel):
        def run(self, trials):
            result = super().run(trials)
            result.failures[0] = replace(result.failures[0], ranks=((0, 1),))
            return result

    everywhere, on_one = (model(3, raises=lambda trial: True) for model in (TimedModel, RaisesOnRank0))
    assert perf_on(everywhere, explain_time=0).summary == "error in all_reduce, and no one rank or link is named"
    assert perf_on(on_one, explain_time=0).summary == "error in all_reduce, seen only by rank 0"
