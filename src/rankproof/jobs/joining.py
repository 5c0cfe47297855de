"""What is known, and what to say, when the ranks of a job do not all arrive."""

import os
import socket
from collections.abc import Collection, Iterator, Mapping

from rankproof.errors import RankproofError
from rankproof.jobs.launchers import local_size
from rankproof.units import name_ranks, plural, spell_seconds

_HOSTS_SHOWN = 8


def host_name() -> str:
    """This host's name in reports. RANKPROOF_HOST overrides it."""
    return (os.environ.get("RANKPROOF_HOST") or socket.gethostname()).encode(errors="replace").decode()


class JoinError(RankproofError):
    """Some ranks did not join the job in time. Of a rank that is neither present nor missing, nothing is known."""

    def __init__(
        self,
        present: Mapping[int, str],
        missing: Collection[int],
        size: int,
        seconds: float,
        *clues: str,
        cause: str | None = None,
    ) -> None:
        """`present` has the host of each rank that is known to have come. `cause` ended the wait before its time."""
        came = f"{name_ranks(present)} ({name_hosts(present.values())})"
        if cause is not None:
            super().__init__(f"the job did not start: {cause}; {came} had come")
        elif missing:
            super().__init__(f"{name_ranks(missing)} did not join the job within {spell_seconds(seconds)}; {came} did")
        else:
            super().__init__(f"the job did not start within {spell_seconds(seconds)}; {came} had come")
        self.present, self.missing, self.size = dict(present), tuple(sorted(missing)), size
        self.details = (*_where_they_belong(self.present, self.missing), *clues)
        if unknown := size - len(present) - len(missing):
            self.details += (f"nothing is known here of {plural(unknown, 'other rank')}: see their hosts' output",)

    @property
    def reporting_rank(self) -> int:
        """Which of the ranks that have found each other tells the user: rank 0, or else the last."""
        return 0 if 0 in self.present else max(self.present)

    @property
    def speaks_for_the_job(self) -> bool:
        """Whether that rank's report is the job's, and not its own. A job cut in pieces has a reporter in each."""
        return self.reporting_rank in (0, self.size - 1) or 2 * len(self.present) > self.size


def name_hosts(hosts: Collection[str]) -> str:
    names = sorted(set(hosts))
    hidden = len(names) - _HOSTS_SHOWN
    return ", ".join(names[:_HOSTS_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _where_they_belong(present: Mapping[int, str], missing: Collection[int]) -> Iterator[str]:
    """A rank that never came cannot name its host, but the launcher's variables may."""
    if "TORCHELASTIC_RUN_ID" in os.environ and (per_host := local_size()):
        hosts = {rank // per_host: host for rank, host in present.items()}
        by_node: dict[int, list[int]] = {}
        for rank in missing:
            by_node.setdefault(rank // per_host, []).append(rank)
        for node, ranks in list(by_node.items())[:_HOSTS_SHOWN]:
            yield f"look for {name_ranks(ranks)} on {hosts.get(node, f'the host with node rank {node}')}"
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        yield f"Slurm started this step on {nodes}"
