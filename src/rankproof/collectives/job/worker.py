"""The program of a rank that `supervisor.py` launched."""

import os
import time
import traceback

from rankproof.backends.catalog import open_backend
from rankproof.collectives.job.folder import SUPERVISOR, JobFolder
from rankproof.collectives.job.member import check_world, library_timeout, take_part
from rankproof.collectives.run.pulse import Phase
from rankproof.errors import UsageError
from rankproof.launch.exchange import TreeExchange
from rankproof.launch.lifeline import hold_lifeline

_PUBLISH_SECONDS = 0.2


def main() -> None:
    path, rank = hold_lifeline()
    folder = JobFolder(path, rank)
    try:
        _work(folder, rank)
    except Exception as error:
        text = str(error) if isinstance(error, UsageError) else traceback.format_exc()
        folder.send(SUPERVISOR, "trouble", (rank, isinstance(error, UsageError), text))
        os._exit(2)  # An orderly exit would wait for the other ranks.


def _work(folder: JobFolder, rank: int) -> None:
    pulse = folder.open_pulse(rank)
    while (order := folder.receive("order")) is None:
        time.sleep(0.005)
    options, ledger = order
    backend = open_backend(options.backend, library_timeout(options), options.device)
    check_world(backend, options.backend, options.ranks)
    due, activity = 0.0, ""

    def publish() -> None:
        nonlocal due, activity
        if rank == 0 and (time.monotonic() >= due or ledger.complete or activity != ledger.activity):
            folder.send(SUPERVISOR, "ledger", ledger)
            due, activity = time.monotonic() + _PUBLISH_SECONDS, ledger.activity

    exchange = TreeExchange(folder.mailbox, rank, backend.size)
    take_part(
        backend,
        exchange,
        pulse,
        options,
        ledger,
        publish=publish,
        interrupted=folder.asked_to_stop,
        keep_pending=lambda failures: folder.send(SUPERVISOR, f"pending-{rank}", failures),
    )
    if rank == 0:
        folder.send(SUPERVISOR, "result", ledger)
    pulse.mark(0, Phase.DONE)
    backend.close()


if __name__ == "__main__":
    main()
