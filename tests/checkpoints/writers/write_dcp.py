"""Writes the DCP samples: `torchrun --nproc-per-node 6 write_dcp.py FOLDER`. Needs torch and zstandard."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

out = Path(sys.argv[1])
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 3))
torch.manual_seed(0)
sharded = {
    "grid": (torch.randn(7, 11), [Shard(0), Shard(1)]),
    "hsdp": (torch.randn(13, 3).bfloat16(), [Replicate(), Shard(0)]),
    "cube": (torch.randn(3, 5, 7).half(), [Shard(2), Shard(1)]),
    "few": (torch.randint(-9, 9, (2, 3)), [Shard(0), Shard(0)]),
}
whole = {
    "turned": torch.randn(4, 6).double().T,
    "mask": torch.rand(9) > 0.5,
    "eight": torch.randn(10).to(torch.float8_e4m3fn),
    "scalar": torch.tensor(3.5),
    "nothing": torch.zeros(0, 4),
    "zeros": torch.zeros(300),
}
tensors = {name: distribute_tensor(full, mesh, places) for name, (full, places) in sharded.items()} | whole
truth = {name: full for name, (full, _) in sharded.items()} | whole
plain = tensors | {"turned": whole["turned"].contiguous()}
extras = {"epoch": 3, "sampler": {"order": "shuffled"}}


def save(name, state, writer=dcp.FileSystemWriter, use_collectives=True, **options):
    dcp.save(state, storage_writer=writer(str(out / name), **options), use_collectives=use_collectives)
    if dist.get_rank() == 0:
        save_file({key: value.contiguous() for key, value in truth.items()}, out / f"{name}.truth.safetensors")


save("dcp_six", tensors | extras, thread_count=2)
save("dcp_six_rank_local", tensors | extras, use_collectives=False)
save("dcp_six_zstd", tensors | extras, _extensions=[ZStandard()])
save("dcp_six_safetensors", plain | extras, serialization_format=SerializationFormat.SAFETENSORS)
files = {name: 1 + place % 2 for place, name in enumerate(plain)}
save("dcp_hf_six", plain, dcp.HuggingFaceStorageWriter, save_distributed=True, fqn_to_index_mapping=files)
torch.serialization.set_crc32_options(False)
save("dcp_six_without_crcs", tensors | extras)
truth = {name: truth[name] for name in ("grid", "hsdp", "cube")}  # Consolidation takes only floats.
floats = {name: plain[name] for name in truth}
save("dcp_hf_consolidated", floats, dcp.HuggingFaceStorageWriter, save_distributed=True, enable_consolidation=True)
dist.destroy_process_group()
