"""A script's lines for torch.distributed."""

from math import prod

from rankproof.backends.dialect import CallLines, Dialect, ScriptJob, carrier, neighbours, start_each, views
from rankproof.backends.torch.capabilities import REDUCTIONS, first_in_manager
from rankproof.model.cases import ROOTED_OPS, Case
from rankproof.model.layout import place

_FORMERLY = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}


def _on_gpu(job: ScriptJob) -> bool:
    return job.backend == "nccl" or job.device == "cuda"


def _opening(job: ScriptJob) -> str:
    prepare = [
        'folder, loopback = tempfile.TemporaryDirectory(), "lo0" if sys.platform == "darwin" else "lo"',
        f'os.environ.update(STORE=f"file://{{folder.name}}/store", {job.backend.upper()}_SOCKET_IFNAME=loopback)',
    ]
    lines = [
        start_each("RANK", job.ranks, prepare, 'os.environ | {"RANK": str(rank)}'),
        "import torch, torch.distributed as dist",
        'world_rank = int(os.environ["RANK"])',
        *(["torch.cuda.set_device(world_rank % torch.cuda.device_count())"] if _on_gpu(job) else []),
        f'dist.init_process_group("{job.backend}", os.getenv("STORE"), rank=world_rank, world_size={job.ranks})',
    ]
    return "\n".join(lines)


def _call(case: Case, size: int, job: ScriptJob) -> CallLines:
    returns = case.api == "functional"
    shares = case.in_place or (case.op in ("all_reduce", "reduce", "broadcast") and not returns)
    order = "" if case.group is None or list(case.group) == sorted(case.group) else ", sort_ranks=False"
    setup = f"group = {'dist.group.WORLD' if case.group is None else f'dist.new_group(GROUP{order})'}"
    names = ["source"] if shares or returns else ["source", "target"]
    there = back = ""
    if _on_gpu(job) or carrier(case) != case.dtype:
        there = f'.to("{"cuda" if _on_gpu(job) else "cpu"}", torch.{case.dtype})'
        back = f'.to("cpu", torch.{carrier(case)})'
    start = [f"{', '.join(names)} = {', '.join(f'torch.from_numpy({name}){there}' for name in names)}"]
    start.append(views(shares=shares or returns))
    finish = [f"{', '.join(names)} = {', '.join(f'{name}{back}.numpy()' for name in names)}"]
    waits = 2 if case.mode == "waited-twice" else 1
    if returns:
        setup += "\nimport torch._dynamo, torch.distributed._functional_collectives as functional"
        start += _functional(case)
        finish = ["result = pending.wait()" + f"{back}.numpy()"] * waits + finish
    elif case.op == "send_recv":
        start += _send_recv(case)
        if case.mode != "blocking" or case.api == "batch":
            finish = ["[work.wait() for work in pending]"] * waits + finish
    else:
        start += _collective(case, shares)
        if case.mode != "blocking":
            finish = ["pending.wait()"] * waits + finish
    return CallLines(start, finish, setup, shares=shares, returns=returns)


