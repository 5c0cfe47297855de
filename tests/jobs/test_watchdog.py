"""The watchdogs of a whole job, on a fake clock and a fake side channel."""

from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof.jobs.watchdog import Exit, State, Watchdog

TICK, PATIENCE = 0.05, 5.0


@dataclass
class FakeRank:
    """Moves on at every tick until `stuck`. Its job is stuck when no rank that answers has moved for PATIENCE."""

    rank: int
    stuck: bool = False
    signalled: bool = False
    beats: int = 0
    judged: list = field(default_factory=list)
    reports: list = field(default_factory=list)
    kept: list = field(default_factory=list)
    status_type = int

    def beat(self):
        self.beats += not self.stuck
        return self.beats

    def patience(self):
        return PATIENCE

    def interrupted(self):
        return self.signalled

    def status(self):
        return self.rank

    def keep(self, roll_call):
        self.kept.append(roll_call)

    def judge(self, roll_call):
        self.judged.append(roll_call)
        if min(answer.idle for answer in roll_call.answers.values()) <= PATIENCE:
            return None
        self.reports.append(roll_call)
        return Exit(1, tuple(roll_call.silent))


@dataclass
class FakeChannel:
    rank: int
    mail: dict
    cut_off: set

    def send(self, ranks, topic, message):
        for rank in ranks:
            if not self.cut_off & {rank, self.rank}:
                self.mail[rank, topic] = message

    def fetch(self, topics):
        return {topic: self.mail.pop((self.rank, topic)) for topic in topics if (self.rank, topic) in self.mail}


class Job:
    def __init__(self, size, *, frozen=(), cut_off=(), has_channel=True):
        """No thread runs on a `frozen` rank, and no mail reaches or leaves one that is `cut_off`."""
        self.now, self.exits = 0.0, {}
        self.ranks = [FakeRank(rank) for rank in range(size)]
        self.dogs = {rank.rank: Watchdog(rank, rank.rank, size) for rank in self.ranks if rank.rank not in frozen}
        mail = {}
        for rank, dog in self.dogs.items():
            dog.channel = FakeChannel(rank, mail, set(cut_off)) if has_channel else None

    def stall(self, *ranks):
        for rank in ranks or range(len(self.ranks)):
            self.ranks[rank].stuck = True
        return self

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for rank, dog in self.dogs.items():
                if rank not in self.exits and (order := dog.step(self.now)):
                    self.exits[rank] = (self.now, order)
        return self

    @property
    def reporters(self):
        return [rank.rank for rank in self.ranks if rank.reports]


def test_a_job_that_moves_is_never_asked_or_ended():
    job = Job(4).run(60)
    assert not job.exits and not any(rank.judged for rank in job.ranks)
    assert {dog.state for dog in job.dogs.values()} == {State.WATCHING}


def test_rank_0_reports_a_hang_once_and_every_rank_exits_with_its_status():
    job = Job(4).stall().run(PATIENCE + 1)
    (roll_call,) = job.ranks[0].reports
    assert job.reporters == [0] and [answer.status for answer in roll_call.answers.values()] == [0, 1, 2, 3]
    assert [job.exits[rank][1] for rank in range(4)] == [Exit(1)] * 4
    assert [dog.led_exit for dog in job.dogs.values()] == [True, False, False, False]


def test_nobody_reports_before_the_patience_has_run_out():
    assert not Job(4).stall().run(PATIENCE - TICK).exits


def test_a_rank_that_waits_for_a_slow_one_raises_the_alarm_and_the_job_goes_on():
    job = Job(3).stall(1).run(60)
    assert job.ranks[0].judged and not job.exits and not job.ranks[1].judged
    job.ranks[1].stuck = False
    assert {dog.state for dog in job.run(5).dogs.values()} == {State.WATCHING}


def test_the_last_rank_leads_when_rank_0_is_frozen():
    job = Job(4, frozen=[0]).stall().run(30)
    assert job.reporters == [3] and {order for _, order in job.exits.values()} == {Exit(1, (0,))}


def test_a_last_rank_that_nobody_answers_blames_only_rank_0():
    job = Job(4, frozen=[0, 1, 2]).stall().run(30)
    assert job.exits[3][1] == Exit(1, (0,))


def test_a_rank_that_reaches_no_leader_speaks_only_for_itself_and_only_after_the_leader():
    job = Job(4, cut_off=[1]).stall().run(60)
    assert [(rank, job.ranks[rank].reports[0].alone) for rank in job.reporters] == [(0, False), (1, True)]
    assert job.exits[0][1] == Exit(1, (1,)) and job.exits[0][0] < job.exits[1][0]


def test_without_a_side_channel_rank_0_has_time_to_write_before_any_other_exits():
    job = Job(3, has_channel=False).stall().run(30)
    assert all(job.exits[rank][0] >= job.exits[0][0] + 2.5 for rank in (1, 2))


@pytest.mark.parametrize(("frozen", "keeper", "silent"), [([2], 0, [2]), ([0], 3, [0])])
def test_what_is_known_is_stored_before_a_launcher_that_has_signalled_kills(frozen, keeper, silent):
    job = Job(4, frozen=frozen).stall().run(1)
    for rank in job.ranks:
        rank.signalled = True
    job.run(0.25)
    assert [roll_call.silent for roll_call in job.ranks[keeper].kept] == [silent]


def test_a_hang_after_the_verdict_exits_with_the_verdict_and_reports_nothing():
    job = Job(2).stall()
    for dog in job.dogs.values():
        dog.reported(0, 20)
    assert not job.run(19).exits
    assert [order for _, order in job.run(2).exits.values()] == [Exit(0), Exit(0)] and not job.reporters


@given(st.integers(2, 7), st.sets(st.integers(0, 6)), st.sets(st.integers(0, 6)))
def test_every_rank_that_runs_exits_whoever_is_frozen_or_cut_off(size, frozen, cut_off):
    job = Job(size, frozen=frozen, cut_off=cut_off).stall().run(PATIENCE + 20)
    assert job.exits.keys() == job.dogs.keys()
    assert bool(job.reporters) == bool(job.dogs)
    if 0 not in frozen and not cut_off:
        assert job.reporters == [0]
