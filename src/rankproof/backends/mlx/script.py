"""A script's lines for mlx.distributed."""

from rankproof.backends.dialect import CallLines, Dialect, ScriptJob, carrier, neighbours, start_by_mpiexec, start_each
from rankproof.model.cases import Case


def _opening(job: ScriptJob) -> str:
    transport = job.backend.removeprefix("mlx-")
    if transport == "mpi":
        name = 'os.path.join(os.path.dirname(mpiexec), "..", "lib", "libmpi.so.40")'
        prepare = (f"if os.path.exists(library := {name}):", '    os.environ.setdefault("MLX_MPI_LIBNAME", library)')
        start = start_by_mpiexec(job.ranks, open_mpi=True, prepare=prepare)
    elif transport == "ring":
        lines = [
            f'servers = [socket.create_server(("127.0.0.1", 0)) for _ in range({job.ranks})]',
            'hosts = tempfile.NamedTemporaryFile("w", buffering=1)',
            'print(json.dumps([[f"127.0.0.1:{each.getsockname()[1]}"] for each in servers]), file=hosts)',
            "for each in servers:",
            "    each.close()",
        ]
        environ = 'os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": hosts.name}'
        start = start_each("MLX_RANK", job.ranks, lines, environ)
    else:
        start = (
            f"# Start it with `mlx.launch --backend {transport} --hostfile FILE -- env /path/to/python THIS_FILE`,\n"
            "# and read what the ranks print: mlx.launch exits with 0 whatever they do."
        )
    return (
        f"{start}\nimport mlx.core as mx\n"
        "producer = mx.default_stream(mx.default_device())  # On a Mac, inputs come from the GPU as a real job's do.\n"
        "mx.set_default_device(mx.cpu)\n"
        f'world = mx.distributed.init(strict=True, backend="{transport.removesuffix("-ring")}")\n'
        "world_rank = world.rank()"
    )


def _call(case: Case, size: int, job: ScriptJob) -> CallLines:
    splits = case.group is not None and job.backend == "mlx-mpi"
    setup = f"group = {'world.split(int(rank is not None), rank or 0)' if splits else 'world'}"
    keywords = "group=group"
    if case.mode == "own-stream":
        setup, keywords = f"{setup}\nstream = mx.new_stream(mx.cpu)", f"{keywords}, stream=stream"
    dtype = _dtype(case.dtype)
    back = "" if carrier(case) == case.dtype else f".astype({_dtype(carrier(case))})"
    evaluate = "mx.async_eval({0}), mx.eval({0})" if case.mode == "non-blocking" else "mx.eval({0})"
    start = [
        f"bits = mx.view(mx.array(source, {dtype}), mx.uint{8 * case.itemsize})",
        f"source = mx.view(mx.bitwise_xor(bits, 0, stream=producer), {dtype})",
    ]
    x = "input_view(source, sent)"
    if case.op == "send_recv":
        to, origin = ("GROUP[to]", "GROUP[origin]") if case.group and not splits else ("to", "origin")
        start += [
            neighbours(case),
            f"outgoing = mx.distributed.send({x}, {to}, {keywords})",
            f"pending = mx.distributed.recv_like({x}, {origin}, {keywords})",
            "for step in [outgoing, pending][:: 1 if rank < to else -1]:",
            f"    {evaluate.format('step')}",
        ]
    else:
        name = {"all_gather": "all_gather", "reduce_scatter": "sum_scatter"}.get(case.op, f"all_{case.reduce}")
        setup += f"\ncollective = lambda x: mx.distributed.{name}(x, {keywords})"
        transformed = {
            "compile": "mx.compile(collective)(x)",
            "vmap": "mx.vmap(collective)(mx.stack([mx.zeros_like(x), x]))[1]",
            "jvp": "mx.jvp(collective, [mx.zeros_like(x)], [x])[1][0]",
        }
        start += [f"x = {x}", f"pending = {transformed.get(case.api, 'collective(x)')}"]
        if case.in_place:
            start.append("del x, source  # Nothing else refers to the input, so MLX reuses it.")
        if case.in_flight == 1:
            start.append(evaluate.format("pending"))
    finish = [f"result = np.array(pending{back})"]
    if not case.in_place:
        finish.append(f"source = np.array(source{back})")
    return CallLines(start, finish, setup, "mx.eval(started)", returns=True)


def _dtype(name: str) -> str:
    return "mx.bool_" if name == "bool" else f"mx.{name}"


DIALECT = Dialect(_opening, _call)
