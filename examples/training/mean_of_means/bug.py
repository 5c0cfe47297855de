import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
tokens = torch.randint(4, (32, 12))
labels = tokens.roll(-1, 1).masked_fill(torch.arange(12) >= torch.randint(1, 13, (32, 1)), -100)
data = TensorDataset(tokens, labels)
loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data))
model = DDP(nn.Sequential(nn.Embedding(4, 8), nn.Tanh(), nn.Linear(8, 4)))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
ACCUM = 2
batches = iter(loader)
for _ in range(3):
    window = [next(batches) for _ in range(ACCUM)]
    for x, y in window:
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten()) / ACCUM
        loss.backward()
    opt.step()
    opt.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
