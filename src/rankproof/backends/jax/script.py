"""A script's lines for JAX."""

from rankproof.backends.dialect import CallLines, Dialect, ScriptJob, carrier, start_each
from rankproof.model.cases import Case

_ALL_REDUCE = {"sum": "psum", "max": "pmax", "min": "pmin", "avg": "pmean"}


def _opening(job: ScriptJob) -> str:
    prepare = [
        'with socket.create_server(("127.0.0.1", 0)) as server:',
        '    address = f"127.0.0.1:{server.getsockname()[1]}"',
        "os.environ.update(JAX_COORDINATOR_ADDRESS=address, JAX_COORDINATOR_BIND_ADDRESS=address)",
    ]
    lines = [
        start_each("RANK", job.ranks, prepare, 'os.environ | {"RANK": str(rank)}'),
        "import jax",
        'world_rank = int(os.environ["RANK"])',
        'jax.config.update("jax_enable_x64", True)',
        *(['jax.config.update("jax_platforms", "cpu")'] if job.library.name.endswith("cpu") else []),
        f'jax.distributed.initialize(None, {job.ranks}, world_rank, cluster_detection_method="deactivate")',
    ]
    return "\n".join(lines)


def _call(case: Case, size: int, job: ScriptJob) -> CallLines:
    turned, together = case.input_layout == "transposed", case.mode == "lazy-batch"
    donate = f", donate_argnums={tuple(range(case.in_flight if together else 1))}" * case.in_place
    setup = [
        f"devices = [jax.local_devices(each)[0] for each in {'range(SIZE)' if case.group is None else 'GROUP'}]",
        'mesh, spec = jax.sharding.Mesh(np.array(devices), ("ranks",)), jax.sharding.PartitionSpec("ranks")',
        f"collective = lambda x: {_collective(case)}",
        f"each_rank = lambda *blocks: [collective(block[0]{'.T' * turned})[None] for block in blocks]",
        "mapped = jax.shard_map(each_rank, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)",
        f"program = jax.jit(mapped{donate})",
    ]
    narrow = "" if carrier(case) == case.dtype else f".astype(jax.numpy.{case.dtype})"
    start = [
        f"x = jax.device_put(input_view(source, sent){'.T' * turned}[None]{narrow}, devices[rank])",
        "x = jax.make_array_from_single_device_arrays((SIZE, *x.shape[1:]), jax.NamedSharding(mesh, spec), [x])",
        "pending = x" if together else "pending = program(x)[0]",
    ]
    finish = ["result = np.asarray(pending.addressable_data(0)).astype(DTYPE)"]
    if not case.in_place:
        finish.append(f"input_view(source, sent){'.T' * turned}[...] = np.asarray(x.addressable_data(0))[0]")
    return CallLines(start, finish, "\n".join(setup), "started = program(*started)" * together, returns=True)


def _collective(case: Case) -> str:
    tiled = case.api == "plain"
    pieces = "x" if tiled else "x.reshape(SIZE, len(x) // SIZE, *x.shape[1:])"
    return {
        "all_reduce": f'jax.lax.{_ALL_REDUCE.get(case.reduce or "")}(x, "ranks")',
        "all_gather": f'jax.lax.all_gather(x, "ranks", tiled={tiled})',
        "reduce_scatter": f'jax.lax.psum_scatter({pieces}, "ranks", tiled={tiled})',
        "all_to_all": f'jax.lax.all_to_all({pieces}, "ranks", 0, 0, tiled={tiled}).reshape(x.shape)',
        "send_recv": f'jax.lax.ppermute(x, "ranks", [(each, (each + {case.root + 1}) % SIZE) for each in range(SIZE)])',
    }[case.op]


DIALECT = Dialect(_opening, _call, "jax.distributed.shutdown()\n")
