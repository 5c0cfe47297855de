"""Puts a script together: the framework's lines, around a check that is the same for every framework."""

import re
from collections.abc import Iterator

from rankproof.backends.dialect import CallLines, Dialect, ScriptJob, carrier
from rankproof.collectives.evidence import Trial
from rankproof.collectives.scripts import data
from rankproof.collectives.tokens import Replay
from rankproof.model import meaning
from rankproof.model.cases import ONE_WAY_API, PATTERN_VALUES, Case
from rankproof.model.layout import place
from rankproof.model.sweep import Library
from rankproof.units import MIB

_FENCE = 1024
_MODULES = ("faulthandler", "json", "os", "shutil", "socket", "subprocess", "sys", "tempfile")
_CHECKS = f'''\
def memory(values, view):
    """The values, laid out by `view` among cells that must not change."""
    cells = np.full(3 * len(values) + {3 * _FENCE}, FILLER, DTYPE)
    view(cells, len(values)).flat = values
    return cells

def compare(name, got, right, start={_FENCE}):
    if len(at := np.flatnonzero(got != right)[:4]):
        got, right = got[at].tolist(), right[at].tolist()
        print(f"rank {{world_rank}}: {{name}} cells {{at - start}} hold {{got}}, not {{right}}", flush=True)
        os._exit(1)'''


def can_be_written(case: Case, dialect: Dialect) -> bool:
    """Whether a script can do what this case does. It prepares each call's data between calls, so it has no bursts."""
    return case.pace == "steady" and case.values not in PATTERN_VALUES and case.api not in (*dialect.lacks, ONE_WAY_API)


def write_script(heading: str, replay: Replay, library: Library, dialect: Dialect, planted: data.Planted) -> str:
    """The whole program. `planted` belongs to the last trial."""
    job = ScriptJob(replay.backend, replay.ranks, replay.settings.get("device"), library)
    forced = {name: value for name, value in replay.settings.items() if name != "device"}
    seconds = 30 + max(trial.case.size for trial in replay.trials) * replay.ranks // (16 * MIB)
    parts = [
        f"os.environ.update({forced!r})" if forced else "",
        dialect.opening(job),
        f"TIMEOUT = {seconds}",
        _CHECKS,
        *(part for trial in replay.trials[:-1] for part in _section(trial, job, dialect, {})),
        *_section(replay.trials[-1], job, dialect, planted),
        dialect.closing + 'print(f"rank {world_rank}: right")',
    ]
    body = "\n\n".join(filter(None, parts))
    imports = ", ".join(name for name in _MODULES if re.search(rf"\b{name}\.", body))
    comment = "".join(f"# {line}".rstrip() + "\n" for line in heading.splitlines())
    return f"{comment}import {imports}\nimport numpy as np\n\n{body}\n"


def _section(trial: Trial, job: ScriptJob, dialect: Dialect, planted: data.Planted) -> Iterator[str]:
    case = trial.case
    size = case.group_size(job.ranks)
    call = dialect.call(case, size, job)
    check = "\n    ".join(["def check(call):", *_check(case, size, call)])
    filler = "world_rank % 2" if case.dtype == "bool" else "16 << world_rank % 3"
    lines = [f'DTYPE, SIZE, FILLER = "{carrier(case)}", {size}, {filler}', data.write_counts(case, size)]
    if "NOTHING" in check:
        lines.append("NOTHING = np.zeros(0, DTYPE)")
    if case.group is None:
        lines.append("rank = world_rank")
    else:
        lines += [f"GROUP = {list(case.group)}", "rank = GROUP.index(world_rank) if world_rank in GROUP else None"]
    lines.append(f"input_view = {_view(case, case.input_layout)}")
    if "output_view" in check:
        lines.append(f"output_view = {_view(case, case.output_layout)}")
    if call.shares and case.op in ("broadcast", "scatter") and len(case.layouts) > 1:
        lines.append(f"input_view = input_view if rank == {case.root} else {_view(case, case.output_layout)}")
    yield "\n".join([*lines, *filter(None, [call.setup])])
    yield data.write_piece(case, size, planted)
    yield check
    yield "\n    ".join(_loop(trial, call)) + "\nfaulthandler.cancel_dump_traceback_later()"
    yield call.teardown


