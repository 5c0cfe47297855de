import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class TwoHeads(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.trunk = nn.Linear(8, 16)
        self.heads = nn.ModuleDict({name: nn.Linear(16, 4) for name in names})

    def forward(self, x):
        h = self.trunk(x).tanh()
        return self.heads["value"](h) * self.heads["gate"](h).sigmoid()


data = TensorDataset(torch.randn(24, 8), torch.randint(4, (24,)))
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
names = ["value", "gate"] if rank % 2 else ["gate", "value"]  # As a set or a folder listing may give them.
model = DDP(TwoHeads(sorted(names)))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    opt.step()
    opt.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
