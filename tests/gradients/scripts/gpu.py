"""A script that is written for GPUs. Its arguments are switches: see test_stand_in.py."""

import copy
import io
import os
import pickle
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SWITCHES = set(sys.argv[1:])
RANK, WORLD = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])


def has_gpus(count):
    found = torch.cuda.is_available()
    return found and torch.cuda.device_count() >= count


def name_devices():
    for device in ("cuda", f"cuda:{RANK}", RANK, torch.device("cuda", RANK), torch.device(RANK)):
        ones = torch.ones(2, device=device)
        made = [ones.to(device), ones.to(device=device), ones.cuda(device), ones.new_zeros(2, device=device)]
        made += [torch.rand_like(ones, device=device), nn.Linear(2, 2, device=device).to(device).weight]
        made.append(torch.rand(2, generator=torch.Generator(device=device), pin_memory=True).pin_memory())
        assert all(tensor.is_cuda for tensor in made)
        with torch.cuda.device(device):
            torch.cuda.synchronize(device)
    with torch.device("cuda"):
        torch.ones(2)
    torch.set_default_device("cuda")
    saved = io.BytesIO()
    torch.save(torch.ones(2), saved)
    torch.set_default_device(None)
    torch.load(io.BytesIO(saved.getvalue()), map_location=f"cuda:{RANK}")


def use_runtime():
    stream, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event()
    start.record()
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("copy"):
        torch.ones(2).cuda(non_blocking=True).record_stream(stream)
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())
    assert start.elapsed_time(end) >= torch.cuda.max_memory_allocated() == 0
    assert torch.cuda.get_device_properties(RANK).total_memory > 0
    assert (torch.cuda.current_device(), torch.cuda.device_count()) == (RANK, WORLD)


def use_nccl():
    dist.barrier(device_ids=[RANK])
    stacked = torch.empty(WORLD, 2, device="cuda")
    dist.all_gather_into_tensor(stacked, torch.full((2,), float(RANK)), group=dist.new_group(backend="nccl"))
    assert stacked[:, 0].tolist() == list(range(WORLD))
    dist.all_reduce(stacked, group=init_device_mesh("cuda", (WORLD,)).get_group())


def shifted(inputs: torch.Tensor) -> torch.Tensor:
    return inputs.to(inputs.device) + torch.ones(2, device=inputs.device) + torch.zeros_like(inputs)


def shifted_on_gpu(inputs):
    with torch.autocast("cuda"):
        return (inputs.to("cuda") + torch.ones(2, device="cuda").cuda()) @ torch.eye(2, device=torch.device("cuda"))


def check_torch_is_intact():
    device = torch.device("cuda", RANK)
    assert isinstance(device, torch.device | None) and type(device) is torch.device
    for value in (device, torch.zeros, torch.Tensor.to):
        assert pickle.loads(pickle.dumps(value)) == copy.deepcopy(value) == value
    assert torch.jit.script(shifted)(torch.ones(2)).tolist() == [2, 2]
    assert torch.compile(shifted_on_gpu, backend="aot_eager", fullgraph=True)(torch.ones(2)).dtype == torch.float16


if "falls-back" in SWITCHES:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.cuda.manual_seed_all(0)
    torch.cuda.empty_cache()
else:
    if not has_gpus(WORLD):
        sys.exit("this script needs GPUs")
    device = torch.device("cuda", RANK)
    torch.cuda.set_device(RANK)
    dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)

if "tour" in SWITCHES:
    name_devices()
    use_runtime()
    use_nccl()
    check_torch_is_intact()
if "graph" in SWITCHES:
    torch.cuda.CUDAGraph()
if "eight-gpus" in SWITCHES:
    assert torch.cuda.device_count() == 8
if "premul" in SWITCHES:
    dist.all_reduce(torch.ones(2, device=device), dist._make_nccl_premul_sum(0.5))
if "typo" in SWITCHES:
    torch.ones(2).to(f"cuda:{None}")

torch.manual_seed(0)
data = TensorDataset(torch.randn(32, 6), torch.randn(32, 2))
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data), pin_memory=True)
model = nn.Linear(6, 2).to(device)
if "fsdp" in SWITCHES:
    model = FullyShardedDataParallel(
        model,
        device_id=torch.cuda.current_device(),
        sync_module_states=True,
    )
else:
    model = DistributedDataParallel(model, device_ids=[RANK] if device.type == "cuda" else None)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
mixed = bool(SWITCHES & {"amp", "falls-back"})
scaler = torch.cuda.amp.GradScaler(init_scale=256, enabled=mixed)
forward = model.module if "bypass" in SWITCHES else model

for inputs, targets in loader:
    with torch.autocast("cuda", enabled=mixed):
        outputs = forward(inputs.to(device, non_blocking=True))
        loss = nn.functional.mse_loss(outputs, targets.to(device))
    assert (outputs.dtype, scaler.get_scale()) == ((torch.float16, 256) if "amp" in SWITCHES else (torch.float32, 1))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
