"""What every real rank does, whoever launched it."""

from collections.abc import Callable

from rankproof.backends.protocol import Backend
from rankproof.collectives.diagnose.examiner import Examiner
from rankproof.collectives.evidence import Failure
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.roster import Roster, find_disagreement, introduce
from rankproof.collectives.run.crew import HaltError
from rankproof.collectives.run.pulse import Phase, Pulse
from rankproof.collectives.run.rank import RankCrew
from rankproof.collectives.run.session import run_session
from rankproof.errors import UsageError
from rankproof.launch.exchange import Exchange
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
    pulse: Pulse,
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
    pulse.mark(0, Phase.EXCHANGING)
    ledger.roster = roster = exchange.combine(mine, Roster.merge)
    pulse.mark(0, Phase.CHECKING)
    if (refusal := roster.objection()) is not None:
        raise ObjectionError(refusal)
    publish()
    if (halt := find_disagreement(roster)) is not None:
        ledger.add_halt(halt)
        return
    examiner = Examiner(backend.size, options.explain_time)
    crew = RankCrew(backend, exchange, pulse, examiner, interrupted=interrupted, keep_pending=keep_pending)
    try:
        run_session(crew, options, ledger, publish)
    except HaltError as halted:
        ledger.add_halt(halted.halt)
