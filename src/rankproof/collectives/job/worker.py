"""The program of a rank that `supervisor.py` launched."""

import time
from typing import NoReturn

from rankproof.backends.catalog import load_backend, open_backend
from rankproof.collectives.evidence import Halt
from rankproof.collectives.job.folder import SUPERVISOR, JobFolder
from rankproof.collectives.job.halts import Timeouts, explain_exception, explain_start_failure
from rankproof.collectives.job.member import check_world, take_part
from rankproof.collectives.run.heartbeat import Heartbeat, Phase
from rankproof.comm.exchange import TreeExchange
from rankproof.errors import UsageError
from rankproof.jobs.lifeline import hold_lifeline

_PUBLISH_SECONDS = 0.2


def main() -> None:
    path, rank = hold_lifeline()
    folder = JobFolder(path, rank)
    heartbeat = folder.open_pulse(rank)
    try:
        _work(folder, heartbeat, rank)
    except UsageError as error:
        # Once cases have run, what they found must not be lost to exit status 2.
        _give_up(folder, explain_exception(rank, error) if heartbeat.read().trial else UsageError(str(error)))
    except Exception as error:
        _give_up(folder, explain_exception(rank, error))


def _give_up(folder: JobFolder, trouble: Halt | UsageError) -> NoReturn:
    """The supervisor ends this process. Leaving by itself would break the others' calls, and look like a fault."""
    folder.send(SUPERVISOR, "trouble", trouble)
    while True:
        time.sleep(60)


def _work(folder: JobFolder, heartbeat: Heartbeat, rank: int) -> None:
    while (order := folder.receive("order")) is None:
        time.sleep(0.005)
    options, ledger = order
    heartbeat.mark(0, Phase.CHECKING)  # Importing is our own work, and no part of the time to join.
    load_backend(options.backend)
    heartbeat.mark(0, Phase.CONNECTING)
    try:
        backend = open_backend(options.backend, Timeouts.of(options).library, options.device)
    except (RuntimeError, OSError) as error:
        _give_up(folder, explain_start_failure(rank, error))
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
        heartbeat,
        options,
        ledger,
        publish=publish,
        interrupted=folder.asked_to_stop,
        keep_pending=lambda failures: folder.send(SUPERVISOR, f"pending-{rank}", failures),
    )
    if rank == 0:
        folder.send(SUPERVISOR, "result", ledger)
    heartbeat.mark(0, Phase.DONE)
    backend.close()


if __name__ == "__main__":
    main()
