"""Each framework's step with its stock DDP and with gradslab, on the model of the `host` workload.

    torchrun --nproc-per-node 2 benchmarks/frameworks.py [--rounds 4] [--steps 5]

The two take turns, each a short fit of its own. A fit's figure is its median step, after two to warm up.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise

import lightning
import torch
from accelerate import Accelerator
from transformers import PrinterCallback, Trainer, TrainingArguments

import gradslab
from gradslab.bench.contenders import ADAMW
from gradslab.bench.models import SEQUENCE, VOCABULARY, build_model
from gradslab.bench.workloads import WORKLOADS
from gradslab.integrations import accelerate, transformers
from gradslab.integrations.lightning import GradslabStrategy

WARM_UP = 2


class Timed(lightning.LightningModule):
    """Notes when each forward starts, and speaks to all three frameworks."""

    def __init__(self):
        super().__init__()
        self.gpt, self.starts = build_model(WORKLOADS["host"]), []

    def forward(self, ids):
        self.starts.append(time.perf_counter())
        return {"loss": self.gpt(ids)}

    def training_step(self, ids):
        return self(ids)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **ADAMW)


def fit_transformers(module, samples, ours):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            optim="adamw_torch_fused",
            save_strategy="no",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
        )
        trainer = Trainer(module, arguments, train_dataset=[{"ids": ids} for ids in samples])
        trainer.remove_callback(PrinterCallback)
        (transformers.use_gradslab(trainer) if ours else trainer).train()


def fit_accelerate(module, samples, ours):
    accelerator = accelerate.use_gradslab(Accelerator(cpu=True)) if ours else Accelerator(cpu=True)
    loader = torch.utils.data.DataLoader(samples)
    model, optimizer, loader = accelerator.prepare(module, module.configure_optimizers(), loader)
    for ids in loader:
        optimizer.zero_grad()
        accelerator.backward(model(ids)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def fit_lightning(module, samples, ours):
    strategy = GradslabStrategy() if ours else "ddp"
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, gradient_clip_val=1.0, barebones=True
    )
    trainer.fit(module, torch.utils.data.DataLoader(samples))


def fit_hook(module, samples, ours):
    model, optimizer = torch.nn.parallel.DistributedDataParallel(module), module.configure_optimizers()
    if ours:
        gradslab.register_collective(model)
    for ids in samples.chunk(2)[torch.distributed.get_rank()]:
        optimizer.zero_grad()
        model(ids[None])["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def step_ms(fit, samples, ours):
    module = Timed()
    torch.set_num_threads(1)
    fit(module, samples, ours)
    return 1e3 * statistics.median(late - early for early, late in pairwise(module.starts[WARM_UP:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    accelerator = Accelerator(cpu=True)
    samples = torch.randint(VOCABULARY, (2 * (WARM_UP + arguments.steps + 1), SEQUENCE + 1))
    for fit in (fit_transformers, fit_accelerate, fit_lightning, fit_hook):
        pairs = [[step_ms(fit, samples, ours) for ours in (False, True)] for _ in range(arguments.rounds)]
        stock, ours = map(statistics.median, zip(*pairs, strict=True))
        ratios = sorted(theirs / mine for theirs, mine in pairs)
        accelerator.print(
            f"{fit.__name__[4:]}: stock {stock:.0f} ms, gradslab {ours:.0f} ms, "
            f"{statistics.median(ratios):.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    accelerator.end_training()


if __name__ == "__main__":
    main()
