"""Audits steps one after the other, each against its siblings. A step's structure is read once for both."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rankproof.checkpoints import naming
from rankproof.checkpoints.auditing import Audit
from rankproof.checkpoints.checks.model import has_weights
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.results import NoCheckpoint, finding
from rankproof.checkpoints.runs.siblings import Inventory, Siblings, find_shortfall
from rankproof.checkpoints.runs.steps import Step, find_steps, find_steps_of_run, main_series
from rankproof.errors import UsageError
from rankproof.model.audit import AuditReport
from rankproof.model.merge import severity
from rankproof.model.report import Verdict

_EARLIER, _LATER = 3, 2
"""How many siblings on each side a step is held against."""


@dataclass(frozen=True)
class AuditedTarget:
    """The reports on a step's folder or files; or on a path that is no step, if `step` is None."""

    reports: tuple[AuditReport, ...]
    homes: tuple[str, ...]
    """For each report, the folder in which its files lie."""
    step: Step | None = None
    is_candidate: bool = False
    """It is of the run's main series, which is the one to resume from."""
    has_no_verdict: bool = False
    """It is a run's own folder with neither weights nor damage."""

    @classmethod
    def of(cls, audits: Sequence[Audit], *, strict: bool) -> "AuditedTarget":
        reports = tuple(audit.result(strict=strict).report("audit") for audit in audits)
        return cls(reports, tuple(str(audit.checkpoint.folder.location) for audit in audits))

    @property
    def path(self) -> str:
        return str(self.step.folder.location / self.step.names[0]) if self.step else self.reports[0].path

    @property
    def verdict(self) -> Verdict:
        """The worst. A file without tensors, such as a scheduler's, decides nothing beside one that has some."""
        telling = [report for report in self.reports if report.findings or report.tensors or report.counts.unsupported]
        return max((report.verdict for report in telling or self.reports), key=severity)

    @property
    def is_good(self) -> bool:
        is_unfinished = any(found.kind == "unfinished" for report in self.reports for found in report.warnings)
        return not is_unfinished and self.verdict == "pass"


class Survey:
    """The audits of some steps, which are given with the oldest first."""

    def __init__(self, steps: Sequence[Step], *, strict: bool) -> None:
        self._steps, self._strict = steps, strict
        self._audits: dict[Step, list[Audit]] = {}
        self._inventories: dict[Step, Inventory] = {}

    def audit(self, step: Step) -> AuditedTarget:
        inventory, audits = self._inventory(step), self._audits.pop(step)
        checkpoint = audits[0].checkpoint
        if not any(audit.changed_files or audit.checkpoint.beyond_limit for audit in audits):
            if not any(has_weights(audit.checkpoint) or audit.checkpoint.findings for audit in audits):
                checkpoint.findings.append(finding("unfinished", "the step holds no weights"))
            elif found := find_shortfall(inventory, self._siblings(step)):
                checkpoint.findings.append(found)
                checkpoint.warnings = [found for found in checkpoint.warnings if found.kind != "unfinished"]
        for audit in audits:
            with audit.watching_for_changes():
                audit.check_data()
        return replace(AuditedTarget.of(audits, strict=self._strict), step=step)

    def _siblings(self, step: Step) -> Siblings:
        series = [other for other in self._steps if (other.kind, other.folder) == (step.kind, step.folder)]
        place = series.index(step)
        # Step 0 is not held against later ones, since an optimizer has no state before its first step.
        later = series[place + 1 :] if step.number else []
        return Siblings(self._inventories_of(series[:place][::-1][:_EARLIER]), self._inventories_of(later[:_LATER]))

    def _inventories_of(self, steps: Sequence[Step]) -> list[Inventory]:
        """Those of the steps that hold anything. One that cannot be read raises its error when its own turn comes."""
        inventories = []
        for step in steps:
            with suppress(UsageError):
                inventories.append(self._inventory(step))
        return [inventory for inventory in inventories if inventory.files or inventory.tensors]

    def _inventory(self, step: Step) -> Inventory:
        if step not in self._inventories:
            inventory, audits = Inventory(step.names[0], step.number), list(_read_structure(step))
            for audit in audits:
                inventory.add(audit.checkpoint, audit.file)
            self._inventories[step], self._audits[step] = inventory, audits
        return self._inventories[step]


def _read_structure(step: Step) -> Iterator[Audit]:
    read: set[str] = set()
    for name in step.names:
        if name in read:  # As one of the ranks' files that are read together.
            continue
        audit = Audit(step.folder.at(name)) if step.is_folder else Audit(step.folder.at(""), name)
        with audit.watching_for_changes(), suppress(NoCheckpoint):
            audit.check_whole_structure()
        if naming.is_temporary(name) and not audit.checkpoint.findings:
            summary = f"{name} has the name that a save has until it is whole"
            audit.checkpoint.findings.append(finding("unfinished", summary))
        read |= audit.checkpoint.members
        yield audit


def audit_all(folder: Folder, file: str, *, strict: bool) -> list[AuditedTarget]:
    """Audit a path: each of its steps if it is a run, and then the folder or file itself."""
    steps = [] if file else find_steps(folder)
    itself, home = _audit_without_steps(folder, file, steps, strict)
    # DeepSpeed's own folder is the checkpoint of the step that its `latest` names.
    named = next((step for step in steps if f"{step.names[0]}/" == home), None)
    if steps in ([], [named]):
        return [itself]
    survey, main = Survey(steps, strict=strict), main_series(steps)
    targets = [replace(itself, step=step) if step is named else survey.audit(step) for step in steps]
    targets = [replace(target, is_candidate=target.step in main) for target in targets]
    return targets if named else [*targets, itself]


def _audit_without_steps(folder: Folder, file: str, steps: Sequence[Step], strict: bool) -> tuple[AuditedTarget, str]:
    """The audit of what a path holds besides its steps, and the subfolder that has its shards."""
    names = {name for step in steps for name in step.names}
    audit = Audit(folder.without({name for name in names if not folder.is_folder(name)}), file)
    with audit.watching_for_changes():
        audit.check_whole_structure(steps=names)
        audit.check_data()
    audit.checkpoint.unsealed -= names
    target = AuditedTarget.of([audit], strict=strict)
    has_no_verdict = bool(steps) and target.verdict != "fail" and not has_weights(audit.checkpoint)
    return replace(target, has_no_verdict=has_no_verdict), audit.checkpoint.home


def audit_from_newest(places: Sequence[tuple[Folder, str]], *, strict: bool) -> tuple[list[AuditedTarget], list[Step]]:
    """Audit steps from the newest back, up to the first good one. Also return those that are of no main series.

    A path that has no steps is one itself.
    """
    candidates: list[Step] = []
    passed_over: list[Step] = []
    parents: dict[str, Folder] = {}
    for folder, file in places:
        if not file and (steps := find_steps_of_run(folder)):
            candidates += (main := main_series(steps))
            passed_over += [step for step in steps if step not in main]
            continue
        if len(places) == 1:
            Audit(folder, file).check_whole_structure()  # Refuses a path that holds no checkpoint.
        parent, name = (folder, file) if file else folder.above()
        parent = parents.setdefault(str(parent.location), parent)
        candidates.append(Step(parent, (name,), naming.step_number(name), is_folder=not file))
    candidates.sort(key=lambda step: step.order)
    survey, audited = Survey(candidates, strict=strict), []
    for step in reversed(dict.fromkeys(candidates)):
        audited.append(survey.audit(step))
        if audited[-1].is_good:
            break
    return audited, passed_over
