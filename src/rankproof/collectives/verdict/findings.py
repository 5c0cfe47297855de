"""Writes findings for someone tired, at a broken cluster: what is wrong, where, and what to try next."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

from rankproof.collectives.diagnose.causes import UNEXPLAINED, Cause, ExaminedCall, varied_axes
from rankproof.collectives.evidence import Halt, Observation, Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.tokens import Replay, encode
from rankproof.collectives.verdict.advice import usual_cause, usual_cause_of_halt
from rankproof.collectives.verdict.pictures import draw_pictures
from rankproof.model.cases import DTYPES, OPS, ROOTED_OPS, Case
from rankproof.model.culprit import undecided
from rankproof.model.sweep import Blame, SweepFinding, SweepKind
from rankproof.units import KIB, MIB, exact_size, format_spans, members, name_ranks, plural

_MOST_REPLAYED_CALLS, _MOST_SKEWED_CALLS, _MOST_REPLAYED_BYTES = 50_000, 800, 4096 * MIB
# Enough calls for a fault that depends on the one before to show again.
_SPARE_CALLS = 16
_ITEMS_SHOWN = 4
_VALUES = {"runs": "long runs", "zeros": "all zeros"}


@dataclass(frozen=True)
class SweepContext:
    """The run that a finding belongs to."""

    options: Options
    ranks: int
    ledger: Ledger
    is_alone: bool = False
    """Whether this is the view of one rank that could not reach the others."""


def name_case(case: Case) -> str:
    """Name a case by its op, dtype and size, and by whatever sets it apart from the plain call."""
    op = f"{case.op} {case.reduce}" if case.reduce else case.op
    forms = []
    if case.op in ROOTED_OPS:
        forms.append(f"root {case.world_rank(case.root)}")
    if case.op == "send_recv":
        forms.append(f"to rank + {case.root + 1}")
    for axis in varied_axes(case):
        value, words = getattr(case, axis), axis.removesuffix("_layout").replace("_", " ")
        if axis == "group":
            forms.append(f"group {list(value)}")
        else:
            forms.append(words if value is True else _VALUES.get(value, f"{value} {words}"))
    if case.partner:
        forms.append(f"in bursts with {case.partner.op} of {exact_size(case.swapped().size)}")
    elif case.pace != "steady":
        forms.append(f"{case.pace} pace")
    return f"{op}  {case.dtype} x {case.count} ({exact_size(case.size)})" + "".join(f", {form}" for form in forms)


def describe_cause(cause: Cause, context: SweepContext) -> SweepFinding:
    """Write the finding for one cause of wrong results, from the call that shows it best."""
    example, explanation = cause.example, cause.explanation
    case, observation = example.failure.case, example.observation
    ops = tuple(op for op in OPS if any(failure.case.op == op for failure in cause.failures))
    dtypes = tuple(name for name in DTYPES if any(failure.case.dtype == name for failure in cause.failures))
    token = _token(cause.replay(), context)
    first, *more = explanation.text.split("\n") if explanation else [_unexplained(observation)]
    finding = SweepFinding(
        kind=cast(SweepKind, cause.kind),
        title=_title(case, cause.blame, context),
        summary=f"rank {observation.rank}, {first}",
        details=(
            *more,
            *_evidence(observation),
            *(cause.shape.lines if cause.shape else ()),
            *usual_cause(cause, is_users=bool(context.options.calls)),
            *(cause.blame.lines if cause.blame else ()),
            _extent(cause, ops, dtypes, context),
        ),
        op=case.op,
        dtype=case.dtype,
        count=case.count,
        ranks=cause.ranks,
        replay=token,
        case=case,
        cases=len(cause.failures),
        ops=ops,
        dtypes=dtypes,
        ranges=observation.ranges,
        examples=observation.examples,
        particulars={
            "rank": observation.rank,
            "serial": observation.serial,
            **(explanation.particulars if explanation else {}),
            **(cause.shape.facts if cause.shape else {}),
        },
        blame=cause.blame,
        pictures=draw_pictures(example, cause.kind, context.ranks, cause.blame.ranks if cause.blame else ()),
    )
    return finding.with_details()


def describe_halts(halts: Iterable[Halt], context: SweepContext) -> list[SweepFinding]:
    """Write the findings for hangs, crashes and errors. Those of one kind in one op, after a relaunch, are one."""
    groups: dict[tuple[str, str | None], list[Halt]] = {}
    for halt in halts:
        groups.setdefault((halt.kind, halt.trial.case.op if halt.trial else None), []).append(halt)
    return [_describe_halt(group, context) for group in groups.values()]


def _describe_halt(group: list[Halt], context: SweepContext) -> SweepFinding:
    halt, roster = group[0], context.ledger.roster
    missing = members(halt.missing)
    details = list(halt.details)
    if roster and len(roster.holders("host")) > 1 and (suspects := missing or members(halt.ranks)):
        details.append(f"look at {roster.name(suspects)}")
    ranks = tuple(sorted({rank for member in group for rank in members(member.ranks)}))
    kind, blame = cast(SweepKind, halt.kind), _blame_for_halt(halt, context)
    finding = SweepFinding(
        kind=kind, summary=halt.text, details=tuple(details), ranks=ranks, missing=missing, blame=blame
    )
    if halt.trial is None:
        return replace(finding, title=", ".join(filter(None, (blame.headline, "before the first case"))))
    case, trial = halt.trial.case, halt.trial
    number = (halt.serial - trial.serial) // case.depth + 1
    # It may have been the number of calls before it, and not the case, that brought it about.
    token = _token((replace(trial, calls=max(halt.serial, trial.calls) + _SPARE_CALLS, explain=None),), context)
    finding = replace(
        finding,
        title=_title(case, blame, context),
        op=case.op,
        dtype=case.dtype,
        count=case.count,
        replay=token,
        case=case,
        cases=len(group),
        ops=(case.op,),
        dtypes=(case.dtype,),
    )
    return finding.with_details(
        f"in {'burst' if case.is_burst else 'call'} {number} of this case, after {plural(halt.serial, 'call')} in all",
        *usual_cause_of_halt(case),
        *(f"also in {name_case(other.trial.case)}" for other in group[1:_ITEMS_SHOWN] if other.trial),
    )


def _title(case: Case, blame: Blame | None, context: SweepContext) -> str:
    """The culprit, if there is one, and then the call."""
    where = f"{name_case(case)}  {plural(context.ranks, 'rank')}"
    return f"{blame.headline}, in {where}" if blame and blame.headline else where


def _blame_for_halt(halt: Halt, context: SweepContext) -> Blame:
    """A rank that died or never came is at fault. One that waits or raises may only be the victim."""
    missing = members(halt.missing)
    if context.is_alone:
        return undecided("a rank that reaches no other cannot tell which side is cut off")
    if not missing or max(missing) >= context.ranks:
        return undecided("every rank is alive, and one that waits or raises may be another's victim")
    return context.ledger.hosts(context.ranks).blame_missing(missing, died=halt.kind == "crash")


def _replayable_calls(trial: Trial) -> int:
    """Limit a trial's calls to as many as a replay can make in a few seconds."""
    case = trial.case
    size = max(case.size, case.swapped().size, KIB)
    calls = min(_MOST_SKEWED_CALLS if case.is_skewed else _MOST_REPLAYED_CALLS, _MOST_REPLAYED_BYTES // size)
    return min(trial.calls, max(_SPARE_CALLS, calls // (case.depth if case.is_burst else 1)))


def _token(trials: tuple[Trial, ...], context: SweepContext) -> str:
    *before, last = trials
    last = replace(last, calls=_replayable_calls(last))
    options = context.options
    settings = dict(options.forced) | {f"fault{number or ''}": fault for number, fault in enumerate(options.faults)}
    settings |= {"device": options.device} if options.device else {}
    settings |= {call.op: call.target for call in options.calls}
    return encode(Replay(options.backend, context.ranks, (*before, last), settings))


def _unexplained(observation: Observation) -> str:
    if not observation.total:
        return "the output is wrong, and no time was left to examine it"
    verb = "is" if observation.wrong == 1 else "are"
    elements = f"{observation.wrong:,} of {plural(observation.total, 'element')}"
    return f"{elements} {verb} wrong, and no known fault gives these bytes"


def _evidence(observation: Observation) -> Iterator[str]:
    if observation.ranges:
        shown = observation.ranges[:_ITEMS_SHOWN]
        more = ", ..." if sum(stop - start for start, stop in shown) < observation.wrong else ""
        share = f"{observation.wrong:,} of {plural(observation.total, 'element')}"
        yield f"wrong in the {observation.buffer}: {share} ({format_spans(shown)}{more})"
        yield "; ".join(f"[{seen.index}] is {seen.actual}, not {seen.expected}" for seen in observation.examples)


def _extent(cause: Cause, ops: tuple[str, ...], dtypes: tuple[str, ...], context: SweepContext) -> str:
    """Say who saw a cause, and in how many cases of which ops and dtypes."""
    roster, ranks = context.ledger.roster, cause.ranks
    several_hosts = roster and len(roster.holders("host")) > 1 and len(ranks) < context.ranks
    who = roster.name(ranks) if roster and several_hosts else name_ranks(ranks)
    types = ", ".join(dtypes) if len(dtypes) <= _ITEMS_SHOWN else f"{len(dtypes)} dtypes"
    calls = "every op" if len(ops) == len(OPS) else ", ".join(ops)
    examined = [failure for failure in cause.failures if failure.observations]
    fitting = sum(
        any(ExaminedCall(failure, seen).explanation(cause.kind) for seen in failure.observations)
        for failure in examined
    )
    partly = cause.kind not in (UNEXPLAINED, "error") and 0 < fitting < len(cause.failures)
    basis = f"; {fitting:,} of {len(examined):,} examined fit this kind" if partly else ""
    return f"seen by {who} in {plural(len(cause.failures), 'case')} ({calls}; {types}){basis}"
