"""A whole sweep on a crew: run the plan, then find the causes of what failed."""

from collections.abc import Callable

from rankproof.collectives.blame.locate import locate_faults
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.run.drive import drive
from rankproof.collectives.run.replay import replay_calls
from rankproof.collectives.run.runner import Runner
from rankproof.collectives.shrink.investigate import investigate


def run_session(runner: Runner, options: Options, ledger: Ledger, publish: Callable[[], None]) -> None:
    """`publish` is called whenever the ledger is consistent and has news."""
    (replay_calls if options.replay else drive)(runner, options, ledger, publish)
    if ledger.complete:
        investigate(runner, options, ledger, publish)
        runner.release_groups()
        locate_faults(runner, options, ledger, publish)
