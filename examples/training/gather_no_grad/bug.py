import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(24, 2, 8))
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for (pair,) in loader:
    query, key = F.normalize(model(pair), dim=-1).unbind(1)
    keys = [torch.empty_like(key) for _ in range(world)]
    dist.all_gather(keys, key.contiguous())
    keys[rank] = key
    target = torch.arange(len(query)) + rank * len(query)
    loss = F.cross_entropy(query @ torch.cat(keys).T / 0.2, target)
    loss.backward()
    opt.step()
    opt.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
