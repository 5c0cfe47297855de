"""Loaded into every Python process that a test starts. On the chosen ranks it wraps the back end's calls."""

import json
import os
import signal
import time
from contextlib import contextmanager

_PLAN = json.loads(os.environ.get("SABOTAGE", "{}"))
_RANK_VARIABLES = ("RANK", "MLX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def _strike(act, request, call):
    if act == "hang":
        time.sleep(600)
    elif act == "raise":
        raise RuntimeError("the link went down")
    elif act != "flip":
        os.kill(os.getpid(), signal.Signals[act])
    call()
    if act == "flip" and request.target is not None and request.target.count:
        request.target.arena[request.target.at] ^= 4


def _install():
    from rankproof.collectives.run.rank import RankRunner

    start = RankRunner.__init__
    made = 0

    def sabotage(self, backend, *args, **kwargs):
        bind = backend.bind

        @contextmanager
        def bind_badly(requests):
            def call_badly():
                nonlocal made
                made += 1
                acts = [act for act, first, every in _PLAN["acts"] if made >= first and (made - first) % every == 0]
                _strike(acts[0], requests[0], call) if acts else call()

            with bind(requests) as call:
                yield call_badly

        backend.bind = bind_badly
        start(self, backend, *args, **kwargs)

    RankRunner.__init__ = sabotage


if next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), None) in _PLAN.get("ranks", ()):
    _install()
