"""One rank's run, from parsed flags to an exit status."""

import logging
import os
import sys
import traceback
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import torch

from gradslab import World, init, lock_save_directory, monitor_for, pick_device
from gradslab.data import Tokenizer
from gradslab.errors import CheckpointError, GradslabError, ReplicaError, UsageError
from gradslab.trainer import resume, save_folder
from gradslab.trainer.agreement import AgreedError, run_stage
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.flags.running import LOGGING
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.logs.console import Console
from gradslab.trainer.loop.stopping import StopRequests
from gradslab.trainer.loop.trainer import Trainer
from gradslab.trainer.model.sampling import Sampling, generate_text
from gradslab.trainer.plan import summary
from gradslab.trainer.plan.memory import free_per_rank, usable_of
from gradslab.trainer.plan.prediction import describe_prediction
from gradslab.trainer.reconcile import resolve_from
from gradslab.trainer.record import describe_run
from gradslab.trainer.startup import build_trainer, settle_config


def dry_run(flags: Flags) -> None:
    """Describes the run without starting ranks or allocating its model."""
    # A GPU job can be planned on a host that has none.
    absent = flags.device == "cuda" and not torch.cuda.is_available()
    console, device = Console(speaks=True), torch.device("cuda") if absent else pick_device(flags.device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or flags.nproc_per_node or 1)
    hosts = flags.hosts or max(1, int(os.environ.get("WORLD_SIZE", 1)) // local_ranks)
    flags, origin = _plan_origin(flags, console)
    config, tokenizer = resolve_from(
        flags, origin, flags.save, hosts * local_ranks, local_ranks, console.notice
    )
    console.say(summary.describe(config, flags, tokenizer.name, device, local_ranks))
    if config.replica_ranks > 1:
        console.say(summary.describe_strategies(config, device, local_ranks))
    if origin:
        console.say(origin.describe(config, planned=True))
    _plan_saving(flags, config, origin, console)
    if flags.given.keys() & {"hosts", "bandwidth_gbit", "latency_ms", "device_tflops"}:
        if absent and not flags.device_tflops:
            raise UsageError("This host has no cuda device to time. Give its speed with --device-tflops.")
        link = flags.given.get("bandwidth_gbit", 10), flags.given.get("latency_ms", 0.1)
        console.say(describe_prediction(config, device, hosts, *link, flags.device_tflops))
    if flags.device_memory_gb:
        free = usable_of(int(flags.device_memory_gb * 2**30), device)
    elif absent:
        console.say(
            "This host has no cuda device. Compare the memory per rank with your device's, or give that with"
            " --device-memory-gb."
        )
        return
    else:
        free = free_per_rank(device, local_ranks, started=False)
    fits = f"The run fits: {summary.size_text(free)} is free for each rank."
    console.say(summary.shortage(config, device, local_ranks, free) or fits)


def _plan_origin(flags: Flags, console: Console) -> tuple[Flags, resume.Origin | None]:
    sources = [each for each in (flags.load, flags.pretrained_checkpoint) if each]
    # A run is often planned on a host that does not have its checkpoints.
    if sources and not (
        flags.use_checkpoint_args or any(os.path.exists(os.path.expanduser(s)) for s in sources)
    ):
        console.notice(f"{sources[-1]} does not exist here, so no checkpoint was checked.")
        return flags, None
    flags, origin = resume.find_origin(flags, None, "", console.notice)
    _note_fresh_start(flags, origin, console)
    return flags, origin


def _plan_saving(flags: Flags, config: TrainConfig, origin: resume.Origin | None, console: Console) -> None:
    if flags.save and not flags.skip_train:
        try:
            options = replace(config.checkpoint, save=save_folder.choose_folder(flags, None))
            later = save_folder.check_room(replace(config, checkpoint=options), origin, None, console.notice)
        except UsageError as refusal:
            console.notice(f"The run would be refused: {refusal}")
            return
        if later:
            console.notice(f"The run would rename the later checkpoints, to keep them: {', '.join(later)}.")


def _note_fresh_start(flags: Flags, origin: resume.Origin | None, console: Console) -> None:
    if flags.load and origin is None:
        weights = flags.init_from_hf or "random weights"
        console.notice(f"--load {flags.load} has no checkpoint, so the run starts from {weights}.")


def run_rank(flags: Flags, command: str, started: float, joined: bool = False) -> int:
    """`joined` ranks are tasks of mpirun or srun, which may have been meant as separate runs."""
    timeout = flags.distributed_timeout_seconds or 60 * flags.distributed_timeout_minutes
    world = init(flags.device, flags.distributed_backend, timeout, exit_on_failure=True)
    # The last rank speaks, as in Megatron.
    console = Console(speaks=world.rank == world.size - 1)
    # The world is left first: what else is open may wait for a device that is inside a collective.
    with ExitStack() as opened, closing(world):
        opened.callback(console.close_bar)
        try:
            if joined:
                run_stage(world, lambda: _check_one_command(flags, world))
            _run(flags, command, started, world, console, opened)
        except BrokenPipeError:
            raise
        except Exception as error:
            console.close_bar()
            status = _report(error, world)
            world.close()  # While the error is being handled, so that it aborts.
            return status
    return 0


def _check_one_command(flags: Flags, world: World) -> None:
    # Scripts put a task's host or start time into these, and the result does not depend on them.
    given = flags.without("local_rank", "device", "data_cache_path", *(flag.key for flag in LOGGING)).given
    first, *others = world.all_gather_json({flags.spellings.get(k, k): repr(v) for k, v in given.items()})
    if differing := sorted(name for other in others for name, _ in first.items() ^ other.items()):
        raise UsageError(
            f"The tasks of mpirun or srun form one job, but differ in {differing[0]}. Give them one command"
            " line. For separate runs, start each with torchrun --standalone."
        )


def _report(error: Exception, world: World) -> int:
    """Prints the error and returns the exit status. Leaving may take long or get the rank killed."""
    if isinstance(error, AgreedError | CheckpointError | ReplicaError):
        # One message a host. The ranks leave together, or the launcher might kill the one that prints it.
        if world.local_rank == world.local_size - 1:
            _print_error(str(error))
        with suppress(RuntimeError):
            world.barrier()
        return error.status if isinstance(error, AgreedError) else 1
    if isinstance(error, UsageError):
        _print_error(f"On rank {world.rank}: {error}" if world.size > 1 else str(error))
        return 2
    monitor = monitor_for(None)
    if isinstance(error, torch.OutOfMemoryError):
        _print_error(
            f"Rank {world.rank} ran out of memory. Lower --micro-batch-size, or add"
            " --recompute-granularity full or --data-parallel-sharding-strategy optim_grads_params; --dry-run"
            f" shows the need.\n{error}"
        )
    elif isinstance(error, RuntimeError) and monitor and (explanation := monitor.explain(error)):
        _print_error(str(explanation))
    elif isinstance(error, GradslabError):
        _print_error(str(error))
    elif cause := _compilers_failure(error):
        _print_error(f"--compile failed on rank {world.rank}. Remove the flag, or mend the cause: {cause}")
    else:
        traceback.print_exception(error)
    return 1


def _compilers_failure(error: Exception) -> str | None:
    """Such as a missing Triton, C compiler or Python.h. By name, as importing the classes takes seconds."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds.isdisjoint({"BackendCompilerFailed", "TritonMissing", "GPUTooOldForTriton"}):
        return None
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {cause}"


def _print_error(text: str) -> None:
    print(f"gradslab: error: {text}", file=sys.stderr, flush=True)


def _prepare(
    flags: Flags, command: str, world: World, console: Console, opened: ExitStack
) -> tuple[Trainer, Tokenizer] | None:
    """None if there is nothing to run. A loaded checkpoint's files stay mapped only until this returns."""
    save = flags.save
    if save and not flags.skip_train:
        save = run_stage(world, lambda: save_folder.choose_folder(flags, world))
        opened.enter_context(run_stage(world, lambda: lock_save_directory(save)))
    flags, origin = run_stage(world, lambda: resume.find_origin(flags, world, command, console.notice))
    if origin is None and flags.exit_on_missing_checkpoint and flags.load:
        console.say(f"Stopped for --exit-on-missing-checkpoint: {flags.load} has no checkpoint.")
        return None
    config, tokenizer = settle_config(flags, origin, save, world, console)
    later = run_stage(world, lambda: save_folder.check_room(config, origin, world, console.notice))
    _note_fresh_start(flags, origin, console)
    if save != flags.save:
        console.notice(
            f"Checkpoints go to {save}, so that Megatron's stay as they are. --load {flags.save} finds them."
        )
    record = describe_run(config, flags.micro_batch_size, command)
    trainer = build_trainer(config, tokenizer, origin, record, world, console, opened)
    if origin and later:
        run_stage(world, lambda: save_folder.set_aside(save, later, origin, world, console.notice))
    return trainer, tokenizer


def _run(
    flags: Flags, command: str, started: float, world: World, console: Console, opened: ExitStack
) -> None:
    for notice in world.notices:
        console.notice(notice)
    if world.rank == 0 and world.local_size < world.size:
        print(f"Rank {world.size - 1}, the last one, prints the log.", flush=True)
    if (prepared := _prepare(flags, command, world, console, opened)) is None:
        return
    trainer, tokenizer = prepared
    config = trainer.config
    # The trainer explains a skipped step itself, with the iteration.
    library_log = logging.getLogger("gradslab")
    opened.callback(library_log.setLevel, library_log.level)
    library_log.setLevel(logging.ERROR)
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


def _print_sample(trainer: Trainer, tokenizer: Tokenizer) -> None:
    log, sampling = trainer.config.log, Sampling(seed=trainer.config.data.seed)
    trainer.replica.optimizer.synchronize()
    # Compiled blocks would be compiled again for each length of the cache.
    with torch.compiler.set_stance("force_eager"), trainer.replica.shared_weights():
        arguments = (trainer.replica.module, tokenizer, log.sample_prompt, log.sample_tokens, sampling, False)
        text = run_stage(trainer.world, lambda: generate_text(*arguments))
    trainer.console.say(f"A sample of {log.sample_tokens} generated tokens:\n\n{text}\n")
