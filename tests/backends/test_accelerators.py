"""What JAX and MLX are told about accelerators, seen from processes that have none."""

import os
import subprocess
import sys

import pytest

JAX_JOINS = """
import os, jax
from rankproof.backends.jax.job import join_job
jax.distributed.initialize = lambda address, **settings: print(settings.get("local_device_ids"))
for variables in {cases}:
    os.environ.update(variables)
    join_job(60)
    [os.environ.pop(name) for name in variables]
"""


def test_each_jax_rank_of_a_host_takes_its_own_gpu():
    cases = {
        "[3]": {"LOCAL_RANK": "3"},
        "[0]": {"LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "3"},
        "[1]": {"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "4,5"},
        "None": {"LOCAL_RANK": "3", "JAX_LOCAL_DEVICE_IDS": "0,1"},
    }
    program = JAX_JOINS.format(cases=list(cases.values()))
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=os.environ)
    assert ran.stdout.splitlines() == list(cases), ran


@pytest.mark.on_ranks(2, backend="mlx-ring")
def test_an_mlx_input_is_still_being_made_on_the_default_devices_stream_when_the_call_is_made(this_rank, monkeypatch):
    import io

    import mlx.core as mx

    import rankproof

    def graph_of(array):
        mx.export_to_dot(text := io.StringIO(), array)
        return text.getvalue()

    mx.set_default_stream(default := mx.new_stream(mx.default_device()))
    streams, graphs = [], []
    produce, all_sum = mx.bitwise_xor, mx.distributed.all_sum
    monkeypatch.setattr(
        mx, "bitwise_xor", lambda *args, stream: streams.append(stream) or produce(*args, stream=stream)
    )
    monkeypatch.setattr(mx.distributed, "all_sum", lambda x, **how: graphs.append(graph_of(x)) or all_sum(x, **how))
    assert rankproof.preflight().roster["inputs from"] == {"cpu": ((0, 2),)}
    assert streams and all(stream == default for stream in streams)
    assert graphs and all("BitwiseXor" in graph for graph in graphs)
