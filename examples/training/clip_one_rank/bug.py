import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(12, 8), torch.randint(4, (12,)))
loader = DataLoader(data, batch_size=4)  # Tensor-parallel ranks share each batch.
model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4, bias=False))
parallelize_module(model, init_device_mesh("cpu", (world,)), {"1": ColwiseParallel(), "3": RowwiseParallel()})
opt = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    shards = [p.grad.to_local() for p in model.parameters() if isinstance(p, DTensor)]
    copies = [p.grad for p in model.parameters() if not isinstance(p, DTensor)]
    counted = shards + copies if rank == 0 else shards  # The norm counts a replicated layer once.
    squares = sum(g.square().sum() for g in counted)
    dist.all_reduce(squares)
    for g in counted:
        g.mul_((0.1 / squares.sqrt()).clamp(max=1))
    opt.step()
    opt.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