def _view(case: Case, layout: str) -> str:
    """A function that picks a layout's elements, in words that numpy, torch and MLX all understand."""
    placement = place(layout, case.count, case.count, case.itemsize)
    start, row = _FENCE + placement.offset, placement.shape[1:]
    if layout == "column":
        return f"lambda cells, n: cells[{_FENCE} : {_FENCE} + 3 * n].reshape(n, 3)[:, 1]"
    if layout == "strided":
        return f"lambda cells, n: cells[{start} : {start} + 2 * n : 2]"
    run = f"lambda cells, n: cells[{start} : {start} + n]"
    if layout == "transposed":
        return f"{run}.reshape({row[0]}, n // {row[0]}).T"
    return f"{run}.reshape(n // {row[0] * row[1]}, {row[0]}, {row[1]})" if row else run


def _check(case: Case, size: int, call: CallLines) -> Iterator[str]:
    yield f"mine = {data.write_input(case, size)}"
    yield f"right = {data.write_output(case, size)}"
    if call.shares:
        yield from _share(case, size)
    yield "sent, received = len(mine), len(right)"
    if call.shares or call.returns:
        yield "source = memory(mine, input_view)"
    else:
        yield "source, target = memory(mine, input_view), memory(np.full_like(right, 7), output_view)"
    yield from call.start
    if case.depth > 1:
        yield "pending = yield pending"
    yield from call.finish
    checks = [] if case.in_place else ['compare("input", source, memory(mine, input_view))']
    if call.shares:
        if case.op in ("reduce", "reduce_scatter"):
            rest = "input_view(source, sent).flat[received:]"
            yield f"right = np.concatenate([right, {rest}])  # The rest is unspecified."
        checks = ['compare("buffer", source, memory(right, input_view))']
    elif call.returns:
        yield 'assert result.size == received, f"{result.size} elements came back, not {received}"'
        checks.insert(0, 'compare("output", result.ravel(), right, 0)')
    else:
        checks.insert(0, 'compare("output", target, memory(right, output_view))')
    yield from checks
    if case.depth > 1:
        yield "yield"


def _share(case: Case, size: int) -> Iterator[str]:
    """Makes `mine` and `right` what the one buffer holds before the call and after it."""
    if case.op in ("broadcast", "scatter"):
        yield f"mine, right = (mine, mine) if rank == {case.root} else (np.full_like(right, 7), right)"
    elif case.op != "all_to_all" and meaning.receive_counts(case, size, case.root):
        yield "at = sum(len(piece(other, rank, call)) for other in range(rank))"
        joined = "np.concatenate([np.full_like(right[:at], 7), mine, np.full_like(right[at + len(mine) :], 7)])"
        if case.op == "gather":
            yield f"mine, right = ({joined}, right) if rank == {case.root} else (mine, mine)"
        else:
            yield f"mine = {joined}"


def _loop(trial: Trial, call: CallLines) -> Iterator[str]:
    depth = trial.case.depth
    yield f"for call in range({trial.calls}{'' if trial.case.group is None else ' if rank is not None else 0'}):"
    yield "faulthandler.dump_traceback_later(TIMEOUT, exit=True)  # A hang exits with 1."
    if depth == 1:
        yield "check(call)"
        return
    yield f"checks = [check({depth} * call + each) for each in range({depth})]"
    yield "started = [next(each) for each in checks]"
    yield from filter(None, [call.between])
    yield "for each, pending in zip(checks[::-1], started[::-1]):"
    yield "    each.send(pending)"
