"""The kinds of finding that an audit makes, their advice, and the exceptions that end a parse."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from rankproof.errors import UsageError
from rankproof.model.audit import ShardFinding, ShardKind
from rankproof.text import some

CONVERT_AGAIN = "save or convert the model again, or go back to an earlier checkpoint"
COPY_AGAIN = "copy the file again from where it was saved, or go back to an earlier checkpoint"
_SAVE = "save again into an empty folder, or go back to an earlier checkpoint"
_ADVICE: dict[ShardKind, str] = {
    "missing": f"look on the disk of the node that wrote it; {COPY_AGAIN}",
    "truncated": f"check for a full disk or an interrupted transfer; {COPY_AGAIN}",
    "lfs-pointer": "run `git lfs install && git lfs pull` in the clone",
    "unfinished": "wait if the save is still running; otherwise go back to an earlier checkpoint",
    "escape": "find out where this checkpoint came from, and do not load it",
    "gap": _SAVE,
    "overlap": _SAVE,
    "overrun": _SAVE,
    "duplicate": _SAVE,
    "disagreement": "find out which copy is right; state that differs by rank needs a name for each rank",
    "misplaced": "give each file its own name back, and fetch any that was overwritten",
    "stale": "replace it with the file of the same save as the rest, or go back to an earlier checkpoint",
    "leftover": "move the files of the earlier save out of the folder",
    "changed": f"{COPY_AGAIN}; if the change was meant, run `rankproof seal --replace`",
    "added": "move it out of the folder; if it belongs there, run `rankproof seal --replace`",
    "seal": "copy the seal again, or run `rankproof seal --replace` on a copy that you trust",
    "empty": "save again, and check that the state dict which is saved holds the weights",
    "config": "put the config that was saved with these weights beside them, or save the model again",
    "prefix": "save the unwrapped model, or cut a leading prefix off with `rankproof export --select PREFIX`",
    "non-finite": "unless they are meant (masks, running extremes), look for the step at which training diverged",
}


def finding(
    kind: ShardKind, summary: str, *details: str, file: str = "", tensor: str = "", box: str = "", advice: str = ""
) -> ShardFinding:
    """Make a finding, whose last detail is `advice`, or the usual advice for its kind."""
    return ShardFinding(
        kind=kind,
        summary=summary,
        title="  ".join(part for part in (tensor + box, file) if part),
        details=(*details, f"what to do: {advice or _ADVICE.get(kind, COPY_AGAIN)}"),
        file=file,
        tensor=tensor,
        range=box,
    )


def stale_files(steps: Mapping[str, float], what: str, expected: int | None = None) -> Iterator[ShardFinding]:
    """A finding for each rank's file that is not from the save's step.

    That is the `expected` one if some file has it; or else the commonest, and in a tie the latest.
    """
    votes = Counter(steps.values())
    usual = max(votes, key=lambda step: (step == expected, votes[step], step), default=0)
    for file, step in steps.items():
        if step != usual:
            yield finding(
                "stale", f"{file} is from {what} {step:.0f}, but other ranks' are from {usual:.0f}", file=file
            )


def uneven_steps(file: str, steps: Iterable[float], tensor: str = "") -> ShardFinding:
    """The warning for an optimizer whose parameters have made different numbers of steps."""
    counts = [f"{step:g} ({count:,} of them)" for step, count in Counter(steps).most_common()]
    cause = "an asynchronous save that the next step overtook leaves such a mixture of two steps"
    advice = "unless some parameters were frozen or unused for a while, prefer an earlier checkpoint"
    summary = f"the optimizer's step counters differ: {some(counts)}"
    return finding("stale", summary, cause, file=file, tensor=tensor, advice=advice)


class DamageError(Exception):
    """Damage that a parser cannot get past. `what` completes a sentence that starts with the file's name."""

    def __init__(self, what: str, kind: ShardKind = "metadata", file: str = "") -> None:
        super().__init__(what)
        self.what, self.kind, self.file = what, kind, file

    def found_in(self, file: str, *details: str, tensor: str = "", box: str = "") -> ShardFinding:
        """This damage as a finding about `file`, unless it names a file of its own."""
        file = self.file or file
        return finding(self.kind, f"{file} {self.what}", *details, file=file, tensor=tensor, box=box)


class NoCheckpoint(UsageError):
    """A folder or file that holds no checkpoint."""


class Unsupported(UsageError):
    """A file that may be sound, in a variant of its format that rankproof does not read."""

    file = ""

    def __str__(self) -> str:
        return f"cannot read {self.file or 'the checkpoint'}: {self.args[0]}"


class BeyondLimit(Exception):
    """Input that is too large for rankproof, and may be sound. It ends the reading.

    `what` completes a sentence that starts with the file's name.
    """

    def __init__(self, what: str, file: str = "") -> None:
        super().__init__(what)
        self.what, self.file = what, file

    def __str__(self) -> str:
        return f"{self.file} {self.what}"
