"""How long work tells its caller where it stands. The command line's version is `cli/output.py`."""

from rankproof.model.report import Report


class Progress:
    """Receives a check's progress and its reports. Each method does nothing, so override those that you want."""

    def say(self, text: str) -> None:
        """Show a line that is worth keeping in a log."""

    def update(self, label: str, done: float, total: float) -> None:
        """Show how far the work has come. This may be called very often."""

    def keep(self, report: Report) -> None:
        """Store the result so far, which must stand if this process is killed before `finish`."""

    def finish(self, report: Report) -> None:
        """Take the result. The ranks may still be running: a launcher kills the rest when one of them exits."""

    def finish_alone(self, report: Report, rank: int) -> None:
        """Take one rank's own result, when it could not reach rank 0."""
