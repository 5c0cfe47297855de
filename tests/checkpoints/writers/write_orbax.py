"""Writes the Orbax samples: `python write_orbax.py FOLDER`. Needs orbax-checkpoint."""

import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import save_file

jax.config.update("jax_num_cpu_devices", 6)
out = Path(sys.argv[1]).absolute()
mesh = Mesh(np.array(jax.devices()).reshape(2, 3), ("a", "b"))
random = np.random.default_rng(0)
truth = {
    "params.dense.kernel": random.normal(size=(10, 9)).astype(np.float32),
    "params.dense.bias": np.zeros(6, np.float32),
    "layers.0": random.normal(size=(4, 3, 5)).astype(ml_dtypes.bfloat16),
    "layers.1": random.integers(9, size=7).astype(np.int16),
    "mask": random.random(5) > 0.5,
    "step": np.array(7),
}


def spread(name, *axes):
    return jax.device_put(truth[name], NamedSharding(mesh, PartitionSpec(*axes)))


tree = {
    "params": {"dense": {"kernel": spread("params.dense.kernel", "a", "b"), "bias": spread("params.dense.bias", "b")}},
    "layers": [spread("layers.0", "a", "b"), truth["layers.1"]],
    "mask": truth["mask"],
    "step": 7,
    "unused": None,
    "empty": {},
}
for name, ocdbt, zarr3 in (("orbax_zarr3", False, True), ("orbax_ocdbt_zarr3", True, True)):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
    ocp.Checkpointer(handler).save(out / name, tree | {"run": "first"})
    save_file(truth, out / f"{name}.truth.safetensors")
with ocp.CheckpointManager(out / "orbax_manager") as manager:
    manager.save(7, args=ocp.args.Composite(state=ocp.args.StandardSave(tree), data=ocp.args.JsonSave({"epoch": 1})))
save_file(truth, out / "orbax_manager.truth.safetensors")
