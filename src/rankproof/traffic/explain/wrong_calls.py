"""What went wrong in a call, and who is at fault as far as one call's checksums can tell."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from operator import sub
from typing import Any

from rankproof.model.culprit import blame_wrong_data, find_culprit, undecided
from rankproof.model.guard import GuardFinding, GuardKind
from rankproof.model.hosts import Hosts
from rankproof.model.sweep import Blame
from rankproof.text import some
from rankproof.traffic.checks.calls import EVERYONE, MESSAGE_ROOT, SUMMING, CallForm, WatchedCall
from rankproof.traffic.explain.evidence import CallEvidence, PieceEvidence
from rankproof.traffic.explain.words import describe_form, describe_moment, distinct, guard_finding
from rankproof.units import Spans, format_spans, merge_spans, name_ranks, plural

# In these a rank may pass on what it got from another, so a piece's two ends need not be the link that damaged it.
_RELAYING = ("all_gather", "broadcast", "all_reduce")
_SPANS_SHOWN = 4
_TRY_A_SOAK = "to find the link, run `rankproof sweep --duration 10m` on the same hosts"


def explain_call(call: WatchedCall, evidence: Mapping[int, CallEvidence], hosts: Hosts) -> GuardFinding:
    """`evidence` is by place, from the members that answered."""
    return _WrongCallExplainer(call, evidence, hosts).explain()


def explain_forms(forms: Mapping[int, tuple[CallForm, str]], hosts: Hosts, step: int, number: int) -> GuardFinding:
    """The finding for ranks that met in different calls. `forms` has each rank's form and site."""
    sides: dict[CallForm, list[int]] = defaultdict(list)
    for rank, (form, _) in forms.items():
        sides[form].append(rank)
    odd = outvoted({rank: form for rank, (form, _) in forms.items()})
    blame = undecided("no call is the majority's")
    if odd:
        blame = hosts.blame("rank", odd, f"{hosts.lead(*odd)} makes another call than the rest")
    lines = [
        f"{name_ranks(ranks)}: {describe_form(form)}{_with_root(form)} at {forms[ranks[0]][1]}"
        for form, ranks in sides.items()
    ]
    return guard_finding(
        "calls-differ",
        "the ranks make different calls",
        f"the ranks met in calls that do not match, {describe_moment(step, number)}",
        blame,
        *lines[:_SPANS_SHOWN],
        "repair: have every rank of the group make the same calls, in the same order",
        op=next(iter(sides)).op,
        step=step or None,
        call=number + 1,
        sites=distinct(site for _, site in forms.values()),
        ranks=tuple(sorted(forms)),
    )


def _with_root(form: CallForm) -> str:
    return "" if form.root is None else f" with the group's rank {form.root} as root"


def outvoted(values: Mapping[int, Any]) -> tuple[int, ...]:
    """The ranks whose value is not that of more than half of them. Empty if there is no such value."""
    common, count = Counter(values.values()).most_common(1)[0]
    return tuple(sorted(rank for rank, value in values.items() if value != common)) if 2 * count > len(values) else ()


