from collections.abc import Callable

from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.run.crew import Crew


def locate_faults(crew: Crew, options: Options, ledger: Ledger, publish: Callable[[], None]) -> None:
    """Sets `blame` on each of the ledger's causes, and its `links`."""
