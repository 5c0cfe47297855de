"""Writes findings for someone tired, at a broken cluster: what is wrong, where, and what to try next."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rankproof.collectives.diagnose.causes import UNEXPLAINED, Cause, Witness, varied_axes
from rankproof.collectives.evidence import Halt, Observation, Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.tokens import Replay, encode
from rankproof.collectives.verdict.pictures import draw_pictures
from rankproof.model.cases import DTYPES, OPS, ROOTED_OPS, Case
from rankproof.model.sweep import Library, SweepFinding
from rankproof.units import KIB, MIB, Spans, exact_size, members, name_ranks, plural

_MOST_REPLAYED_CALLS, _MOST_REPLAYED_BYTES = 50_000, 4096 * MIB


@dataclass(frozen=True)
class Setting:
    """The run that a finding belongs to."""

    options: Options
    ranks: int
    library: Library | None
    ledger: Ledger


def name_case(case: Case) -> str:
    op = f"{case.op} {case.reduce}" if case.reduce else case.op
    forms = [f"root {case.world_rank(case.root)}"] if case.op in ROOTED_OPS else []
    forms += [f"to rank + {case.root + 1}"] if case.op == "send_recv" else []
    for axis in varied_axes(case):
        value, words = getattr(case, axis), axis.removesuffix("_layout").replace("_", " ")
        forms.append(words if value is True else f"group {list(value)}" if axis == "group" else f"{value} {words}")
    return f"{op}  {case.dtype} x {case.count} ({exact_size(case.size)})" + "".join(f", {form}" for form in forms)


def describe_cause(cause: Cause, setting: Setting) -> SweepFinding:
    exhibit, reading = cause.exhibit, cause.reading
    case, observation = exhibit.failure.case, exhibit.observation
    ops = tuple(op for op in OPS if any(each.case.op == op for each in cause.failures))
    dtypes = tuple(name for name in DTYPES if any(each.case.dtype == name for each in cause.failures))
    token = _token(cause.replay(), setting)
    first, *more = reading.text.split("\n") if reading else [_unexplained(observation)]
    return SweepFinding(
        kind=cause.kind,
        title=f"{name_case(case)}  {plural(setting.ranks, 'rank')}",
        summary=f"rank {observation.rank}, {first}",
        details=(
            *more,
            *_evidence(observation),
            *(cause.shape.lines if cause.shape else ()),
            *(cause.blame.lines if cause.blame else ()),
            _extent(cause, ops, dtypes, setting),
            f"replay: rankproof replay {token}",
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
            **(reading.particulars if reading else {}),
            **(cause.shape.facts if cause.shape else {}),
        },
        blame=cause.blame,
        pictures=draw_pictures(exhibit, cause.kind, setting.ranks),
    )


def describe_halts(halts: Iterable[Halt], setting: Setting) -> list[SweepFinding]:
    """Halts of one kind in one op, after a relaunch, are one finding."""
    groups: dict[tuple[str, str | None], list[Halt]] = {}
    for halt in halts:
        groups.setdefault((halt.kind, halt.trial.case.op if halt.trial else None), []).append(halt)
    return [_describe_halt(group, setting) for group in groups.values()]


def _describe_halt(group: list[Halt], setting: Setting) -> SweepFinding:
    halt, roster = group[0], setting.ledger.roster
    missing = members(halt.missing)
    details = list(halt.details)
    if roster and len(roster.holders("host")) > 1 and (suspects := missing or members(halt.ranks)):
        details.append(f"look at {roster.name(suspects)}")
    ranks = tuple(sorted({rank for each in group for rank in members(each.ranks)}))
    finding = SweepFinding(kind=halt.kind, summary=halt.text, details=tuple(details), ranks=ranks, missing=missing)
    if halt.trial is None:
        return replace(finding, title="before the first case")
    case, trial = halt.trial.case, halt.trial
    number = (halt.serial - trial.serial) // case.depth + 1
    # It may have been the number of calls before it, and not the case, that brought it about.
    token = _token((replace(trial, calls=max(halt.serial, trial.calls) + 16, explain=None),), setting)
    details.append(f"in call {number} of this case, after {plural(halt.serial, 'call')} in all")
    details += [f"also in {name_case(each.trial.case)}" for each in group[1:4] if each.trial]
    return replace(
        finding,
        title=f"{name_case(case)}  {plural(setting.ranks, 'rank')}",
        details=(*details, f"replay: rankproof replay {token}"),
        op=case.op,
        dtype=case.dtype,
        count=case.count,
        replay=token,
        case=case,
        cases=len(group),
        ops=(case.op,),
        dtypes=(case.dtype,),
    )


def _replayable_calls(trial: Trial) -> int:
    """As many of its calls as take some seconds."""
    return min(trial.calls, _MOST_REPLAYED_CALLS, max(16, _MOST_REPLAYED_BYTES // max(trial.case.size, KIB)))


def _token(trials: tuple[Trial, ...], setting: Setting) -> str:
    *before, last = trials
    last = replace(last, calls=_replayable_calls(last))
    options = setting.options
    settings = dict(options.forced) | {f"fault{number or ''}": fault for number, fault in enumerate(options.faults)}
    settings |= {"device": options.device} if options.device else {}
    return encode(Replay(options.backend, setting.ranks, (*before, last), settings))


def _unexplained(observation: Observation) -> str:
    if not observation.total:
        return "the output is wrong, and no time was left to examine it"
    verb = "is" if observation.wrong == 1 else "are"
    elements = f"{observation.wrong:,} of {plural(observation.total, 'element')}"
    return f"{elements} {verb} wrong, and no known fault gives these bytes"


def _evidence(observation: Observation) -> Iterator[str]:
    if observation.ranges:
        shown = observation.ranges[:4]
        more = ", ..." if sum(stop - start for start, stop in shown) < observation.wrong else ""
        share = f"{observation.wrong:,} of {plural(observation.total, 'element')}"
        yield f"wrong in the {observation.buffer}: {share} ({_spans(shown)}{more})"
        yield "; ".join(f"[{each.index}] is {each.actual}, not {each.expected}" for each in observation.examples)


def _spans(spans: Spans) -> str:
    return ", ".join(str(start) if stop - start == 1 else f"{start}..{stop - 1}" for start, stop in spans)


def _extent(cause: Cause, ops: tuple[str, ...], dtypes: tuple[str, ...], setting: Setting) -> str:
    roster, ranks = setting.ledger.roster, cause.ranks
    several_hosts = roster and len(roster.holders("host")) > 1 and len(ranks) < setting.ranks
    who = roster.name(ranks) if roster and several_hosts else name_ranks(ranks)
    types = ", ".join(dtypes) if len(dtypes) <= 4 else f"{len(dtypes)} dtypes"
    calls = "every op" if len(ops) == len(OPS) else ", ".join(ops)
    examined = [each for each in cause.failures if each.observations]
    fitting = sum(any(Witness(each, seen).reading(cause.kind) for seen in each.observations) for each in examined)
    partly = cause.kind not in (UNEXPLAINED, "error") and 0 < fitting < len(cause.failures)
    basis = f"; {fitting:,} of {len(examined):,} examined fit this kind" if partly else ""
    return f"seen by {who} in {plural(len(cause.failures), 'case')} ({calls}; {types}){basis}"
