"""The supervisor with small programs for ranks, and the framing of their messages."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof.comm.framing import FrameReader, frame
from rankproof.jobs import clock
from rankproof.jobs.environment import inherited_variables
from rankproof.jobs.process import describe_exit
from rankproof.jobs.supervisor import Command, Ended, Message, Printed, Supervisor

PRELUDE = (
    "import os, subprocess, sys, time\nfrom rankproof.jobs.lifeline import hold_lifeline\nline = hold_lifeline()\n"
)


def program(code):
    return Command((sys.executable, "-c", PRELUDE + code), os.environ, (0,))


def events_until(job, kind):
    events = []
    while not any(isinstance(event, kind) for event in events):
        assert job.clock.now < 120, events
        events += job.poll()
    return events


def is_gone(pid, seconds=20):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


@given(st.lists(st.binary(max_size=40)), st.integers(1, 50), st.binary(min_size=1, max_size=9))
def test_frames_come_out_whole_however_the_stream_is_cut_and_an_unfinished_one_never(bodies, step, last):
    stream, reader = b"".join(map(frame, bodies)) + frame(last)[:-1], FrameReader()
    assert [body for at in range(0, len(stream), step) for body in reader.feed(stream[at : at + step])] == bodies


def test_all_that_a_rank_sent_and_printed_comes_before_its_end():
    with Supervisor() as job:
        job.start(program("line.send(line.receive() * 2); os.write(2, b'one\\ntwo'); os._exit(7)"))
        job.send(0, b"x" * 500_000)
        *before, last = events_until(job, Ended)
        assert (last, job.how_it_ended(0)) == (Ended(0), "exited with status 7")
    assert Message(0, b"x" * 1_000_000) in before
    assert [event.text for event in before if isinstance(event, Printed)] == ["one", "two"]


def test_a_rank_whose_lifeline_closes_before_its_output_ends_after_its_last_line():
    code = "import os, time; os.close(int(os.environ['RANKPROOF_LIFELINE'])); time.sleep(0.1); os.write(2, b'last')"
    with Supervisor() as job:
        job.start(Command((sys.executable, "-S", "-c", code), os.environ, (0,)))
        assert events_until(job, Ended) == [Printed(b"last"), Ended(0)]


def test_a_launcher_that_lingers_is_ended_once_its_ranks_have_gone():
    rank = PRELUDE + "line.send('hello'); line.receive(); print('last')"
    argv = ("sh", "-c", '"$0" -c "$1"; sleep 1000', sys.executable, rank)
    with Supervisor() as job:
        job.start(Command(argv, os.environ | {"PMI_RANK": "0", "PMI_SIZE": "1"}, (0,), is_launcher=True, lingers=True))
        events_until(job, Message)
        job.send(0, "go")
        assert Printed(b"last\n") in job.wind_down(60) and job.finished


def test_a_long_message_to_a_stopped_rank_blocks_nothing_and_arrives_whole():
    with Supervisor() as job:
        job.start(program("line.send(len(line.receive()))"))
        job.signal(0, signal.SIGSTOP)
        job.send(0, bytes(5_000_000))
        assert job.poll() == []
        job.signal(0, signal.SIGCONT)
        assert events_until(job, Message)[0] == Message(0, 5_000_000)


def test_many_ranks_start_under_a_low_limit_on_descriptors():
    code = (
        "import resource\nfrom rankproof.jobs.supervisor import *\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))\n"
        "with Supervisor() as job:\n    [job.start(Command(('/bin/sh', '-c', ''), {}, (rank,))) for rank in range(40)]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_fork_has_its_own_variables_and_streams():
    def body(lifeline):
        print(os.environ["WHO"])
        lifeline.send(os.getsid(0) == os.getpid())

    with Supervisor() as job:
        job.fork(3, {"WHO": "three"}, body)
        assert set(events_until(job, Ended)) == {Printed(b"three\n"), Message(3, True), Ended(3)}


@pytest.mark.parametrize("number", range(1, signal.NSIG))
def test_any_signal_can_be_named(number):
    assert describe_exit(-number).startswith(("was killed by SIG", f"was killed by signal {number}"))


LEAVES_ITS_SESSION = "line.send(subprocess.Popen(['sleep', '600'], start_new_session=True).pid); time.sleep(600)"


def test_leaving_ends_a_grandchild_in_another_session_and_removes_the_folder():
    with Supervisor() as job:
        child, folder = job.start(program(LEAVES_ITS_SESSION)), job.folder
        grandchild = events_until(job, Message)[-1].value
    assert is_gone(child.pid, 0.1) and is_gone(grandchild, 0.1) and not folder.exists()


SUPERVISING = """
import os, signal, subprocess, sys, time
from rankproof.jobs.supervisor import *
def body(line):
    line.send(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    os.kill(os.getpid(), signal.SIGSTOP)
with Supervisor() as job:
    child = job.fork(0, os.environ, body)
    while not (events := job.poll()):
        pass
    print(job.folder, child.pid, events[0].value, flush=True)
    time.sleep(600)
"""


def test_a_stopped_child_its_children_and_the_folder_do_not_outlive_a_killed_supervisor():
    with subprocess.Popen([sys.executable, "-c", SUPERVISING], stdout=subprocess.PIPE, text=True) as supervisor:
        folder, *pids = supervisor.stdout.readline().split()
        family = psutil.Process(supervisor.pid).children()
        supervisor.kill()
    assert all(is_gone(int(pid)) for pid in (*pids, *(process.pid for process in family)))
    assert not os.path.exists(folder)


def test_time_spent_suspended_does_not_count(monkeypatch):
    readings = iter([0.0, 0.2, 3600.0, 3600.1])
    monkeypatch.setattr(clock.time, "monotonic", lambda: next(readings))
    active = clock.ActiveClock()
    seen = [active.advance() for _ in range(3)]
    monkeypatch.undo()
    assert seen == pytest.approx([0.2, 0.7, 0.8])


def test_new_ranks_inherit_nothing_that_names_an_outer_job(monkeypatch):
    outer = ("RANK", "LOCAL_RANK", "PMIX_RANK", "TORCHELASTIC_USE_AGENT_STORE", "SLURM_STEP_ID", "MLX_RANK")
    for name in (*outer, "NCCL_DEBUG", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "7")
    variables = inherited_variables()
    assert variables.keys().isdisjoint(outer) and variables["NCCL_DEBUG"] == variables["OMP_NUM_THREADS"] == "7"
