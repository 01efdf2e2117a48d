"""The whole trainer, with its data and its logs, beside a plain PyTorch loop that is handed its batches."""

import gc
import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradslab import World
from gradslab.bench.contenders import Batches, Contender, tuned_ddp
from gradslab.bench.llama import Llama
from gradslab.bench.timing import WARM_UP_STEPS, in_turns, seconds
from gradslab.bench.workloads import Job
from gradslab.data import Tokenizer
from gradslab.trainer.config.flags import parse
from gradslab.trainer.config.resolve import resolve
from gradslab.trainer.config.schema import ComputeConfig, TrainConfig
from gradslab.trainer.logs.console import Console
from gradslab.trainer.logs.metrics import FILE_NAME
from gradslab.trainer.logs.utilization import flops_per_token, peak_tflops
from gradslab.trainer.loop.feed import Feed
from gradslab.trainer.loop.stopping import StopRequests
from gradslab.trainer.model.gpt import build_model, initialize
from gradslab.trainer.record import Progress
from gradslab.trainer.startup import build_trainer


def _warm_up_turns(job: Job) -> int:
    return -(-WARM_UP_STEPS // job.steps)


def _resolve(job: Job, world: World, *more: str) -> tuple[TrainConfig, Tokenizer]:
    sizes = job.sizes
    flags = f"""
        --family llama --num-layers {sizes.layers} --hidden-size {sizes.width}
        --num-attention-heads {max(sizes.width // 128, 1)} --seq-length {sizes.length}
        --pad-vocab-size-to {sizes.vocabulary} --untie-embeddings-and-output-weights {"--bf16" * sizes.bf16}
        --hidden-dropout 0 --attention-dropout 0 --micro-batch-size {sizes.sequences}
        --global-batch-size {sizes.sequences * sizes.micro_batches * world.size}
        --train-iters {(_warm_up_turns(job) + job.rounds) * job.steps} --exit-interval {job.steps}
        --lr {sizes.lr} --lr-decay-style constant --weight-decay 0.01 --clip-grad 1
        --eval-iters 0 --split 1,0,0"""
    return resolve(parse([*flags.split(), *more]), world.size, lambda notice: None)


class _Trainer:
    def __init__(self, name: str, job: Job, world: World, opened: ExitStack) -> None:
        folder = opened.enter_context(tempfile.TemporaryDirectory())
        compiled = ["--compile"] * name.endswith("compiled")
        config, tokenizer = _resolve(job, world, "--run-dir", folder, *compiled)
        self._metrics, self._requests = Path(folder, FILE_NAME), StopRequests(config.checkpoint, 0)
        self._trainer = build_trainer(config, tokenizer, None, {}, world, Console(speaks=True), opened)

    def prepare_turn(self) -> Callable[[], None]:
        return self._turn

    def _turn(self) -> None:
        self._trainer.train(self._requests)  # until --exit-interval
        self._trainer.replica.optimizer.synchronize()

    def losses(self) -> list[float]:
        records = map(json.loads, self._metrics.read_text().splitlines())
        return [record["loss"] for record in records if record["kind"] == "train"]


class _Peer:
    """In bf16 it runs under autocast, which keeps fp32 weights as the trainer's optimizer does."""

    def __init__(self, name: str, job: Job, world: World) -> None:
        config, tokenizer = _resolve(job, world)
        feed = Feed(config, tokenizer, Progress(), world.rank, world.device, lambda notice: None)
        tensors = (batch.tensors for batch in feed.micro_batches("train", 0))
        self._ids = (torch.cat([each.tokens, each.labels[:, -1:]], 1) for each in tensors)
        self._job, self._world = job, world
        self._losses: list[torch.Tensor] = []
        model: Any = _same_model(config, world.device)
        groups = [
            {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.01},
            {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=job.sizes.lr, fused=True)
        self._contender = Contender(model, optimizer, autocast=job.sizes.bf16)
        if name == "torch-compiled-blocks":
            model.compile_in_parts()
        if world.size > 1:
            bucket_mb = 4 if name.endswith(("-4", "-blocks")) else 25
            model = tuned_ddp(model, bucket_mb, static=job.sizes.micro_batches == 1)
            self._contender.no_sync = model.no_sync
        self._contender.model = torch.compile(model) if name == "torch-compiled" else model

    def prepare_turn(self) -> Callable[[], None]:
        count = self._job.sizes.micro_batches
        steps: list[Batches] = [list(islice(self._ids, count)) for _ in range(self._job.steps)]
        return lambda: self._losses.extend(map(self._contender.step, steps))

    def losses(self) -> list[float]:
        return (self._world.all_sum(torch.stack(self._losses)) / self._world.size).tolist()


def _same_model(config: TrainConfig, device: torch.device) -> nn.Module:
    """With the weights that the trainer starts from."""
    shape = config.model
    torch.manual_seed(config.data.seed)
    initialize(source := build_model(shape, ComputeConfig(config.compute.dtype), device))
    with torch.device("meta"):
        sizes = shape.hidden_size, shape.ffn_hidden_size, shape.head_size, shape.padded_vocab_size
        model = Llama(shape.num_layers, *sizes)
    model.load_state_dict({name: value.float() for name, value in source.state_dict().items()}, assign=True)
    return model


def measure_trainer(job: Job, world: World) -> dict[str, Any]:
    with ExitStack() as opened:
        contenders: dict[str, _Trainer | _Peer] = {
            name: _Trainer(name, job, world, opened)
            if name.startswith("trainer")
            else _Peer(name, job, world)
            for name in job.contenders
        }
        for contender in [*contenders.values()] * _warm_up_turns(job):
            contender.prepare_turn()()
        gc.collect()
        gc.freeze()
        rows: dict[str, Any] = {name: {"seconds": [], "exact": True} for name in contenders}
        for turn in range(job.rounds):
            for name in in_turns(list(contenders), turn):
                rows[name]["seconds"].append(seconds(world, contenders[name].prepare_turn()) / job.steps)
        for name, contender in contenders.items():
            rows[name]["losses"] = contender.losses()
    config, sizes = _resolve(job, world)[0], job.sizes
    return {
        "parameters": config.model.parameters,
        "flops_per_rank": flops_per_token(config) * sizes.length * sizes.sequences * sizes.micro_batches,
        "peak_tflops": peak_tflops(config, world.device),
        "contenders": rows,
    }
