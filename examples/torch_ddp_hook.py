"""torchrun --nproc-per-node 2 examples/torch_ddp_hook.py"""

import torch

import gradslab

world = gradslab.init()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(world.device))
state = gradslab.register_collective(model)  # or compression="int8" between hosts
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(100, 16, 8, device=world.device):
    optimizer.zero_grad()
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
print(f"rank {world.rank}: loss {loss.item():.6f} over {state.describe()}")
world.close()
