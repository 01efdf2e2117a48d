"""Everything between the flags and the first iteration. The ranks pass or fail each stage together."""

import os
import shutil
import socket
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from gradslab import World
from gradslab.data import Tokenizer
from gradslab.errors import UsageError
from gradslab.trainer.agreement import run_stage
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.conversion.importing import load_weights
from gradslab.trainer.logs.console import Console
from gradslab.trainer.logs.profiling import Profiler
from gradslab.trainer.logs.reporter import Reporter
from gradslab.trainer.loop.feed import Feed
from gradslab.trainer.loop.replica import Replica
from gradslab.trainer.loop.trainer import Trainer
from gradslab.trainer.model.gpt import GPT, build_model, initialize
from gradslab.trainer.model.precision import multiplies_in_tf32, tf32_products
from gradslab.trainer.plan import summary
from gradslab.trainer.plan.estimate import estimate
from gradslab.trainer.plan.memory import free_per_rank
from gradslab.trainer.reconcile import resolve_from
from gradslab.trainer.record import Progress
from gradslab.trainer.resume import Origin


def settle_config(
    flags: Flags, origin: Origin | None, save: str | None, world: World, console: Console
) -> tuple[TrainConfig, Tokenizer]:
    """Resolves the run, prints it, and refuses it if it cannot fit."""
    config, tokenizer = run_stage(
        world, lambda: resolve_from(flags, origin, save, world.size, world.local_size, console.notice)
    )
    console.say(summary.describe(config, flags, tokenizer.name, world.device, world.local_size))
    run_stage(world, lambda: _check_host(flags, config, world))
    return config, tokenizer


def _check_host(flags: Flags, config: TrainConfig, world: World) -> None:
    if flags.compile and world.device.type == "cpu" and not shutil.which(os.environ.get("CXX", "c++")):
        raise UsageError("On a CPU, --compile needs a C++ compiler. Install g++, or remove the flag.")
    if flags.memory_check:
        free = free_per_rank(world.device, world.local_size, started=True)
        if shortage := summary.shortage(config, world.device, world.local_size, free):
            raise UsageError(shortage)


def build_trainer(
    config: TrainConfig,
    tokenizer: Tokenizer,
    origin: Origin | None,
    record: dict[str, Any],
    world: World,
    console: Console,
    opened: ExitStack,
) -> Trainer:
    progress = origin.progress(config) if origin else Progress()
    if config.compute.tf32 and world.device.type == "cuda":
        opened.enter_context(tf32_products())
    elif config.compute.tf32:
        console.notice(f"--tf32 has no effect on {world.device.type}.")
    elif world.device.type == "cuda" and config.compute.dtype == "fp32" and multiplies_in_tf32():
        console.notice("TF32 is on without --tf32. For exact fp32, unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE.")

    def build_alone() -> tuple[Feed, Profiler, Reporter, GPT]:
        feed = Feed(config, tokenizer, progress, world.rank, world.device, console.notice)
        if not config.batch.skip_train:
            feed.check_training_set()
        profiler = Profiler(config.log, world.rank, world.size, console)
        reporter = opened.enter_context(closing(Reporter(config, world.device, console)))
        return feed, profiler, reporter, _initial_model(config, world, origin)

    def build_replica() -> Replica:
        replica = _replicate(module, config, world, origin, console)
        if origin and origin.loads_optimizer(config):
            replica.rehearse()
        if origin:
            origin.load(replica, config, world, console.notice)
        return replica

    feed, profiler, reporter, module = run_stage(world, build_alone)
    if world.device.type == "cuda" and config.compute.dtype != "fp32" and not module.flash:
        console.notice("FlashAttention cannot run here, so attention takes a slower kernel.")
    hosts = run_stage(world, lambda: _check_same_data(world, feed))
    replica = run_stage(world, build_replica)
    if origin:
        console.say(origin.describe(config))
        if notice := origin.reshuffle_notice(config, feed.fingerprint):
            console.notice(notice)
    memory = estimate(config, world.device, world.local_size)
    reporter.start(progress.iteration, hosts, replica.collective, memory)
    return Trainer(config, world, replica, feed, progress, record, console, reporter, profiler)


def _initial_model(config: TrainConfig, world: World, origin: Origin | None) -> GPT:
    torch.manual_seed(config.data.seed + 10 * world.rank * config.parallel.data_parallel_random_init)
    module = build_model(config.model, config.compute, world.device, config.parallel.starts_on_meta)
    if not config.parallel.starts_on_meta:
        _weight_setter(config, origin)(module)
    return module


def _weight_setter(config: TrainConfig, origin: Origin | None) -> Callable[[GPT], None]:
    if origin:
        return origin.fill
    return partial(load_weights, source=config.init_from_hf) if config.init_from_hf else initialize


def _replicate(
    module: GPT, config: TrainConfig, world: World, origin: Origin | None, console: Console
) -> Replica:
    set_weights = _weight_setter(config, origin) if config.parallel.starts_on_meta else None
    # Every rank warns of a fallback, and once is enough.
    with warnings.catch_warnings(record=True) as caught:
        replica = Replica(module, config, world, set_weights)
    for warning in caught:
        console.notice(str(warning.message))
    console.say(summary.row("collective", replica.describe()))
    console.say(summary.row("optimizer", replica.optimizer.describe()))
    return replica


def _check_same_data(world: World, feed: Feed) -> int:
    """Hosts with their own disks can hold different data. Returns the number of hosts."""
    reports = world.all_gather_json([socket.gethostname(), feed.fingerprint, world.local_rank])
    for rank, (host, fingerprint, _) in enumerate(reports):
        if fingerprint != reports[0][1]:
            raise UsageError(
                f"Rank {rank} on {host} has other training samples than rank 0. Give every host the same data"
                " files and the same flags."
            )
    return sum(local_rank == 0 for *_, local_rank in reports)