def _collective(case: Case, shares: bool) -> list[str]:
    lines = []
    rows = [place(layout, case.count, case.count, 1).shape[1:] for layout in (case.input_layout, case.output_layout)]
    if case.in_place:
        lines.append(f"x, y = {'x[at : at + COUNTS[rank][rank]]' if case.uneven else 'x.tensor_split(SIZE)[rank]'}, x")
    elif not shares and rows[0] != rows[1]:
        row = max(rows, key=lambda row: (len(row) == 1, len(row)))
        name, count = ("y", "received") if row == rows[0] else ("x", "sent")
        lines.append(f"{name} = {name}.view({count} // {prod(row)}, {', '.join(map(str, row))})")
    xs, ys = "list(x.tensor_split(SIZE))", "list(y.tensor_split(SIZE))"
    if case.uneven:
        xs, ys = "list(x.split(COUNTS[rank]))", "list(y.split([each[rank] for each in COUNTS]))"
    function, is_managed = f"dist.{case.op}", case.api in ("manager", "mixed-manager")
    if case.api == "coalesced":
        function, arguments = "dist.all_reduce_coalesced", "list(x.tensor_split(2))"
    elif case.api == "single" or (is_managed and case.op != "all_reduce"):
        function, arguments = (
            f"{function}_single",
            "y, x, [each[rank] for each in COUNTS], COUNTS[rank]" if case.uneven else "y, x",
        )
        if case.op in _FORMERLY:
            lines.append(f'collective = getattr(dist, "{case.op}_single", None) or dist.{_FORMERLY[case.op]}')
            function = "collective"
    else:
        arguments = {
            "all_gather": f"{ys}, x",
            "reduce_scatter": f"y, {xs}",
            "gather": f"x, {ys} if rank == {case.root} else None",
            "scatter": f"y, {xs} if rank == {case.root} else None",
            "all_to_all": f"{ys}, {xs}",
        }.get(case.op, "x")
    if case.op in ROOTED_OPS:
        arguments += f", {case.world_rank(case.root)}"
    arguments += f", dist.ReduceOp.{_reduction(case).upper()}" if case.reduce else ""
    if is_managed:
        return [*lines, *_managed(case, function, arguments)]
    if case.mode == "blocking":
        return [*lines, f"{function}({arguments}, group=group)"]
    return [*lines, f"pending = {function}({arguments}, group=group, async_op=True)"]


def _managed(case: Case, function: str, arguments: str) -> list[str]:
    piece, whole = "x.new_zeros(1)", "x.new_zeros(SIZE)"
    first = {"all_reduce": piece, "all_gather": f"{whole}, {piece}", "reduce_scatter": f"{piece}, {whole}"}[case.op]
    if case.reduce:
        first += f", dist.ReduceOp.{REDUCTIONS[first_in_manager(case)]}"
    return [
        f"with dist._coalescing_manager(group, async_ops={case.mode != 'blocking'}) as pending:",
        f"    {function}({first}, group=group)",
        f"    {function}({arguments}, group=group)",
    ]


def _functional(case: Case) -> list[str]:
    reduction = f'"{_reduction(case)}", ' if case.reduce else ""
    if case.op == "all_reduce":
        return [f"pending = functional.all_reduce(x, {reduction}group)"]
    if case.op == "broadcast":
        return [
            f"x = x if rank == {case.root} else torch.zeros(COUNT, dtype=x.dtype, device=x.device)",
            f"pending = functional.broadcast(x, {case.root}, group)",
        ]
    if case.op == "all_to_all":
        splits = "[each[rank] for each in COUNTS], COUNTS[rank]" if case.uneven else "None, None"
        return [f"pending = functional.all_to_all_single(x, {splits}, group)"]
    return [
        f'collective = getattr(functional, "{case.op}_single", None) or functional.{case.op}_tensor',
        f"pending = collective(x, {reduction}0, group)",
    ]


def _send_recv(case: Case) -> list[str]:
    to, origin = ("to", "origin") if case.group is None else ("GROUP[to]", "GROUP[origin]")
    if case.api == "batch":
        batch = f"dist.P2POp(dist.isend, x, {to}, group), dist.P2POp(dist.irecv, y, {origin}, group)"
        return [neighbours(case), f"pending = dist.batch_isend_irecv([{batch}])"]
    if case.mode != "blocking":
        return [neighbours(case), f"pending = [dist.isend(x, {to}, group), dist.irecv(y, {origin}, group)]"]
    return [
        neighbours(case),
        f"for step, tensor, peer in [(dist.send, x, {to}), (dist.recv, y, {origin})][:: 1 if rank < to else -1]:",
        "    step(tensor, peer, group)",
    ]


def _reduction(case: Case) -> str:
    return "product" if case.reduce == "prod" else case.reduce or ""


DIALECT = Dialect(_opening, _call, "dist.barrier()\ndist.destroy_process_group()\n", lacks=("sparse", "object"))
