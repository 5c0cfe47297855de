"""A correct script on a device other than the CPU: `device.py zeros`.

torch's lazy device stands in for a GPU. Its tensors are plain ones with real values, and each rank has its own index.
It has no collectives and no generator, so those are supplied here, and they work as CUDA's do.
"""

import sys
import types

import torch
import torch._lazy.ts_backend
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

on = set(sys.argv[1:]).__contains__
torch._lazy.ts_backend.init()
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
device = torch.device("lazy", rank)
generator = torch.Generator().manual_seed(rank)
if not on("no-generator"):
    torch.lazy = types.SimpleNamespace(
        get_rng_state=lambda _: generator.get_state(), set_rng_state=lambda state, _: generator.set_state(state)
    )


def rand(*shape, device):
    return cpu_rand(*shape, generator=generator).to(device)


def dropout(x, p, training):
    # The mask of a tensor of ones need not be that of any other: a GPU's depends on how the tensor is aligned.
    drawn = rand(x.shape, device=x.device)
    return x * ((1 - drawn if on("unforeseeable") and x.requires_grad else drawn) > p) * (1 / (1 - p))


def cat(tensors, *args):
    assert len({tensor.device for tensor in tensors}) == 1, "Expected all tensors to be on the same device"
    return any_cat(tensors, *args)


def all_reduce(tensors, group, reduce_op, *args, **kwargs):
    copy = tensors[0].cpu()
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    _, work = torch.ops.c10d.allreduce_.default.redispatch(keys, [copy], group, reduce_op, *args, **kwargs)
    dist.Work.unbox(work).wait()
    return [tensors[0].copy_(copy)], work


cpu_rand, any_cat = torch.rand, torch.cat
torch.rand, torch._VF.dropout, torch.cat = rand, dropout, cat
kernels = torch.library.Library("c10d", "IMPL")
kernels.impl("allreduce_", all_reduce, "Lazy")


class Net(nn.Module):
    """Its weights stay on the CPU, where the lazy device need not compile a backward pass for them."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(8, 12), nn.Linear(12, 4)

    def forward(self, x):
        assert x.device == device
        h = self.first(x.cpu()).tanh()
        if on("dropout"):
            h = F.dropout(h.to(device), 0.3).cpu()
        if on("noise"):
            h = h + 1e-9 * torch.rand(h.shape, device=device).cpu()
        return self.head(h)


def batches():
    torch.manual_seed(0)
    if on("loader"):
        data = torch.utils.data.TensorDataset(torch.randn(16, 8).to(device))
        yield from (x for (x,) in torch.utils.data.DataLoader(data, 4, collate_fn=collate))
    torch.manual_seed(rank)
    while True:
        yield torch.randn(4, 8).to(device)


def collate(samples):
    return [torch.stack([x for (x,) in samples])]


model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in batches():
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if on("zeros"):
        mine, nothing = torch.ones(2).to(device), torch.zeros(2).to(device)
        for turn in range(world):
            if turn == rank:
                dist.all_reduce(mine)
            else:
                dist.all_reduce(nothing)
            nothing.zero_()
