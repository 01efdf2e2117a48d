"""What the ranks shard, from Megatron's several flags for it."""

from gradslab.errors import UsageError
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.resolve.common import Notify, at_most_one


def _asked(flags: Flags, notify: Notify) -> tuple[str | None, str]:
    """The strategy, if any flag names one, and that flag."""
    at_most_one(flags, "use_megatron_fsdp", "use_torch_fsdp2")
    named, spellings = flags.sharding_strategy, flags.spellings
    if flags.use_torch_fsdp2:
        strategy = "optim_grads_params" if flags.reshard_after_forward else "optim_grads"
        if named not in (None, strategy):
            notify(f"As in Megatron, {spellings['sharding_strategy']} has no effect with --use-torch-fsdp2.")
        return strategy, spellings["use_torch_fsdp2"]
    if not flags.reshard_after_forward:
        notify(f"{spellings['reshard_after_forward']} has no effect without --use-torch-fsdp2.")
    if flags.use_megatron_fsdp:
        return named or "optim_grads_params", spellings["use_megatron_fsdp"]
    if flags.shard and named in (None, "no_shard"):  # Megatron reads the strategy only under its FSDP.
        return "optim", spellings["shard"]
    if named:
        return named, f"{spellings['sharding_strategy']} {named}"
    return (None if flags.shard is None else "no_shard"), ""


def resolve_sharding(flags: Flags, ranks: int, contiguous: bool, notify: Notify) -> tuple[str, int]:
    """The strategy, and the number of groups of ranks that each hold all the shards."""
    strategy, flag = _asked(flags, notify)
    local = flags.ddp_impl == "local"
    if strategy is None:
        # Sharded weights are gathered exactly, which would undo most of what compression saves.
        strategy = "optim" if local and contiguous and flags.grad_compression == "none" else "no_shard"
    elif strategy != "no_shard" and (flags.shard is False or not (local and contiguous)):
        key = "shard" if flags.shard is False else "contiguous"
        obstacle = flags.spellings[key] if local else "--DDP-impl torch"
        raise UsageError(f"{flag} does not work with {obstacle}. Remove one.")
    instances = flags.num_distributed_optimizer_instances
    if instances > 1 and (ranks % instances or strategy == "no_shard"):
        reason = f"it does not divide the {ranks} rank(s)" if ranks % instances else "nothing is sharded"
        notify(f"--num-distributed-optimizer-instances {instances} has no effect: {reason}.")
        instances = 1
    return (strategy, instances) if ranks > instances else ("no_shard", 1)
