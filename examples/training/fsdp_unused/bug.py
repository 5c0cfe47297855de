import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class MultiTask(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.trunk = nn.Linear(8, 16)
        self.heads = nn.ModuleDict({str(t): nn.Linear(16, 4) for t in tasks})

    def forward(self, x, task):
        h = self.trunk(x).tanh()
        return torch.stack([self.heads[str(t)](row) for row, t in zip(h, task.tolist(), strict=True)])


data = TensorDataset(torch.randn(24, 8), torch.arange(24) % 2, torch.randint(4, (24,)))
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data, shuffle=False))
model = fully_shard(MultiTask([0, 1]), mesh=init_device_mesh("cpu", (world,)))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for x, t, y in loader:
    loss = F.cross_entropy(model(x, t), y)
    loss.backward()
    opt.step()
    opt.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
