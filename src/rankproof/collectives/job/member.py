"""What every real rank does, whoever launched it."""

from collections.abc import Callable

from rankproof.backends.protocol import Backend
from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.evidence import Failure
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.roster import Roster, find_disagreement, introduce
from rankproof.collectives.run.heartbeat import Heartbeat, Phase
from rankproof.collectives.run.rank import RankRunner
from rankproof.collectives.run.runner import HaltError
from rankproof.collectives.session import run_session
from rankproof.comm.exchange import Exchange
from rankproof.errors import UsageError
from rankproof.units import plural


class ObjectionError(UsageError):
    """Some rank cannot run the sweep. Every rank raises this at the same point, so all may leave."""


def check_world(backend: Backend, name: str, expected: int | None) -> None:
    if expected is not None and backend.size != expected:
        raise UsageError(
            f"{plural(expected, 'rank')} were started, but {name} sees a world of {backend.size}: the launcher "
            f"does not belong to this library ({backend.libraries[0].name})"
        )


def check_device(options: Options) -> None:
    if options.device is not None and options.backend not in ("gloo", "nccl"):
        raise UsageError(f"--device is for gloo and nccl, not {options.backend}: add --backend gloo or leave it out")


def take_part(
    backend: Backend,
    exchange: Exchange,
    heartbeat: Heartbeat,
    options: Options,
    ledger: Ledger,
    *,
    objection: str | None = None,
    publish: Callable[[], None],
    interrupted: Callable[[], bool],
    keep_pending: Callable[[list[Failure]], None],
) -> None:
    """Returns with the ranks in step and the same ledger on each. If any rank has an objection, all raise it."""
    rank = backend.rank
    me = ((rank, rank + 1),)
    mine = introduce(me, backend.size, backend.device, backend.libraries, options, objection, backend.facts)
    heartbeat.mark(0, Phase.EXCHANGING)
    ledger.roster = roster = exchange.combine(mine, Roster.merge)
    heartbeat.mark(0, Phase.CHECKING)
    if (refusal := roster.objection()) is not None:
        raise ObjectionError(refusal)
    publish()
    if (halt := find_disagreement(roster)) is not None:
        ledger.add_halt(halt)
        return
    diagnoser = Diagnoser(backend.size, options.explain_time)
    runner = RankRunner(backend, exchange, heartbeat, diagnoser, interrupted=interrupted, keep_pending=keep_pending)
    try:
        run_session(runner, options, ledger, publish)
    except HaltError as halted:
        ledger.add_halt(halted.halt)
