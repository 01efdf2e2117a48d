"""One rank's run, from parsed flags to an exit status."""

import os
import socket
import sys
from contextlib import ExitStack, closing, suppress

import torch

from gradslab import World, check_save_directory, init, monitor_for, pick_device
from gradslab.errors import CheckpointError, GradslabError, ReplicaError, UsageError
from gradslab.gpt import plan, resume
from gradslab.gpt.agreement import AgreedError, together
from gradslab.gpt.config import TrainConfig
from gradslab.gpt.data import Tokenizer
from gradslab.gpt.feed import Feed
from gradslab.gpt.flags import Flags
from gradslab.gpt.huggingface.importing import load_weights
from gradslab.gpt.logs.console import Console
from gradslab.gpt.logs.profiling import Profiler
from gradslab.gpt.logs.reporter import Reporter
from gradslab.gpt.memory import estimate, free_per_rank
from gradslab.gpt.model import GPT, build_model, initialize
from gradslab.gpt.prediction import describe_prediction
from gradslab.gpt.record import Progress, describe_run
from gradslab.gpt.replica import Replica
from gradslab.gpt.resolve import resolve
from gradslab.gpt.sampling import Sampling, generate_text
from gradslab.gpt.stopping import StopRequests
from gradslab.gpt.trainer import Trainer


