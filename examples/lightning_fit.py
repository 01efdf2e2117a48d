"""python examples/lightning_fit.py"""

import lightning
import torch

from gradslab.integrations.lightning import GradslabStrategy


class Adder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, x):
        loss = (self.layer(x) - x.sum(1, keepdim=True)).square().mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    strategy=GradslabStrategy(shard=True),
    devices=2,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    max_epochs=1,
    default_root_dir="runs",
)
trainer.fit(Adder(), torch.utils.data.DataLoader(torch.randn(4096, 8), batch_size=16))
