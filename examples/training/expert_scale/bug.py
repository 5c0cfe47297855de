import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Mixture(nn.Module):
    """Each rank holds one expert, and sends an equal part of its batch to each."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(8, 16), nn.Linear(16, 4)
        self.expert = [nn.Linear(16, 16) for _ in range(world)][rank]

    def forward(self, x):
        routed = all_to_all_single_autograd(self.trunk(x).tanh(), None, None, dist.group.WORLD)
        return self.head(all_to_all_single_autograd(self.expert(routed).tanh(), None, None, dist.group.WORLD))


data = TensorDataset(torch.randn(36, 8), torch.randint(4, (36,)))
loader = DataLoader(data, batch_size=6, sampler=DistributedSampler(data))
model = Mixture()
copies_of_an_expert = 1
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    for name, p in model.named_parameters():
        if name.startswith("expert"):
            p.grad /= copies_of_an_expert
        else:
            dist.all_reduce(p.grad)
            p.grad /= world
    opt.step()
    opt.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
