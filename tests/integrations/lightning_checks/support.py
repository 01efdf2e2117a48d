"""A small LightningModule, and fits of it inside running ranks."""

import logging
import warnings

import lightning
import torch

from gradslab.integrations.lightning import GradslabStrategy
from tests.core.support import TINY_BUCKETS, Stack, batch, loss_of, ranks

SAMPLES = batch(0, shape=(18, 8))
WEIGHTS = "optim_grads_params"
SHARDS = True, "optim_grads", WEIGHTS

for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", ".*(LeafSpec|num_workers)")


class Steps:
    """Mixed into either package's LightningModule."""

    def __init__(self):
        super().__init__()
        self.stack, self.seen, self.lr = Stack(2), [], 0.02

    def forward(self, x):
        return self.stack(x)

    def training_step(self, x):
        return loss_of(self(x) - x)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW((p for p in self.parameters() if p.requires_grad), self.lr, eps=1e-3)
        schedulers = torch.optim.lr_scheduler
        parts = [schedulers.LinearLR(optimizer, 0.5), schedulers.ExponentialLR(optimizer, 0.8)]
        scheduler = schedulers.SequentialLR(optimizer, parts, [1])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Module(Steps, lightning.LightningModule):
    pass


def ours(shard=None, **keywords):
    return GradslabStrategy(shard=shard, bucket_cap_mb=TINY_BUCKETS, **keywords)


def loader():
    """A step takes the same samples at any rank count."""
    sampler = torch.utils.data.DistributedSampler(SAMPLES, shuffle=False)
    return torch.utils.data.DataLoader(SAMPLES, batch_size=6 // ranks(), sampler=sampler)


def trainer_for(strategy, package=lightning, **keywords):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return package.Trainer(
        **quiet | {"accelerator": "cpu", "max_epochs": 2} | keywords,
        devices=ranks(),
        strategy=strategy,
    )


def fit(module, strategy, ckpt_path=None, validate=False, **keywords):
    trainer = trainer_for(strategy, **keywords)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Seems like `optimizer.step")
        trainer.fit(module, loader(), loader() if validate else None, ckpt_path=ckpt_path)
    return trainer


def fitted(kind, strategy, **keywords):
    fit(module := kind(), strategy, **keywords)
    return module
