"""Runs the checks in the order of cause and effect, and makes the report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from rankproof.gradients.checks.clipping import check_clipping
from rankproof.gradients.checks.collectives import check_collectives
from rankproof.gradients.checks.crashes import find_crashes
from rankproof.gradients.checks.derivative import check_derivative
from rankproof.gradients.checks.evidence import FOUND_WITHOUT, Evidence
from rankproof.gradients.checks.faults import CHECK_NAMES, fault_notes, lost_to, unjudged_report
from rankproof.gradients.checks.finite import check_finite
from rankproof.gradients.checks.names import check_names
from rankproof.gradients.checks.replay import check_replay, suspect_gathers
from rankproof.gradients.checks.replicas import check_replicas, disagree
from rankproof.gradients.checks.samples import check_samples
from rankproof.gradients.checks.tables import tabulate, worst_steps
from rankproof.gradients.checks.verdict import decide, shown_right
from rankproof.gradients.checks.weights import check_weights
from rankproof.gradients.options import Options
from rankproof.gradients.records import ESSENTIAL, StopReason, Trace, Watcher, WatcherFault
from rankproof.gradients.reruns import Rerunner
from rankproof.gradients.results import CheckOutcome, NotApplicable, RerunFault, not_applied
from rankproof.model.grad import Check, GradReport
from rankproof.model.report import Counts
from rankproof.text import some
from rankproof.units import name_ranks, plural

Obstacle = Callable[[Evidence], str]
"""Gives the reason why a check cannot be applied, or nothing."""


def _no_steps(evidence: Evidence) -> str:
    if evidence.has_failed("names") or evidence.matched.mismatch:
        return "the ranks' reductions do not match"
    return "" if evidence.run.steps else "no optimizer step was completed"


def _no_common_gradient(evidence: Evidence) -> str:
    if evidence.has_failed("finite"):
        return "the weights are not finite"
    return (
        "the ranks have no one gradient to judge" if evidence.has_failed("replicas") or disagree(evidence.run) else ""
    )


def _earlier_finding(evidence: Evidence) -> str:
    return FOUND_WITHOUT if any(outcome.findings for outcome in evidence.outcomes.values()) else ""


def _replay_sufficed(evidence: Evidence) -> str:
    replay, weights = evidence.outcomes["replay"], evidence.outcomes["weights"]
    # What the replay missed, such as a gradient that starts as zero, matters only if a collective may enter the loss.
    shown = replay.shown if evidence.run.topology.exchanges.suspects else replay.shown | weights.shown
    is_needless = replay.applied and shown >= evidence.run.trained and not evidence.run.hazards
    return "the replay has made it needless" if is_needless else ""


@dataclass(frozen=True)
class _CheckEntry:
    name: str
    run: Callable[[Evidence], CheckOutcome]
    obstacles: tuple[Obstacle, ...]
    watchers: tuple[Watcher, ...]
    """Without one of these it could pass or fail wrongly. Every check also needs those in `ESSENTIAL`."""


_GRADIENTS = (Watcher.PASSES, Watcher.GRADIENT_EDITS)
_LOSSES = (*_GRADIENTS, Watcher.LOSS)
_CHECKS = (
    _CheckEntry("names", check_names, (), (*_GRADIENTS, Watcher.FSDP)),
    _CheckEntry("collectives", check_collectives, (), ()),
    _CheckEntry("finite", check_finite, (_no_steps,), ()),
    _CheckEntry("replicas", check_replicas, (_no_steps,), _GRADIENTS),
    _CheckEntry("weights", check_weights, (_no_steps, _no_common_gradient), _LOSSES),
    _CheckEntry("clipping", check_clipping, (_no_steps, _no_common_gradient), _LOSSES),
    _CheckEntry(
        "replay",
        check_replay,
        (_no_steps, _no_common_gradient, _earlier_finding),
        (*_LOSSES, Watcher.LOADERS, Watcher.REPLAY_INPUTS, Watcher.HAZARDS),
    ),
    _CheckEntry(
        "derivative", check_derivative, (_no_steps, _no_common_gradient, _earlier_finding, _replay_sufficed), _LOSSES
    ),
    _CheckEntry("samples", check_samples, (), (Watcher.PASSES, Watcher.LOADERS)),
)


def conclude(options: Options, traces: Sequence[Trace], halt: StopReason, rerunner: Rerunner) -> GradReport:
    """Judge a run by its ranks' records."""
    faults = [fault for trace in traces for fault in trace.faults]
    if any(fault.watcher in ESSENTIAL for fault in faults):
        return unjudged_report(options, len(traces), sorted(faults, key=lambda fault: fault.watcher not in ESSENTIAL))
    updates = [update for trace in traces for update in trace.updates]
    if len(traces) > 1 and updates and not any(update.distributed for update in updates):
        report = conclude(options, [replace(traces[0], faults=faults)], halt, rerunner)
        note = "the script starts no process group of several ranks, so it is judged as one rank"
        summary = note if report.verdict == "inconclusive" and not halt and not faults else report.summary
        return replace(report, summary=summary, notes=(*report.notes, note))
    evidence = Evidence(options, traces, halt, rerunner)
    for check in _CHECKS:
        evidence.outcomes[check.name] = _apply(check, evidence, faults)
    outcomes = evidence.outcomes
    if not (outcomes["replay"].applied or outcomes["derivative"].applied or _earlier_finding(evidence)):
        outcomes["replay"] = replace(outcomes["replay"], warnings=suspect_gathers(evidence.run))
    return _report(evidence, [*faults, *(fault for outcome in outcomes.values() for fault in outcome.faults)])


