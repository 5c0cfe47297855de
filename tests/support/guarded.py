"""Runs the scripts of `traffic/scripts` with and without the guard."""

import os
import re
import subprocess

from support.command import ROOT, Running
from support.launchers import isolated, under
from support.shim import beneath_sockets

SCRIPTS = ROOT / "tests" / "traffic" / "scripts"


def environment(env=None):
    return beneath_sockets() | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | (env or {})


def start_guarded(script, *args, ranks=2, flags=(), env=None, **options):
    """With `ranks=None` the script runs once."""
    flags = (*(("-n", ranks) if ranks else ()), *flags)
    return Running("guard", *flags, SCRIPTS / script, *args, launcher=isolated(), env=environment(env), **options)


def guarded(script, *args, timeout=300, **options):
    return start_guarded(script, *args, **options).wait(timeout)


def unguarded(launcher, ranks, script, *args, cwd, env=None):
    """Returns what the ranks printed."""
    job = under(launcher, ranks, env=environment(env))
    command = [*job["launcher"], *filter(None, [job["python"]]), SCRIPTS / script, *args]
    options = {"env": os.environ | job["env"], "cwd": cwd, "stdin": subprocess.DEVNULL, "timeout": 3000}
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def final_weights(output):
    """By the way of training and the rank, the digest that the script printed."""
    return {(way, int(rank)): digest for way, rank, digest in re.findall(r"weights (\w+) (\d+) (\w{40})", output)}
