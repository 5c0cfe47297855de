import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(16 * world - 8, 8), torch.randint(4, (16 * world - 8,)))
share = range(16 * rank, min(16 * (rank + 1), len(data)))  # The last rank has half as many samples.
loader = DataLoader(data, batch_size=4, sampler=share)
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
with model.join(divide_by_initial_world_size=False):
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        opt.zero_grad()
        if rank == 0:
            print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
