"""The stages of a sweep, in order. Every rank runs them alike, and so does the simulator.

1. `drive` runs the plan, `replay` a token's calls, or `perf` a table. The rank that sees a wrong call diagnoses it.
2. `diagnose.causes` groups the failed cases by cause.
3. `shrink` finds when each cause shows.
4. `blame` finds the rank, host or link behind it, or behind slowness.

All of them make their calls through one `Prober`, and write what they learn into one `Ledger`.
"""

from collections.abc import Callable

from rankproof.collectives.blame.locate import find_slow, locate_faults, survey_after_soak
from rankproof.collectives.diagnose.causes import find_causes
from rankproof.collectives.drive import drive
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.perf.measure import PerfRun
from rankproof.collectives.probe import Prober
from rankproof.collectives.replay import replay_calls
from rankproof.collectives.run.runner import Runner
from rankproof.collectives.shrink.shrinker import shrink_causes


def run_session(runner: Runner, options: Options, ledger: Ledger, publish: Callable[[], None]) -> None:
    """Go on from where the ledger stands. `publish` is called whenever the ledger is consistent and has news."""
    prober = Prober(runner, ledger, options.seed, publish)
    small_case = None
    if options.replay:
        replay_calls(prober, options, ledger)
    elif options.perf:
        (perf_run := PerfRun(prober, options, ledger)).run()
        small_case = perf_run.small_case()
    else:
        drive(prober, options, ledger)
    if not ledger.complete:
        return
    # Blame makes groups of its own, which a job that has halted cannot risk. A replay only asks if the fault is gone.
    may_blame = bool(ledger.calls or ledger.rows) and not ledger.halts and not options.replay
    passed = not ledger.failures
    if passed and may_blame and options.duration:
        runner.release_groups()
        survey_after_soak(prober, options, ledger)
    elif passed and may_blame and options.perf and (ledger.breaches or options.perf.find_slow):
        runner.release_groups()
        find_slow(prober, options, ledger, small_case)
        ledger.complete = not prober.interrupted
    ledger.causes = find_causes(ledger.failures.values())
    if not passed:
        shrink_causes(prober, options, ledger, ledger.causes)
    runner.release_groups()
    if may_blame and ledger.causes:
        locate_faults(prober, options, ledger, ledger.causes)
