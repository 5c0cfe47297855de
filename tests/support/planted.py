"""Plants the simulator's faults beneath a real back end: MPI makes each call, and the same fault code then acts on it.

`beneath_mpi(...)` is the environment that does so for a `rankproof` command. Run as a program under mpiexec, this file
sweeps and replays many faults in one launch.
"""

import json
import os
import signal
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from rankproof.backends import catalog
from rankproof.backends.protocol import Backend
from rankproof.collectives.sim import mechanisms
from rankproof.collectives.sim.catalog import read_fault
from rankproof.collectives.sim.cluster import build_cluster
from rankproof.collectives.sim.fault import Stage
from rankproof.collectives.sim.peers import HeldPeers, read_view, write_view
from rankproof.collectives.sim.sabotage import Saboteur
from rankproof.model.cases import DTYPES
from rankproof.model.meaning import fold

VARIABLE = "PLANTED_FAULT"


def python_path(*first):
    folders = [*first, Path(__file__).parents[1], os.environ.get("PYTHONPATH")]
    return os.pathsep.join(str(folder) for folder in folders if folder)


def beneath_mpi(spec):
    return {VARIABLE: spec, "PYTHONPATH": python_path(Path(__file__).with_name("beneath_mpi"))}


class Planted:
    """The mpi back end with a fault. MPI has no avg, so that is its sum, divided."""

    def __init__(self, backend, spec):
        fault = read_fault(spec)
        self._backend = backend
        self._cluster = build_cluster([fault], backend.size)
        self._saboteur = Saboteur([fault], self._cluster)

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def why_unsupported(self, case):
        return self._cluster.why_unsupported(
            replace(case, pace="steady", partner=None)
        ) or self._backend.why_unsupported(_as_sum(case))

    @contextmanager
    def bind(self, requests):
        (request,) = requests
        with self._backend.bind([replace(request, case=_as_sum(request.case))]) as real_call:
            yield lambda: self._call(request, real_call)

    bind_steps = Backend.bind_steps

    def _call(self, request, real_call):
        case, source, target = request.case, request.source, request.target
        call, place = self._saboteur.begin(case), case.place_of(self._backend.rank)
        if not call.involved and case.reduce != "avg" and not self._cluster.recycles:
            return real_call()
        peers = HeldPeers(case, _communicator(case.group).allgather(source and read_view(source)))
        try:
            self._saboteur.enter(call, place, request, peers)
        except mechanisms.StopError as stop:
            _act_out(stop.how, real_call)
        if target is None:
            return real_call()
        before = read_view(target).copy()
        real_call()
        result = read_view(target).copy()
        if case.reduce == "avg":
            result = fold("avg", [result.view(DTYPES[case.dtype].numpy)], case.group_size(self.size)).view(result.dtype)
        write_view(target, before)
        return self._saboteur.deliver(call, place, request, peers, result)


def _as_sum(case):
    return replace(case, reduce="sum") if case.reduce == "avg" else case


@cache
def _communicator(group):
    from mpi4py import MPI

    return MPI.COMM_WORLD if group is None else MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl(group))


def _act_out(how, real_call):
    if how == mechanisms.RAISED:
        raise RuntimeError(mechanisms.ERROR_TEXT)
    if how == mechanisms.KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    if how == mechanisms.STUCK:
        real_call()
    threading.Event().wait()


def install():
    """Call before anything imports `open_backend` by name."""
    open_backend = catalog.open_backend
    catalog.open_backend = lambda *args, **keywords: Planted(open_backend(*args, **keywords), os.environ[VARIABLE])


def _sweep_and_replay(spec, plan, rank):
    import numpy as np

    from rankproof.collectives.api import sweep
    from support.catalog import replay_status

    def replay(token, planted):
        os.environ[VARIABLE] = planted
        return replay_status(token)

    fault = read_fault(spec)
    os.environ[VARIABLE] = spec
    other_seed = fault.stage is Stage.START and fault.is_on(np.array([rank]))[0]
    report = sweep(backend="mpi", seed=int(other_seed), **plan)
    tokens = [finding.replay for finding in report.findings if finding.replay]
    return {
        "status": report.exit_status,
        "kinds": [finding.kind for finding in report.findings],
        "replays": [[replay(token, spec), replay(token, "none")] for token in tokens],
    }


if __name__ == "__main__":
    install()
    from mpi4py import MPI

    plans, results = map(Path, sys.argv[1:])
    rank = MPI.COMM_WORLD.rank
    found = {spec: _sweep_and_replay(spec, plan, rank) for spec, plan in json.loads(plans.read_text()).items()}
    if rank == 0:
        results.write_text(json.dumps(found))
