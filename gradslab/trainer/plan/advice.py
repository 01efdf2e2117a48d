"""What each sharding strategy needs, and which flags would make a run fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import torch

from gradslab.trainer.config.flags.training import STRATEGIES
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.plan.estimate import estimate

STRATEGY_FLAG = "--data-parallel-sharding-strategy"


def need_of(config: TrainConfig, device: torch.device, local_ranks: int) -> int:
    return sum(estimate(config, device, local_ranks).values())


def with_strategy(config: TrainConfig, strategy: str) -> TrainConfig:
    flat = {} if strategy == "no_shard" else {"ddp_impl": "local", "contiguous": True}
    parallel = replace(config.parallel, sharding_strategy=strategy, **flat)  # type: ignore[arg-type]
    if parallel.ddp_impl != config.parallel.ddp_impl and config.compute.dtype != "fp32":
        parallel = replace(parallel, fp32_gradients=True)
    return replace(config, parallel=parallel)


def _strategy_flags(config: TrainConfig, strategy: str) -> str:
    parallel = config.parallel
    flags = ["--DDP-impl local"] * (parallel.ddp_impl != "local")
    flags += ["--use-contiguous-buffers-in-ddp"] * (not parallel.contiguous)
    flags += ["--use-distributed-optimizer"] * (not parallel.shard)
    return " ".join([*flags, f"{STRATEGY_FLAG} {strategy}"])


def _further_strategies(config: TrainConfig) -> Iterator[tuple[str, TrainConfig]]:
    later = STRATEGIES[STRATEGIES.index(config.parallel.sharding_strategy) + 1 :]
    for strategy in later if config.batch.ranks > 1 else ():
        yield _strategy_flags(config, strategy), with_strategy(config, strategy)


def _one_instance(config: TrainConfig) -> TrainConfig:
    return replace(config, parallel=replace(config.parallel, instances=1))


def _one_sample(config: TrainConfig) -> TrainConfig:
    return replace(config, batch=replace(config.batch, micro_batch_size=1))


def _recomputed(config: TrainConfig) -> TrainConfig:
    redo = replace(config.compute, recompute_granularity="full")
    return replace(config, compute=redo)


_EXACT_EDITS = {
    "--num-distributed-optimizer-instances 1": _one_instance,
    "--micro-batch-size 1": _one_sample,
    "--recompute-granularity full": _recomputed,
}
"""They change no result, apart from rounding. The cheapest comes first."""


def savings(config: TrainConfig) -> Iterator[tuple[str, TrainConfig]]:
    """Single edits that may lower the need, each with the run that it gives."""
    batch, compute, parallel = config.batch, config.compute, config.parallel
    yield from ((flags, edit(config)) for flags, edit in _EXACT_EDITS.items())
    yield "--attention-dropout 0", replace(config, model=replace(config.model, attention_dropout=0))
    yield from _further_strategies(config)
    if compute.dtype != "fp16":
        narrow = replace(config, compute=replace(compute, dtype="bf16"))
        narrow = replace(narrow, parallel=replace(parallel, fp32_gradients=True))
        yield (
            "--bf16 --reuse-fp32-param",
            replace(narrow, optimizer=replace(config.optimizer, reuse_fp32_param=True)),
        )
    more = replace(with_strategy(config, STRATEGIES[-1]), batch=replace(batch, ranks=8 * batch.ranks))
    yield f"{8 * batch.ranks} ranks on more hosts, with {STRATEGIES[-1]},", more


def least_that_fits(
    config: TrainConfig, device: torch.device, local_ranks: int, free: int
) -> tuple[str, int] | None:
    """Flags and their need: the least sharding that fits, with other edits only if sharding is not enough."""
    useful = [flags for flags, edit in _EXACT_EDITS.items() if edit(config) != config]
    for count in range(len(useful) + 1):
        for chosen in combinations(useful, count):
            edited = config
            for flags in chosen:
                edited = _EXACT_EDITS[flags](edited)
            for flags, sharded in [("", edited), *_further_strategies(edited)]:
                if (need := need_of(sharded, device, local_ranks)) <= free:
                    return " ".join([flags, *chosen]).strip(), need
    return None