def dry_run(flags: Flags) -> None:
    """Describes the run without starting ranks or allocating its model."""
    console, device = Console(speaks=True), pick_device(flags.device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or flags.nproc_per_node or 1)
    hosts = flags.hosts or max(1, int(os.environ.get("WORLD_SIZE", 1)) // local_ranks)
    origin = resume.find_origin(flags, None, "", console.notice)[1] if flags.use_checkpoint_args else None
    config, tokenizer = resolve(flags, hosts * local_ranks, console.notice, origin.record if origin else None)
    console.say(plan.describe(config, flags, tokenizer.name, device, local_ranks))
    if flags.given.keys() & {"hosts", "bandwidth_gbit", "latency_ms", "device_tflops"}:
        link = flags.given.get("bandwidth_gbit", 10), flags.given.get("latency_ms", 0.1)
        console.say(describe_prediction(config, device, hosts, *link, flags.device_tflops))
    free = free_per_rank(device, local_ranks, started=False)
    fits = f"The run fits: {plan.size_text(free)} is free for each rank."
    console.say(plan.shortage(config, device, local_ranks, free) or fits)


def run_rank(flags: Flags, command: str, started: float) -> int:
    timeout = flags.distributed_timeout_seconds or 60 * flags.distributed_timeout_minutes
    world = init(flags.device, flags.distributed_backend, timeout, exit_on_failure=True)
    # The last rank speaks, as in Megatron.
    console = Console(speaks=world.rank == world.size - 1)
    with closing(world), ExitStack() as opened:
        opened.callback(console.close_bar)
        try:
            _run(flags, command, started, world, console, opened)
        except (AgreedError, CheckpointError, ReplicaError) as error:
            console.close_bar()
            return _report_once(error, world)
        except UsageError as error:
            raise UsageError(f"On rank {world.rank}: {error}" if world.size > 1 else str(error)) from error
        except RuntimeError as error:
            monitor = monitor_for(None)
            explanation = monitor.explain(error) if monitor else None
            if explanation is None:
                raise
            raise explanation from error
    return 0


def _report_once(error: GradslabError, world: World) -> int:
    """One message a host. The ranks leave together, or the launcher might kill the one that prints it."""
    if world.local_rank == world.local_size - 1:
        print(f"gradslab: error: {error}", file=sys.stderr, flush=True)
    with suppress(RuntimeError):
        world.barrier()
    return error.status if isinstance(error, AgreedError) else 1


def _run(
    flags: Flags, command: str, started: float, world: World, console: Console, opened: ExitStack
) -> None:
    for notice in world.notices:
        console.notice(notice)
    if world.rank == 0 and world.local_size < world.size:
        print(f"Rank {world.size - 1}, the last one, prints the log.", flush=True)
    with together(world):
        if flags.save and not flags.skip_train:
            check_save_directory(flags.save)
    with together(world):
        flags, origin = resume.find_origin(flags, world, command, console.notice)
    if origin is None and flags.exit_on_missing_checkpoint and flags.load:
        console.say(f"Stopped for --exit-on-missing-checkpoint: {flags.load} has no checkpoint.")
        return
    trainer, tokenizer = _set_up(flags, origin, command, world, console, opened)
    config = trainer.config
    with StopRequests(config.checkpoint, started) as requests:
        try:
            complete = config.batch.skip_train or trainer.train(requests)
        except AgreedError:
            trainer.finish_saving()
            raise
        if complete:
            trainer.evaluate("valid", final=True)
            trainer.evaluate("test", final=True)
        if complete and config.log.sample_tokens:
            _print_sample(trainer, tokenizer)
        trainer.reporter.end(trainer.progress.iteration)


def _set_up(
    flags: Flags,
    origin: resume.Origin | None,
    command: str,
    world: World,
    console: Console,
    opened: ExitStack,
) -> tuple[Trainer, Tokenizer]:
    with together(world):
        config, tokenizer = resolve(flags, world.size, console.notice, origin.record if origin else None)
        config = resume.reconcile(config, origin, console.notice) if origin else config
    console.say(plan.describe(config, flags, tokenizer.name, world.device, world.local_size))
    with together(world):
        if flags.memory_check:
            free = free_per_rank(world.device, world.local_size, started=True)
            if shortage := plan.shortage(config, world.device, world.local_size, free):
                raise UsageError(shortage)
    progress = origin.progress(config) if origin else Progress()
    with together(world):
        feed = Feed(config, tokenizer, progress, world.rank, world.device, console.notice)
        if not config.batch.skip_train:
            feed.check_training_set()
        profiler = Profiler(config.log, world.rank, world.size, console)
        reporter = opened.enter_context(closing(Reporter(config, world.device, console)))
        module = _initial_model(config, world, loaded_later=origin is not None)
    with together(world):
        hosts = _check_same_run(world, feed)
        replica = Replica(module, config, world)
        if origin:
            origin.load(replica, config, console.notice)
    gradients = (
        replica.local.describe() if replica.local else "backend, through torch's DistributedDataParallel"
    )
    console.say(
        plan.row("collective", gradients) + "\n" + plan.row("optimizer", replica.optimizer.describe())
    )
    if origin:
        what = "Loaded the weights of" if origin.weights_only else "Resumed from"
        console.say(f"{what} {origin.checkpoint.path}; the next iteration is {progress.iteration + 1}.")
        if notice := resume.reshuffle_notice(origin, feed.fingerprint, progress):
            console.notice(notice)
    memory = estimate(config, world.device, world.local_size)
    reporter.start(progress.iteration, hosts, gradients.split(",")[0].split()[0], memory)
    record = describe_run(config, flags.micro_batch_size, feed.fingerprint, command)
    return Trainer(config, world, replica, feed, progress, record, console, reporter, profiler), tokenizer


def _initial_model(config: TrainConfig, world: World, loaded_later: bool) -> GPT:
    torch.manual_seed(config.data.seed + 10 * world.rank * config.parallel.data_parallel_random_init)
    module = build_model(config.model, config.compute, world.device)
    if loaded_later:
        for parameter in module.parameters():
            parameter.detach().zero_()
    elif config.init_from_hf:
        load_weights(module, config.init_from_hf)
    else:
        initialize(module)
    return module


def _check_same_run(world: World, feed: Feed) -> int:
    """Hosts with their own disks can hold different data. Returns the number of hosts."""
    reports = world.all_gather_json([socket.gethostname(), feed.fingerprint, world.local_rank])
    for rank, (host, fingerprint, _) in enumerate(reports):
        if fingerprint != reports[0][1]:
            raise UsageError(
                f"Rank {rank} on {host} has other training samples than rank 0. Give every host the same data"
                " files and the same flags."
            )
    return sum(local_rank == 0 for *_, local_rank in reports)


def _print_sample(trainer: Trainer, tokenizer: Tokenizer) -> None:
    log, sampling = trainer.config.log, Sampling(seed=trainer.config.data.seed)
    trainer.replica.optimizer.synchronize()
    with together(trainer.world):
        module = trainer.replica.module
        text = generate_text(module, tokenizer, log.sample_prompt, log.sample_tokens, sampling, False)
    trainer.console.say(f"A sample of {log.sample_tokens} generated tokens:\n\n{text}\n")
