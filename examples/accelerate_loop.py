"""torchrun --nproc-per-node 2 examples/accelerate_loop.py"""

import torch
from accelerate import Accelerator

from gradslab.integrations.accelerate import use_gradslab

accelerator = Accelerator(cpu=not torch.accelerator.is_available(), gradient_accumulation_steps=2)
use_gradslab(accelerator, shard=True)
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
loader = torch.utils.data.DataLoader(torch.randn(4096, 8), batch_size=16)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
for x in loader:
    with accelerator.accumulate(model):
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
accelerator.print(f"final loss {loss.item():.6f}")
accelerator.end_training()