def _apply(check: _CheckEntry, evidence: Evidence, faults: Sequence[WatcherFault]) -> CheckOutcome:
    if blinding := [fault for fault in faults if fault.watcher in check.watchers]:
        return lost_to(check.name, blinding)
    if reason := next(filter(None, (obstacle(evidence) for obstacle in check.obstacles)), ""):
        return not_applied(check.name, reason)
    try:
        return check.run(evidence)
    except NotApplicable as lack:
        return not_applied(check.name, str(lack))
    except RerunFault as broken:
        return lost_to(check.name, broken.faults)
    except Exception as error:
        return lost_to(check.name, [WatcherFault.of(None, error)])


def _report(evidence: Evidence, faults: Sequence[WatcherFault]) -> GradReport:
    run, script, outcomes = evidence.run, evidence.options.script, list(evidence.outcomes.values())
    # A watcher that broke off may have left the script in a state that it cannot run in.
    crashes, doubtful_crashes = ((), find_crashes(evidence)) if faults else (find_crashes(evidence), ())
    findings = (*crashes, *(finding for outcome in outcomes for finding in outcome.findings))
    verdict, summary = decide(evidence, findings, faults)
    checks = tuple(_as_check(evidence.outcomes[name]) for name in CHECK_NAMES)
    weights = tuple(weight for outcome in outcomes for weight in outcome.weights)
    parameters = worst_steps([parameter for outcome in outcomes for parameter in outcome.parameters])
    placements, batches = run.topology.placements(), tuple(map(tuple, run.topology.batches))
    statuses = [check.status for check in checks]
    return GradReport(
        command="grad",
        title=f"grad  {script}  {plural(len(run.traces), 'rank')}  {plural(len(run.steps), 'step')}",
        verdict=verdict,
        summary=summary,
        counts=Counts(
            statuses.count("passed") + statuses.count("warned"),
            statuses.count("failed") + len(crashes),
            statuses.count("not applied"),
        ),
        findings=findings,
        warnings=(*doubtful_crashes, *(warning for outcome in outcomes for warning in outcome.warnings)),
        notes=(
            *dict.fromkeys(notice for trace in run.traces for notice in trace.notices),
            *(note for outcome in outcomes for note in outcome.notes),
            *_run_notes(evidence, verdict == "pass"),
            *fault_notes(faults),
        ),
        tables=tabulate(checks, weights, parameters, placements, batches),
        script=script,
        ranks=len(run.traces),
        steps=len(run.steps),
        checks=checks,
        weights=weights,
        parameters=parameters,
        placements=placements,
        batches=batches,
    )


def _as_check(outcome: CheckOutcome) -> Check:
    if outcome.findings:
        return Check(outcome.name, "failed", outcome.detail)
    if not outcome.applied:
        return Check(outcome.name, "not applied", outcome.detail)
    return Check(outcome.name, "warned" if outcome.warnings else "passed", outcome.detail)


def _run_notes(evidence: Evidence, has_passed: bool) -> Iterator[str]:
    run = evidence.run
    made = {trace.rank: trace.steps for trace in run.traces if trace.ending == "finished"}
    for count in sorted(set(made.values())):
        if 0 < count < evidence.options.steps:
            ranks = name_ranks(rank for rank in made if made[rank] == count)
            yield f"the script ended by itself after {plural(count, 'step')} on {ranks}, and is judged on those"
    if run.steps and run.topology.unmatched:
        yield f"--private matches no parameter: {some(run.topology.unmatched)}"
    if has_passed and (idle := sorted(run.optimized - run.trained - run.discarded)):
        yield f"no gradient reached these in any step: {some(idle)}"
    if has_passed and (unshown := sorted(run.trained - shown_right(evidence) - run.discarded)):
        yield f"not shown right, since their gradients are rounding noise or could not be measured: {some(unshown)}"
