"""Runs the checks in the order of cause and effect, and makes the report."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rankproof.gradients.checks import replay
from rankproof.gradients.checks.clipping import check_clipping
from rankproof.gradients.checks.collectives import check_collectives
from rankproof.gradients.checks.faults import fault_notes, lost_to, unjudged_report, unwatched
from rankproof.gradients.checks.matching import match_calls
from rankproof.gradients.checks.names import check_names
from rankproof.gradients.checks.replicas import check_replicas, disagree
from rankproof.gradients.checks.samples import check_samples
from rankproof.gradients.checks.steps import TrainingRun, line_up
from rankproof.gradients.checks.tables import tabulate, worst_steps
from rankproof.gradients.checks.weights import MeasuredShares, check_weights, weigh
from rankproof.gradients.options import Options
from rankproof.gradients.records import ESSENTIAL, StopReason, Trace, WatcherFault
from rankproof.gradients.results import CheckOutcome, not_applied
from rankproof.model.grad import Check, GradFinding, GradReport
from rankproof.model.report import Counts, Verdict
from rankproof.units import name_ranks, plural

Replayer = Callable[[Sequence[int]], Trace]
"""Runs the script on one rank, with the joined batches of the ranks given."""

_ON_GRADIENTS = ("replicas", "weights", "clipping", "replay")


def conclude(options: Options, traces: Sequence[Trace], halt: StopReason, replayer: Replayer | str) -> GradReport:
    """`replayer` may be the reason why there is none."""
    faults = [fault for trace in traces for fault in trace.faults]
    if any(fault.watcher in ESSENTIAL for fault in faults):
        return unjudged_report(options, len(traces), sorted(faults, key=lambda fault: fault.watcher not in ESSENTIAL))
    updates = [update for trace in traces for update in trace.updates]
    if len(traces) > 1 and updates and not any(update.distributed for update in updates):
        report = conclude(options, [replace(traces[0], faults=faults)], halt, replayer)
        note = "the script starts no process group of several ranks, so it is judged as one rank"
        summary = note if report.verdict == "inconclusive" and not halt and not faults else report.summary
        return replace(report, summary=summary, notes=(*report.notes, note))
    run, matched = line_up(traces), match_calls(traces)
    names = unwatched("names", faults) or check_names(run, matched)
    collectives = check_collectives(traces, matched, halt)
    if names.findings and matched.mismatch and matched.mismatch.calls[0].slots:
        collectives = not_applied("collectives", "the ranks reduce different parameters")
    garbled = bool(names.findings or matched.mismatch)
    # A rank that a mismatch or a finished partner brings down has not crashed by itself.
    explained = bool(matched.mismatch) or any(each.kind == "hang" for each in collectives.findings)
    crashes = () if explained else _crash(traces)
    if matched.mismatch and any(call.raising for call in matched.mismatch.calls):
        pairs = zip(matched.mismatch.ranks, matched.mismatch.calls, strict=True)
        crashes = tuple(_failure(traces, [rank], call.raising) for rank, call in pairs if call.raising)[:1]
    weighings: list[MeasuredShares] = []
    if garbled or not run.steps:
        reason = "the ranks' reductions do not match" if garbled else "no optimizer step was completed"
        gradients = [not_applied(name, reason) for name in _ON_GRADIENTS]
    else:
        weighings = [] if unwatched("weights", faults) or disagree(run) else weigh(run)
        broken = bool(crashes or collectives.findings or halt in ("interrupted", "timeout"))
        gradients = _check_gradients(run, weighings, "the run did not end well" if broken else replayer, faults)
    gradients = [unwatched(outcome.name, faults) or outcome for outcome in gradients]
    samples = unwatched("samples", faults) or check_samples(run, weighings, options.strict)
    outcomes = [collectives, names, *gradients, samples]
    faults = [*faults, *(fault for outcome in outcomes for fault in outcome.faults)]  # The replay has its own.
    # A watcher that broke off may have left the script in a state that it cannot run in.
    crashes, doubtful_crashes = ((), crashes) if faults else (crashes, ())
    findings = (*crashes, *(finding for each in outcomes for finding in each.findings))
    checks = tuple(map(_as_check, outcomes))
    verdict, summary = _verdict(options, run, halt, outcomes, findings, faults)
    weights = tuple(weight for each in outcomes for weight in each.weights)
    parameters = worst_steps([parameter for each in outcomes for parameter in each.parameters])
    statuses = [check.status for check in checks]
    return GradReport(
        command="grad",
        title=f"grad  {options.script}  {plural(len(traces), 'rank')}  {plural(len(run.steps), 'step')}",
        verdict=verdict,
        summary=summary,
        counts=Counts(
            statuses.count("passed") + statuses.count("warned"),
            statuses.count("failed") + len(crashes),
            statuses.count("not applied"),
        ),
        findings=findings,
        warnings=(*doubtful_crashes, *(warning for each in outcomes for warning in each.warnings)),
        notes=(
            *(note for each in outcomes for note in each.notes),
            *_run_notes(options, run, weighings),
            *fault_notes(faults),
        ),
        tables=tabulate(checks, weights, parameters),
        script=options.script,
        ranks=len(traces),
        steps=len(run.steps),
        checks=checks,
        weights=weights,
        parameters=parameters,
    )


def _check_gradients(
    run: TrainingRun, weighings: list[MeasuredShares], replayer: Replayer | str, faults: Sequence[WatcherFault]
) -> list[CheckOutcome]:
    replicas = unwatched("replicas", faults) or check_replicas(run)
    if unwatched("weights", faults) or disagree(run):
        reason = "the ranks have no one gradient to judge"
        return [replicas, *(not_applied(name, reason) for name in _ON_GRADIENTS[1:])]
    weights, clipping = check_weights(run, weighings), check_clipping(run.steps, weighings)
    # Half a squared error and a second division by 2 ranks look alike, until one rank gives the same.
    doubtful = all(each.kind == "divided-twice" for each in weights.findings) and all(
        each.reading.status != "scaled" or _may_be_half_squares(each) for each in weighings
    )
    if replicas.findings or clipping.findings or not doubtful:
        replayed = not_applied("replay", "the fault was found without it")
    elif blinded := unwatched("replay", faults):
        replayed = blinded
    elif isinstance(replayer, str):
        replayed = not_applied("replay", replayer)
    elif reason := replay.obstacle(run, weighings):
        replayed = not_applied("replay", reason)
    else:
        alone = replayer(replay.batch_ranks(run, weighings))
        replayed = lost_to("replay", alone.faults) if alone.faults else replay.check_replay(run, weighings, alone)
    if weights.findings and replayed.faults:
        weights = not_applied("weights", "they total 0.5, and only the replay can tell whether the loss means that")
    elif weights.findings and replayed.applied and not replayed.findings and not replayed.notes:
        note = "the weights total 0.5 on one rank too, so that is a constant of the loss"
        weights = replace(weights, findings=(), parameters=(), notes=(*weights.notes, note))
    elif weights.findings:
        replayed = replace(replayed, findings=(), detail="the fault was found without it", applied=False)
    if not replayed.applied:
        replayed = replace(replayed, warnings=replay.suspect_gathers(run))
    return [replicas, weights, clipping, replayed]


def _may_be_half_squares(weighing: MeasuredShares) -> bool:
    reading = weighing.reading
    squares = all(each.term.op in ("MseLoss", "mean", "sum") for each in reading.counted)
    return (
        squares
        and abs(reading.total - 0.5) < 0.01
        and all(each.term.mass != 1 for each in reading.counted)
        and (reading.depth != 2)
    )


def _crash(traces: Sequence[Trace]) -> tuple[GradFinding, ...]:
    """The first crash: the others usually follow from it."""
    ends = sorted((t.end.time, t.rank, t.end.text) for t in traces if t.end and t.ending == "crashed")
    if not ends:
        return ()
    # A death without a traceback is noticed late, but is what broke the others' connections.
    _, _, text = next((end for end in ends if end[2].startswith(("it was killed", "it exited"))), ends[0])
    return (_failure(traces, sorted(other for _, other, same in ends if same == text), text),)


def _failure(traces: Sequence[Trace], ranks: list[int], text: str) -> GradFinding:
    lines = text.splitlines() or ["it gave no reason"]
    steps = len({update.round for update in traces[ranks[0]].updates})
    return GradFinding(
        kind="crash",
        check="script",
        title=f"the script failed on {name_ranks(ranks)}",
        summary=f"the script failed after {plural(steps, 'optimizer step')}: {lines[-1][:300]}",
        details=(text,) if len(lines) > 1 else (),
        ranks=tuple(ranks),
    )


def _as_check(outcome: CheckOutcome) -> Check:
    if outcome.findings:
        return Check(outcome.name, "failed", outcome.detail)
    if not outcome.applied:
        return Check(outcome.name, "not applied", outcome.detail)
    return Check(outcome.name, "warned" if outcome.warnings else "passed", outcome.detail)


def _verdict(
    options: Options,
    run: TrainingRun,
    halt: StopReason,
    outcomes: Sequence[CheckOutcome],
    findings: Sequence[GradFinding],
    faults: Sequence[WatcherFault],
) -> tuple[Verdict, str]:
    applied = [each.name for each in outcomes if each.applied]
    if findings:
        return "fail", findings[0].summary
    if faults:
        return "inconclusive", faults[0].error.summary
    if halt == "interrupted":
        return "inconclusive", f"interrupted after {plural(len(run.steps), 'step')}"
    if halt == "timeout":
        return "inconclusive", f"the script made no progress for {options.timeout:g} s; --timeout waits longer"
    if refusal := next((t.end.text for t in run.traces if t.end and t.ending == "cut" and t.end.text), ""):
        return "inconclusive", refusal
    if not any(trace.updates for trace in run.traces):
        return "inconclusive", (
            "the script never stepped an optimizer (a torch.optim.Optimizer), so there is no gradient to judge"
        )
    if idle := [trace.rank for trace in run.traces if not trace.updates and trace.ending != "finished"]:
        return "inconclusive", f"{name_ranks(idle)} never stepped an optimizer"
    if len(run.traces) == 1:
        return "inconclusive", "nothing is wrong on one rank, but aggregation between ranks needs -n 2 or more"
    if not set(applied) & {"replicas", "weights", "replay"}:
        return "inconclusive", "no check of the gradients applies to this script"
    scope = f"in {plural(len(run.steps), 'step')} on {len(run.traces)} ranks ({', '.join(applied)})"
    if {"weights", "replay"} & set(applied):
        return "pass", f"the optimizer received the gradient of the whole batch {scope}"
    return "pass", f"the ranks agree on the gradient {scope}; its weights and scale could not be checked"


def _run_notes(options: Options, run: TrainingRun, weighings: Sequence[MeasuredShares]) -> tuple[str, ...]:
    made = {
        trace.rank: len({update.round for update in trace.updates})
        for trace in run.traces
        if trace.ending == "finished"
    }
    notes = [
        f"the script ended by itself after {plural(count, 'step')} on "
        f"{name_ranks(rank for rank in made if made[rank] == count)}, and is judged on those"
        for count in sorted(set(made.values()))
        if 0 < count < options.steps
    ]
    for each in weighings[:1]:
        ranks = each.system.microbatches[0].ranks
        if len(ranks) > 1 and any(set(ranks) <= set(ddp.members) for ddp in run.traces[ranks[0]].wrapped):
            notes.append(f"{name_ranks(ranks)} train on the same batch, which is counted once")
    return tuple(notes)
