"""Writes the sample from torch 2.4: `torchrun --nproc-per-node 3 write_dcp_old.py FOLDER`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed._tensor import Shard, distribute_tensor
from torch.distributed.device_mesh import init_device_mesh

out = Path(sys.argv[1])
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (3,))
torch.manual_seed(0)
truth = {
    "rows": torch.randn(2, 5),
    "columns": torch.randn(4, 7),
    "half": torch.randn(9).bfloat16(),
    "n": torch.tensor(3),
}
state = truth | {
    name: distribute_tensor(truth[name], mesh, [Shard(axis)]) for axis, name in enumerate(("rows", "columns"))
}
dcp.save(state | {"epoch": 3}, checkpoint_id=out / "dcp_torch_2_4")
if dist.get_rank() == 0:
    save_file(truth, out / "dcp_torch_2_4.truth.safetensors")
dist.destroy_process_group()
