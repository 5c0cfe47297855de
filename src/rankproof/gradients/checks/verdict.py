"""The verdict, and a last line that says exactly what was shown."""

from collections import defaultdict
from collections.abc import Sequence

from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.records import WatcherFault
from rankproof.gradients.results import CheckOutcome
from rankproof.model.grad import GradFinding
from rankproof.model.report import Verdict
from rankproof.units import name_ranks, plural


def shown_right(evidence: Evidence) -> set[str]:
    """The parameters whose gradients some check has shown to be right."""
    shown = {name for outcome in evidence.outcomes.values() for name in outcome.shown}
    return (evidence.run.trained & shown) - evidence.run.discarded


def decide(evidence: Evidence, findings: Sequence[GradFinding], faults: Sequence[WatcherFault]) -> tuple[Verdict, str]:
    if findings:
        return "fail", findings[0].summary
    if faults:
        return "inconclusive", faults[0].error.summary
    if reason := _unfinished(evidence):
        return "inconclusive", reason
    shown = len(shown_right(evidence))
    with_gradients = len(evidence.run.trained | evidence.run.discarded)
    checks = _list_checks(list(evidence.outcomes.values()))
    if not shown:
        return "inconclusive", f"nothing shows the gradient right, since {_why_unshown(evidence)}; {checks}"
    if 2 * shown < with_gradients:
        return (
            "inconclusive",
            f"the gradient is shown right for only {shown:,} of {with_gradients:,} parameters; {checks}",
        )
    ranks = len(evidence.run.traces)
    claim = "the optimizer received the gradient of the whole batch"
    if evidence.run.reduces_in_step:
        claim = "the optimizer reduces the gradients of the whole batch, at a scale that is not checked,"
    claim += f" on {ranks} ranks, for {shown:,} of {plural(len(evidence.run.optimized), 'parameter')}"
    caveats = [outcome.caveat for outcome in evidence.outcomes.values() if outcome.caveat]
    return "pass", "; ".join((claim, *caveats, checks))


def _unfinished(evidence: Evidence) -> str:
    traces = evidence.run.traces
    if evidence.halt == "timeout":
        return f"the script made no progress for {evidence.options.timeout:g} s; --timeout waits longer"
    if refusal := next(
        (trace.end.text for trace in traces if trace.end and trace.ending == "cut" and trace.end.text), ""
    ):
        return refusal
    if not any(trace.updates for trace in traces):
        return "the script never stepped an optimizer (a torch.optim.Optimizer), so there is no gradient to judge"
    if idle := [trace.rank for trace in traces if not trace.updates and trace.ending != "finished"]:
        return (
            f"{name_ranks(idle)} never stepped an optimizer: unless it is sent the new weights, call step() there too"
        )
    if len(traces) == 1:
        return "nothing is wrong on one rank, but aggregation between ranks needs -n 2 or more"
    return ""


def _why_unshown(evidence: Evidence) -> str:
    """The reason of the check that this kind of job most depends on."""
    weights, derivative = evidence.outcomes["weights"], evidence.outcomes["derivative"]
    if not any(copy.final for step in evidence.run.steps for held in step.parameters for copy in held.holders.values()):
        return "the optimizer finds no gradient: check that the last microbatch syncs, and that nothing clears it"
    if evidence.run.trained and evidence.run.trained <= evidence.run.discarded:
        return "the optimizer stops finding gradients"
    if not evidence.run.trained:
        return "every gradient is zero: check that the loss depends on the weights, and is not cleared before the step"
    if evidence.run.topology.exchanges and not derivative.applied:
        return f"activations cross ranks, and the derivative check did not apply: {derivative.detail}"
    return derivative.detail if not derivative.applied and not evidence.weighings else weights.detail


def _list_checks(outcomes: Sequence[CheckOutcome]) -> str:
    by_steps: dict[int, list[str]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.applied and not outcome.warnings:
            by_steps[outcome.steps].append(outcome.name)
    said = [
        f"{', '.join(names)} passed" + (f" in {plural(steps, 'step')}" if steps else "")
        for steps, names in sorted(by_steps.items(), reverse=True)
    ]
    if warned := [outcome.name for outcome in outcomes if outcome.warnings]:
        said.append(f"{', '.join(warned)} warned")
    return "; ".join(said) or "no check applied"
