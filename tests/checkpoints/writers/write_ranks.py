"""Writes sets of per-rank files: `torchrun --standalone --nproc-per-node 4 write_ranks.py FOLDER`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

dist.init_process_group("gloo")
rank, root = dist.get_rank(), Path(sys.argv[1])
torch.manual_seed(0)
full = {"rows": torch.randn(5, 6), "both": torch.randn(7, 5), "twice": torch.randn(10, 3), "plain": torch.randn(3)}
mesh = init_device_mesh("cpu", (2, 2))
placements = {"rows": [Replicate(), Shard(0)], "both": [Shard(0), Shard(1)], "twice": [Shard(0), Shard(0)]}
dtensors = {name: distribute_tensor(full[name], mesh, placed) for name, placed in placements.items()}

wide = torch.randn(8, 3)
place = sharded_tensor.ShardMetadata([2 * rank, 0], [2, 3], f"rank:{rank}/cpu")
local = sharded_tensor.Shard(wide[2 * rank : 2 * rank + 2].clone(), place)
sharded = {"wide": sharded_tensor.init_from_local_shards([local], 8, 3)}

for name, state, truth in (
    ("dtensor", dtensors | {"plain": full["plain"]}, full),
    ("sharded", sharded, {"wide": wide}),
):
    (root / f"ranks_{name}").mkdir(exist_ok=True)
    torch.save(state, root / f"ranks_{name}" / f"model_rank_{rank}.pt")
    if rank == 0:
        save_file(truth, root / f"ranks_{name}.truth.safetensors")
dist.destroy_process_group()
