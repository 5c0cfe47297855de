"""Starts a back end's ranks on this machine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rankproof.backends.catalog import traits_of
from rankproof.jobs.supervisor import Supervisor


def launch_ranks(
    job: Supervisor, backend: str, ranks: int, argv: Sequence[str], defaults: Mapping[str, str] | None = None
) -> None:
    """Run `argv` once per rank, on loopback. `defaults` are variables to set unless the user has."""
    folder = job.folder
    with job.writing():
        commands = traits_of(backend).local_commands(ranks, argv, folder)
    for command in commands:
        job.start(replace(command, environ={**(defaults or {}), **command.environ}))
