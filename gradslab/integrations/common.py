"""What the frameworks' adapters share: the meaning of `shard=`, and the start of the health monitor."""

from typing import Any

from gradslab import UsageError, _torch, monitor_for, start_monitor
from gradslab.ddp.options import STRATEGIES
from gradslab.runtime import resolve_group, wait_for_peers


def resolve_sharding(shard: bool | str | None, options: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether the framework's optimizers are to be sharded, and LocalDDP's options with the strategy.

    True means "optim": it sends no more than plain DDP, and nothing while gradients accumulate. With None,
    the option `sharding_strategy` decides.
    """
    named = options.get("sharding_strategy")
    for name, value, flags in (("shard", shard, (True, False)), ("sharding_strategy", named, ())):
        if not (value is None or value in (*flags, *STRATEGIES)):
            choices = ", ".join(map(repr, (*flags, *STRATEGIES)))
            raise UsageError(f"{name} is {value!r}. Use one of: {choices}.")
    strategy = shard if isinstance(shard, str) else named or ("optim" if shard else None)
    shards = strategy not in (None, "no_shard")
    if named not in (None, strategy) or (shard in (True, False) and shard != shards):
        raise UsageError(f"shard={shard!r} contradicts sharding_strategy={named!r}. Give only one of them.")
    return shards, options | ({"sharding_strategy": strategy} if strategy else {})


def watch_ranks() -> None:
    """Have a dead or frozen rank named, at the timeout of the framework's group. Every rank calls it."""
    if (group := resolve_group(None)) is not None and group.size() > 1:
        seconds = _torch.group_timeout(group).total_seconds()
        wait_for_peers(group, lambda: start_monitor(None, seconds), line=None)


def mark_step(step: int) -> None:
    """For the message that names this rank, which otherwise says that it has not begun."""
    if (monitor := monitor_for(None)) is not None:
        monitor.mark(step)
