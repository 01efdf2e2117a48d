"""DiLoCo's settings, and the replicas that it divides the ranks into."""

from gradslab.diloco.settings import OuterRule, Schedule
from gradslab.errors import UsageError
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.resolve.common import Notify
from gradslab.trainer.config.schema import DiLoCoConfig


def resolve_diloco(
    flags: Flags, ranks: int, local_ranks: int, iterations: int, notify: Notify
) -> DiLoCoConfig | None:
    if flags.diloco_interval is None:
        if idle := [key for key in flags.given if key.startswith("diloco_")]:
            raise UsageError(f"{flags.spellings[idle[0]]} needs --diloco-interval. Add that, or remove it.")
        return None
    if flags.ddp_impl != "local":
        raise UsageError("--diloco-interval does not work with --DDP-impl torch. Remove one.")
    size = flags.diloco_replica_size or (local_ranks if local_ranks < ranks else 1)
    if ranks % size:
        raise UsageError(
            f"Replicas of {size} ranks do not divide the {ranks} rank(s). Give a divisor as"
            " --diloco-replica-size."
        )
    if iterations < flags.diloco_interval and not flags.skip_train:
        notify(
            f"The run's {iterations} iteration(s) are fewer than --diloco-interval, so some of the weights"
            " that it evaluates and exports stay untrained. Lower the interval."
        )
    return DiLoCoConfig(
        Schedule.checked(flags.diloco_interval, flags.diloco_fragments, flags.diloco_delay),
        OuterRule.checked(flags.diloco_outer_lr, flags.diloco_outer_momentum, flags.diloco_mixing),
        replica_size=size,
        compression=None if flags.grad_compression == "none" else flags.grad_compression,
    )
