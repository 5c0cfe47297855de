"""How long work tells its caller where it stands. The terminal's version is in `report/progress.py`."""

from rankproof.model.report import Report


class Progress:
    """Says nothing; override what you want to hear."""

    def say(self, text: str) -> None:
        """A line worth keeping."""

    def update(self, label: str, done: float, total: float) -> None:
        """May be called very often."""

    def keep(self, report: Report) -> None:
        """The result so far, which must stand if this process is killed before `finish`."""

    def finish(self, report: Report) -> None:
        """The result, given while the ranks still run: a launcher kills the rest when one of them exits."""

    def finish_alone(self, report: Report, rank: int) -> None:
        """One rank's own result, when it could not reach rank 0."""
