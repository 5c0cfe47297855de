"""What every real rank does, whoever launched it."""

from dataclasses import replace

from rankproof.backends.protocol import Backend
from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.perf.baseline import why_placed_differently
from rankproof.collectives.plan.footprint import why_device_is_too_small
from rankproof.collectives.roster import Roster, find_disagreement, introduce
from rankproof.collectives.run.rank import Monitor, RankRunner
from rankproof.collectives.run.runner import HaltError
from rankproof.collectives.session import run_session
from rankproof.collectives.user.backend import UserBackend
from rankproof.collectives.user.loading import load_function
from rankproof.comm.exchange import Exchange
from rankproof.errors import UsageError
from rankproof.jobs.heartbeat import Phase
from rankproof.model.perf import Baseline
from rankproof.units import plural


class SharedUsageError(UsageError):
    """Some rank cannot run the sweep. Every rank raises this at the same point, so all may leave."""


def check_world(backend: Backend, name: str, expected: int | None) -> None:
    """Refuse a back end that has another number of ranks than were started."""
    if expected is not None and backend.size != expected:
        raise UsageError(
            f"{plural(expected, 'rank')} were started, but {name} sees a world of {backend.size}: the launcher "
            f"does not belong to this library ({backend.libraries[0].name})"
        )


def participate(
    backend: Backend,
    exchange: Exchange,
    monitor: Monitor,
    options: Options,
    ledger: Ledger,
    usage_error: str | None = None,
) -> None:
    """Run the sweep as one rank. It returns with the ranks in step, and the same ledger on each.

    `usage_error` is why this rank cannot run it. If any rank has one, all raise it, and none is left waiting.
    """
    functions = {}
    if options.calls and usage_error is None:
        monitor.heartbeat.mark(0, Phase.CONNECTING)  # A module may build its kernels, or meet the other ranks.
        try:
            functions = {call.op: load_function(call) for call in options.calls}
        except UsageError as error:
            usage_error = f"--call: {error}"
            monitor.cannot_run(usage_error)
    if options.perf and usage_error is None:
        usage_error = why_device_is_too_small(options, backend)
    mine = introduce(backend, options, usage_error)
    monitor.heartbeat.mark(0, Phase.EXCHANGING)
    ledger.roster = roster = exchange.combine(mine, Roster.merge)
    monitor.heartbeat.mark(0, Phase.WORKING)
    if (reason := roster.usage_error()) is not None:
        raise SharedUsageError(reason)
    monitor.publish()
    if (halt := find_disagreement(roster)) is not None:
        ledger.add_halt(halt)
        return
    if options.perf and options.perf.baseline:
        monitor.heartbeat.mark(0, Phase.EXCHANGING)
        ledger.baseline = exchange.combine(
            options.baseline or Baseline(), lambda one, other: one if one.rows else other
        )
        monitor.heartbeat.mark(0, Phase.WORKING)
        if (reason := why_placed_differently(ledger.baseline, roster)) is not None:
            raise SharedUsageError(reason)
    if functions:
        if options.reductions is None and not any("reduce" in function.keywords for function in functions.values()):
            options = replace(options, reductions=("sum",))  # Thousands of others would be counted as unsupported.
        backend = UserBackend(backend, options, functions)
    runner = RankRunner(backend, exchange, monitor, Diagnoser(backend.size, options.explain_time))
    try:
        run_session(runner, options, ledger, monitor.publish)
    except HaltError as halted:
        ledger.add_halt(halted.halt)