class _WrongCallExplainer:
    def __init__(self, call: WatchedCall, evidence: Mapping[int, CallEvidence], hosts: Hosts) -> None:
        self._call, self._evidence, self._hosts = call, evidence, hosts
        self._members = call.series.members

    def explain(self) -> GuardFinding:
        call, evidence = self._call, self._evidence
        if len({known.form for known in evidence.values()}) > 1:
            forms = {self._members[place]: (known.form, known.site) for place, known in evidence.items()}
            return explain_forms(forms, self._hosts, call.step, call.number)
        if writers := [place for place, known in evidence.items() if known.was_written]:
            return self._explain_write(writers)
        if silent := set(range(len(self._members))) - evidence.keys():
            kind: GuardKind = "wrong-sum" if call.form.op in SUMMING else "changed-piece"
            blame = undecided(f"{name_ranks(self._ranks(silent))} did not say what it had", _TRY_A_SOAK)
            return self._finding(kind, "the checksums do not add up", blame, evidence)
        return self._explain_sum() if call.form.op in SUMMING else self._explain_pieces()

    def _explain_write(self, writers: list[int]) -> GuardFinding:
        ranks = self._ranks(writers)
        blame = self._hosts.blame("rank", ranks, f"{self._hosts.lead(*ranks)} writes to a buffer that a call is using")
        what = f"{name_ranks(ranks)} changed a tensor of the call after starting it, and before waiting for it"
        repair = "repair: call wait() before the tensor is used again, or give the call a clone"
        return self._finding("buffer-written", what, blame, writers, repair)

    def _explain_pieces(self) -> GuardFinding:
        sent = {(place, piece.peer): piece for place, known in self._evidence.items() for piece in known.sent}
        pairs = {
            (piece.peer, place): (sent.get((piece.peer, place)) or sent[piece.peer, EVERYONE], piece)
            for place, known in self._evidence.items()
            for piece in known.received
        }
        bad = {edge: pair for edge, pair in pairs.items() if pair[0].parts != pair[1].parts}
        (origin, place), (given, got) = next(iter(bad.items()))
        sender, receiver = self._members[origin], self._members[place]
        receivers = {place for _, place in bad}
        if given.size != got.size:
            what = f"rank {sender} sends {given.size:,} bytes to rank {receiver}, which expects {got.size:,}"
            return self._finding("calls-differ", what, undecided("either rank's sizes may be meant"), (origin, place))
        ranges = _differing_bytes(given, got)
        what = f"the piece from rank {sender} arrived changed on rank {receiver}"
        details = [f"the damage lies within bytes {format_spans(ranges[:_SPANS_SHOWN])} of its {got.size:,}"]
        if len(bad) > 1:
            details.append(
                f"{plural(len(bad), 'piece')} of {len(pairs):,} changed, on {name_ranks(self._ranks(receivers))}"
            )
        if self._call.form.op in _RELAYING and len(self._members) > 2:
            blame = self._blame_relay(bad)
        else:
            blame = self._blame_edges(bad, pairs)
        return self._finding("changed-piece", what, blame, receivers, *details, ranges=ranges)

    def _blame_edges(self, bad: Iterable[tuple[int, int]], tested: Iterable[tuple[int, int]]) -> Blame:
        """For ops whose pieces go straight from one rank to another."""
        wrong, every = (
            [(self._members[origin], self._members[place]) for origin, place in edges if origin != place]
            for edges in (bad, tested)
        )
        if not wrong:
            own = self._ranks({place for _, place in bad})
            return self._hosts.blame("rank", own, f"{self._hosts.lead(*own)} damages its own piece")
        culprit = find_culprit(wrong, every, self._hosts)
        if culprit is None:
            return undecided("no one rank, host or link explains every changed piece", _TRY_A_SOAK)
        return blame_wrong_data(culprit, self._hosts)

    def _blame_relay(self, bad: Iterable[tuple[int, int]]) -> Blame:
        """Blame the first rank that had wrong data. `bad` has each wrong piece's origin and holder."""
        pieces: dict[int, set[int]] = defaultdict(set)
        for origin, place in bad:
            pieces[origin].add(place)
        library, form = self._call.library, self._call.form
        step = library.ring_step(form.op, form.size // len(self._members)) if library else None
        firsts = {
            place
            for places in pieces.values()
            for place in places
            if step is None or (place - step) % len(self._members) not in places
        }
        if len(firsts) != 1:
            return undecided("several ranks hold wrong data, and one may have passed them on to the rest", _TRY_A_SOAK)
        (first,) = firsts
        rank, before = self._members[first], self._members[(first - (step or 0)) % len(self._members)]
        source = f"rank {before}, before it in the ring, is right" if step else "the other ranks are right"
        line = f"at fault: {self._hosts.name(rank)} or a link into it, since {source}"
        return self._hosts.blame("receiver", (rank,), f"{self._hosts.lead(rank)} receives wrong data", line)

    def _explain_sum(self) -> GuardFinding:
        wrong = self._wrong_buckets()
        buckets = sorted({bucket for found in wrong.values() for bucket in found})
        details, ranges = self._locate(buckets)
        copies = {place: tuple(known.checksums) for place, known in self._evidence.items()}
        has_right_copy = self._call.form.op == "all_reduce" and 0 < len(wrong) < len(self._members)
        if len(set(copies.values())) == 1 and not has_right_copy:
            is_shared = self._call.form.op == "all_reduce"
            where = "every rank" if is_shared else name_ranks(self._ranks(wrong))
            blame = undecided("the damage went into the sum on its way, so it could be from any rank", _TRY_A_SOAK)
            what = f"the result on {where} is not the sum of the inputs"
            return self._finding("wrong-sum", what, blame, wrong or copies, *details, ranges=ranges)
        if not has_right_copy:
            why = "every rank's result is wrong" if wrong else "no sum shows which of the results is the right one"
            # The majority may be wrong, since a rank passes on the copy that it got.
            alike = [place for place in copies if copies[place] == copies[0]]
            others = name_ranks(self._ranks(copies.keys() - alike))
            what = f"the result on {name_ranks(self._ranks(alike))} is not that on {others}"
            return self._finding("results-differ", what, undecided(why, _TRY_A_SOAK), copies, *details, ranges=ranges)
        what = f"the result is wrong on {name_ranks(self._ranks(wrong))}, and right on the rest"
        blame = self._blame_relay((EVERYONE, place) for place in wrong)
        return self._finding("results-differ", what, blame, wrong, *details, ranges=ranges)

    def _wrong_buckets(self) -> dict[int, list[int]]:
        """For each place whose result is wrong, the buckets that show it."""
        call, answers = self._call, self._evidence.values()
        if call.blocking is None:
            return {}
        blocking = call.blocking
        inputs = _add_up(known.inputs for known in answers)
        bounds = _add_up(known.bounds for known in answers)
        outputs = _add_up(known.outputs for known in answers)

        def judge(result: list[Any]) -> list[int]:
            residuals = list(map(sub, inputs, result))
            return blocking.wrong_buckets(residuals, bounds, len(self._members), call.form.reduction == "avg")[0]

        found: dict[int, list[int]] = defaultdict(list)
        if call.form.op == "all_reduce":
            found |= {place: buckets for place, known in self._evidence.items() if (buckets := judge(known.outputs))}
        else:
            for bucket in judge(outputs):
                for piece in blocking.elements(bucket):
                    found[piece if call.form.root is None else call.form.root].append(bucket)
        return found

    def _locate(self, buckets: list[int]) -> tuple[list[str], Spans]:
        if (blocking := self._call.blocking) is None or not buckets:
            return [], ()
        piece = min(blocking.elements(buckets[0]))
        spans = merge_spans(span for bucket in buckets if (span := blocking.elements(bucket).get(piece)))
        whose = f"rank {self._members[piece]}'s" if len(blocking.lengths) > 1 else "its"
        elements = format_spans(spans[:_SPANS_SHOWN])
        line = f"the damage lies within elements {elements} of {whose} {blocking.lengths[piece]:,}"
        item = blocking.number.dtype.itemsize
        return [line], tuple((start * item, stop * item) for start, stop in spans)

    def _ranks(self, places: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted(self._members[place] for place in places))

    def _finding(
        self, kind: GuardKind, what: str, blame: Blame, places: Collection[int], *details: str, ranges: Spans = ()
    ) -> GuardFinding:
        call = self._call
        sites = distinct(self._evidence[place].site for place in (*places, *self._evidence))
        moment = describe_moment(call.step, call.number)
        where = f"at {some(sites, 2)}"
        if call.is_message and MESSAGE_ROOT in self._evidence:
            where = f"sent at {self._evidence[MESSAGE_ROOT].site} and received at {call.site}"
        lines = [f"{describe_form(call.form)} on {name_ranks(self._members)}, {where}", *details]
        if kind != "buffer-written" and any(known.is_async for known in self._evidence.values()):
            lines.append(
                "the script makes this call asynchronously: a write to its tensors before wait() does the same"
            )
        return guard_finding(
            kind,
            f"wrong data in {call.form.op}",
            f"{what}, {moment}",
            blame,
            *lines,
            op=call.form.op,
            step=call.step or None,
            call=call.number + 1,
            sites=sites,
            ranks=self._ranks(places),
            ranges=ranges,
        )


def _add_up(rows: Iterable[list[Any]]) -> list[Any]:
    return list(map(sum, zip(*rows, strict=True)))


def _differing_bytes(given: PieceEvidence, got: PieceEvidence) -> Spans:
    parts = [part for part, pair in enumerate(zip(given.parts, got.parts, strict=False)) if pair[0] != pair[1]]
    return merge_spans((part * got.part_bytes, min((part + 1) * got.part_bytes, got.size)) for part in parts)
