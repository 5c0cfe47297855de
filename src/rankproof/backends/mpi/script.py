"""A script's lines for mpi4py."""

from rankproof.backends.dialect import CallLines, Dialect, ScriptJob, neighbours, start_by_mpiexec, views
from rankproof.backends.mpi.names import RUN_LAYOUTS, function_name, in_mode, type_name
from rankproof.model import meaning
from rankproof.model.cases import ROOTED_OPS, Case

_MESSAGE = '''
def message(view, pieces=1):
    """A view as one item of a derived datatype for each piece."""
    address, unit, rows, step = MPI.buffer.fromaddress(view.ctypes.data, 0), TYPE, len(view) // pieces, view.strides[0]
    if view.strides == (view.itemsize,) or not rows:
        return [address, rows, TYPE]
    for length, stride in zip(view.shape[:0:-1], view.strides[:0:-1]):
        unit = unit.Create_hvector(length, 1, stride)
    return [address, 1, unit.Create_hvector(rows, 1, step).Create_resized(0, rows * step).Commit()]'''
_PIECES = '''
def pieces(view, counts):
    """A view as one item of a derived datatype for each row."""
    unit, rows, step = TYPE, [count // int(np.prod(view.shape[1:])) for count in counts], view.strides[0]
    for length, stride in zip(view.shape[:0:-1], view.strides[:0:-1]):
        unit = unit.Create_hvector(length, 1, stride)
    unit = TYPE if view.strides == (view.itemsize,) or not view.size else unit.Create_resized(0, step).Commit()
    return [MPI.buffer.fromaddress(view.ctypes.data, 0), {}]'''
_ROWS = {"v": "(rows, None), unit", "w": "(rows, [sum(rows[:each]) * step for each in range(SIZE)]), [unit] * SIZE"}


def _opening(job: ScriptJob) -> str:
    start = start_by_mpiexec(job.ranks, open_mpi=job.library.name == "Open MPI")
    return f"{start}\nfrom mpi4py import MPI\nworld_rank = MPI.COMM_WORLD.rank"


def _call(case: Case, size: int, job: ScriptJob) -> CallLines:
    split = ".Split(MPI.UNDEFINED if rank is None else 0, rank or 0)" if case.group else ""
    setup = f"comm, TYPE = MPI.COMM_WORLD{split}, MPI.{type_name(case)}"
    if case.mode == "persistent":
        setup += "\nkept = []"
    calls = _calls(case, size)
    if "message(" in calls[0]:
        setup += f"\n{_MESSAGE}"
    if "pieces(" in calls[0]:
        setup += f"\n{_PIECES.format(_ROWS.get(case.api))}"
    lines = [views(shares=case.in_place)]
    if case.op == "send_recv":
        lines.append(neighbours(case))
    if case.mode == "blocking":
        if len(calls) == 2:
            calls = [f"for step in [lambda: {calls[0]}, lambda: {calls[1]}][:: 1 if rank < to else -1]:", "    step()"]
        return CallLines(lines + calls, [], setup, shares=case.in_place)
    started = f"[{', '.join(calls)}]"
    if case.mode == "persistent":
        buffers = "source" if case.in_place else "source, target"
        lines += [
            f"kept[:] = kept or [{started}, {buffers}]  # The first call's request and buffers serve all.",
            f"for old, new in zip(kept[1:], [{buffers}]):",
            "    old[:] = new",
            f"pending, {buffers} = kept",
            "MPI.Prequest.Startall(pending)",
        ]
    else:
        lines.append(f"pending = {started}")
    if case.mode == "polled":
        finish = ["while not MPI.Request.Testall(pending):", "    os.sched_yield()"]
    else:
        finish = ["MPI.Request.Waitall(pending)"] * (2 if case.mode == "waited-twice" else 1)
    teardown = "for request in kept[0] if kept else []:\n    request.Free()" if case.mode == "persistent" else ""
    return CallLines(lines, finish, setup, teardown=teardown, shares=case.in_place)


def _calls(case: Case, size: int) -> list[str]:
    derived = not case.layouts <= RUN_LAYOUTS or case.api == "w"

    def message(view: str, counts: str | None) -> str:
        if counts is not None and case.api in _ROWS:
            return f"pieces({view}, {counts})" if derived else f"[{view}, ({counts}, None), TYPE]"
        if derived:
            return f"message({view}{'' if counts is None else ', SIZE'})"
        return f"[{view}, TYPE]"

    def counts(sender: str, receiver: str) -> str:
        return f"[COUNTS[{sender}][{receiver}] for other in range(SIZE)]" if case.uneven else "[COUNT] * SIZE"

    cuts, joins = meaning.send_counts(case, size, case.root), meaning.receive_counts(case, size, case.root)
    function, root, y = f"comm.{function_name(case)}", case.root, "x" if case.in_place else "y"
    source = message("x", counts("rank", "other") if cuts and case.op != "reduce_scatter" else None)
    target = message(y, counts("other", "rank") if joins else None)
    if case.op == "send_recv":
        if case.api != "plain":
            return [f"{function}({source}, to)", f"comm.{in_mode('Recv', case.mode)}({target}, origin, 0)"]
        return [f"{function}({source}, to, 0, {'' if case.in_place else f'{target}, '}origin, 0)"]
    rest = [counts("rank", "other")] if case.op == "reduce_scatter" and case.api == "v" else []
    rest += [f"MPI.{case.reduce.upper()}"] if case.reduce else []
    if case.op in ROOTED_OPS:
        rest.append(str(root))
    if case.op == "broadcast":
        buffers = [f"{source} if rank == {root} else {target}"]
    elif case.op in ROOTED_OPS:
        at_root = [source, target]
        at_root[case.op == "scatter"] = "MPI.IN_PLACE" if case.in_place else at_root[case.op == "scatter"]
        elsewhere = ["None", target] if case.op == "scatter" else [source, "None"]
        buffers = [a if a == b else f"{a} if rank == {root} else {b}" for a, b in zip(at_root, elsewhere, strict=True)]
    else:
        buffers = ["MPI.IN_PLACE" if case.in_place else source, target]
    return [f"{function}({', '.join(buffers + rest)})"]


DIALECT = Dialect(_opening, _call, "MPI.COMM_WORLD.Barrier()\n")
