"""Each framework's step with its stock DDP and with gradslab, on the model of the `host` workload.

    torchrun --nproc-per-node 2 benchmarks/frameworks.py [--rounds 4] [--steps 5] [--frameworks NAME ...]
    python benchmarks/frameworks.py --memory [--frameworks NAME ...]

Every step clips. For speed the contenders take turns, each a short fit of its own, whose figure is its median
step after two to warm up. For memory each gets two new ranks, and its figure is the growth of each rank's
highest proportional set size in those steps, summed. The baseline is the stock setting that does best.
"""

import argparse
import gc
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from itertools import pairwise

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from lightning.pytorch.strategies import DDPStrategy
from transformers import PrinterCallback, Trainer, TrainingArguments

import gradslab
from gradslab.bench.contenders import ADAMW
from gradslab.bench.models import SEQUENCE, VOCABULARY, build_model
from gradslab.bench.worker import _memory_in_use
from gradslab.bench.workloads import WORKLOADS
from gradslab.integrations import accelerate, transformers
from gradslab.integrations.lightning import GradslabStrategy

WARM_UP = 2
HOST = WORKLOADS["host"]
TUNED = {"gradient_as_bucket_view": True, "static_graph": True}
STOCK = {"stock": {}} | {f"tuned {mb} MiB": TUNED | {"bucket_cap_mb": mb} for mb in (4, 25)}
"""torch DDP's keywords."""
OURS = {"gradslab": {}, "shard=True": {"shard": True}}
"""gradslab's keywords."""


class Timed(lightning.LightningModule):
    """Notes when each forward starts, and speaks to all three frameworks."""

    def __init__(self, workload=HOST):
        super().__init__()
        self.gpt, self.starts, self.loss = build_model(workload), [], None

    def forward(self, ids):
        self.starts.append(time.perf_counter())
        loss = self.gpt(ids)
        self.loss = loss.detach().clone()
        return {"loss": loss}

    def training_step(self, ids):
        return self(ids)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **ADAMW)


def fit_transformers(module, samples, stock, ours):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            optim="adamw_torch_fused",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(module, arguments, train_dataset=[{"ids": ids} for ids in samples])
        trainer.remove_callback(PrinterCallback)
        # TrainingArguments has no gradient_as_bucket_view, and would look for unused parameters.
        trainer.accelerator.ddp_handler = DistributedDataParallelKwargs(**stock)
        (trainer if ours is None else transformers.use_gradslab(trainer, **ours)).train()


def fit_accelerate(module, samples, stock, ours):
    accelerator = Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs(**stock)])
    if ours is not None:
        accelerate.use_gradslab(accelerator, **ours)
    loader = torch.utils.data.DataLoader(samples)
    model, optimizer, loader = accelerator.prepare(module, module.configure_optimizers(), loader)
    for ids in loader:
        optimizer.zero_grad()
        accelerator.backward(model(ids)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def fit_lightning(module, samples, stock, ours):
    strategy = DDPStrategy(**stock) if ours is None else GradslabStrategy(**ours)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, gradient_clip_val=1.0, barebones=True
    )
    trainer.fit(module, torch.utils.data.DataLoader(samples))


def fit_hook(module, samples, stock, ours):
    model = torch.nn.parallel.DistributedDataParallel(module, **(stock if ours is None else TUNED))
    optimizer = module.configure_optimizers()
    if ours is not None:
        gradslab.register_collective(model)
    for ids in samples.chunk(2)[dist.get_rank()]:
        optimizer.zero_grad()
        model(ids[None])["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


FITS = {fit.__name__[4:]: fit for fit in (fit_transformers, fit_accelerate, fit_lightning, fit_hook)}


def contenders(framework):
    """A communication hook cannot shard."""
    return [name for name in STOCK | OURS if (framework, name) != ("hook", "shard=True")]


def run(framework, contender, module, steps):
    torch.manual_seed(0)
    samples = torch.randint(VOCABULARY, (2 * (WARM_UP + steps + 1), SEQUENCE + 1))
    torch.set_num_threads(1)
    FITS[framework](module, samples, STOCK.get(contender, {}), OURS.get(contender))


def step_ms_and_loss(framework, contender, steps):
    gc.collect()
    run(framework, contender, module := Timed(), steps)
    seconds = statistics.median(late - early for early, late in pairwise(module.starts[WARM_UP:]))
    return 1e3 * seconds, module.loss.item()


def compare_speed(framework, rounds, steps):
    names = contenders(framework)
    times, losses = {name: [] for name in names}, {}
    for number in range(rounds):
        for name in reversed(names) if number % 2 else names:
            ms, losses[name] = step_ms_and_loss(framework, name, steps)
            times[name].append(ms)
    if not all(math.isclose(loss, losses["stock"], rel_tol=1e-4) for loss in losses.values()):
        sys.exit(f"Under {framework} the last losses differ: {losses}")
    best, lines = min(STOCK, key=lambda name: statistics.median(times[name])), []
    for name in names:
        ratios = sorted(theirs / own for theirs, own in zip(times[best], times[name], strict=True))
        lines.append(
            f"{framework}, {name}: last loss {losses[name]:.4f}, {statistics.median(times[name]):.0f} ms, "
            f"{statistics.median(ratios):.2f} times as fast as {best} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    return "\n".join(lines)


def peak_bytes_a_parameter(framework, contender, steps):
    run(framework, contender, Timed(replace(HOST, layers=1, width=64)), 0)  # loads the code
    gc.collect()
    dist.barrier()
    cpu, samples, done = torch.device("cpu"), [], threading.Event()
    before, module = _memory_in_use(cpu), Timed()

    def sample():
        while not done.wait(0.002):
            if WARM_UP < len(module.starts) <= WARM_UP + steps:
                samples.append(_memory_in_use(cpu))

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    run(framework, contender, module, steps)
    done.set()
    sampler.join()
    dist.all_reduce(growth := torch.tensor(max(samples) - before))
    return growth.item() / sum(parameter.numel() for parameter in module.parameters())


def compare_memory(framework, steps):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", __file__, f"--steps={steps}", f"--frameworks={framework}"]
    environment, peaks = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}, {}
    for name in contenders(framework):
        ranks = subprocess.run(
            [*command, f"--peak-of={name}"], env=environment, capture_output=True, text=True
        )
        if ranks.returncode:
            sys.exit(ranks.stderr)
        peaks[name] = float(ranks.stdout.split()[-1])
    best = min(STOCK, key=peaks.get)
    for name, peak in peaks.items():
        print(
            f"{framework}, {name}: {peak:.1f} bytes a parameter, {peak / peaks[best]:.2f} of {best}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--frameworks", nargs="+", choices=FITS, default=list(FITS))
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--peak-of", choices=STOCK | OURS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.steps) < 1:
        parser.error("Give at least one round and one step.")
    if os.environ.get("WORLD_SIZE") != (None if arguments.memory else "2"):
        parser.error("Measure speed under torchrun --nproc-per-node 2, and --memory without torchrun.")
    if arguments.memory:
        for framework in arguments.frameworks:
            compare_memory(framework, arguments.steps)
        return
    accelerator = Accelerator(cpu=True)
    for framework in arguments.frameworks:
        if arguments.peak_of:
            accelerator.print(peak_bytes_a_parameter(framework, arguments.peak_of, arguments.steps))
        else:
            accelerator.print(compare_speed(framework, arguments.rounds, arguments.steps))
    accelerator.end_training()


if __name__ == "__main__":
    main()
