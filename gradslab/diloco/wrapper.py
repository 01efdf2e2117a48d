"""gradslab.DiLoCo."""

import inspect
import weakref
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from gradslab import _torch
from gradslab.agreement import run_on_all_ranks
from gradslab.comm.codecs import CODECS
from gradslab.comm.control import control_for
from gradslab.ddp import consistency
from gradslab.ddp.dropped import DroppedWrapper
from gradslab.ddp.hooks import ModuleHook
from gradslab.ddp.wrappers import LocalDDP
from gradslab.diloco.loop import OuterLoop
from gradslab.diloco.replicas import Replicas, ranks_in_replica, replica_group
from gradslab.diloco.settings import MIXING, OUTER_LR, OUTER_MOMENTUM, OuterRule, Schedule
from gradslab.diloco.start import equalize
from gradslab.diloco.steps import StepWatch
from gradslab.diloco.weights import OwnWeights, check_model
from gradslab.errors import ReplicaError, UsageError
from gradslab.runtime import as_timeout, group_for_wrapping

_INNER_OPTIONS = inspect.signature(LocalDDP).parameters.keys() - {"module", "process_group", "device_mesh"}


class DiLoCo(LocalDDP):
    """Replicas train apart, and share their changes once an interval: streaming DiLoCo (arXiv 2501.18512).

    It takes LocalDDP's place, and is one within each replica. All of the job's ranks construct it together,
    and get the first one's weights. The result is not that of data parallelism.

    Args:
        interval: the steps between two exchanges of a weight.
        replica_size: consecutive ranks in a replica. None makes it a host, or a rank if there is one host.
        compression: "bf16", "fp16" or "int8" between replicas. Within one, gradients stay exact.
        fragments: equal parts of the weights, which take turns. None is the interval, but at most 16.
        delay: the steps that are taken while a fragment travels. None is 1, or 0 with an interval of 1.
        outer_lr, outer_momentum: of the Nesterov SGD that applies the mean change to the shared weights.
        mixing: how much of its own weights a replica keeps when the shared ones arrive.
        auto_step: count the optimizers' steps. With False, call `step()` after each.
        options: LocalDDP's keywords, such as `sharding_strategy`, but no `process_group` or `device_mesh`.
    """

    def __init__(
        self,
        module: nn.Module,
        interval: int,
        *,
        replica_size: int | None = None,
        compression: str | None = None,
        fragments: int | None = None,
        delay: int | None = None,
        outer_lr: float = OUTER_LR,
        outer_momentum: float = OUTER_MOMENTUM,
        mixing: float = MIXING,
        auto_step: bool = True,
        **options: Any,
    ) -> None:
        first = next(module.parameters(), None) if isinstance(module, nn.Module) else None
        job = control_for(group_for_wrapping(None), None if first is None else first.device)
        job.meet("DiLoCo")
        checked: list[Any] = []

        def check() -> None:
            _check_choices(compression, auto_step, options)
            check_model(module)
            checked.append(Schedule.checked(interval, fragments, delay))
            checked.append(OuterRule.checked(outer_lr, outer_momentum, mixing))
            checked.append(ranks_in_replica(replica_size, job.hosts))
            checked.append(job.timeout if options.get("timeout") is None else as_timeout(options["timeout"]))

        run_on_all_ranks(job.gather_json, check)
        schedule, rule, size, timeout = checked
        agreed = vars(schedule) | vars(rule) | {"replica_size": size, "compression": compression}
        lines = [f"{name}={value}" for name, value in agreed.items()]
        lines += [
            f"{_torch.plain_name(n)} is trained" for n, p in module.named_parameters() if p.requires_grad
        ]
        if difference := consistency.first_difference(job, lines):
            raise ReplicaError(f"The ranks' DiLoCo differs ({difference}). Give all ranks the same.")
        group = replica_group(job, size, timeout)
        run_on_all_ranks(job.gather_json, partial(super().__init__, module, process_group=group, **options))
        try:
            consistency.check_same_model(job, module, self.reducer.options)
            weights, replicas = (
                OwnWeights(self.reducer),
                Replicas(job, size, compression, self.device, timeout),
            )
        except (UsageError, ReplicaError):
            super().detach()
            raise
        equalize(weights, replicas, self.reducer.options.buffers_at_start)
        loop = OuterLoop(self.reducer, weights, replicas, schedule, rule)
        self._watch: StepWatch | None = StepWatch(loop, auto_step)
        self._compression, self.reducer.outer = compression, self._watch
        loaded = module.register_load_state_dict_post_hook(ModuleHook(loop.restart))
        self._end = weakref.finalize(self, _end, loop, loaded)
        self._end.atexit = False  # type: ignore[misc]

    @property
    def _loop(self) -> OuterLoop:
        self.reducer.check_attached()
        return self._watch.loop  # type: ignore[union-attr]

    @partial(_torch.never_compiled, callees_too=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        return super().forward(*args, **kwargs)

    @_torch.never_compiled
    def _before_forward(self) -> None:
        if self._watch is not None and torch.is_grad_enabled() and self.training:
            self._watch.before_forward()

    def step(self) -> None:
        """With `auto_step=False`, ends a step: call it on every rank, also if the update was skipped."""
        if self._watch is not None and self._watch.counts:
            raise UsageError(
                "DiLoCo counts the optimizer's steps itself. To call step(), pass auto_step=False."
            )
        self._loop.step()

    def shared_weights(self) -> AbstractContextManager[None]:
        """A context, entered by all ranks, in which the model has the shared weights: to evaluate or export.

        Its buffers are the first replica's that has no NaN in them. The run goes on unchanged afterwards.
        """
        return self._loop.shared_weights()

    @property
    def steps(self) -> int:
        """Taken since the weights were last loaded, or since the start of the run that was resumed."""
        return self._loop.place.steps

    @property
    def replicas(self) -> int:
        """How many there are. `process_group` has the ranks of this one."""
        return self._loop.replicas.count

    @property
    def replica(self) -> int:
        """This rank's."""
        return self._loop.replicas.index

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent to other replicas."""
        return self._loop.replicas.bytes_sent

    def describe(self) -> str:
        replicas, schedule = self._loop.replicas, self._loop.schedule
        wire = f", {self._compression} on the wire" if replicas.across.lossy else ""
        within = f"; within a replica {super().describe()}" if replicas.size > 1 else ""
        return (
            f"DiLoCo on {replicas.count} x {replicas.size} ranks: {schedule.fragments} fragment(s) every "
            f"{schedule.interval} steps, with a delay of {schedule.delay}{wire}{within}"
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """This replica's own weights, except inside `shared_weights()`."""
        if self._watch is not None and _torch.checkpoint_options("get_model") and not self._loop.is_showing:
            raise UsageError(
                "DiLoCo's replicas differ, and torch.distributed.checkpoint would take them for equal. Use "
                "gradslab.save_checkpoint(), or for the weights alone, do this inside shared_weights()."
            )
        return super().state_dict(*args, **kwargs)

    def join_hook(self, **kwargs: Any) -> NoReturn:
        raise UsageError("DiLoCo does not work with Join. Give every rank the same number of steps.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_watch": None, "_end": None}

    def detach(self) -> nn.Module:
        """Returns the module, with the shared weights. Every rank must call it."""
        if self._watch is not None and self.reducer.attached:
            self._loop.check_not_showing("detach")
            self._loop.settle("detach")
            self._loop.show()
            self.reducer.detach()
        if self._watch is not None:
            self._watch = None
            self._end()
        return super().detach()


def _end(loop: OuterLoop, loaded: Any) -> None:
    """Sharded weights cannot be dropped without the other ranks, and then their loop goes on too."""
    reducer, dropped = loop.reducer, loop.reducer.attached
    reducer.drop()
    if not reducer.attached:
        loaded.remove()
        loop.close()
        reducer.outer = None
        if dropped and loop.replicas.size == 1 < loop.replicas.count:
            DroppedWrapper(loop.weights.names, loop.weights.parameters)


def _check_choices(compression: Any, auto_step: Any, options: dict[str, Any]) -> None:
    if compression not in (None, *CODECS):
        raise UsageError(f"compression is {compression!r}. Use one of: None, {', '.join(map(repr, CODECS))}.")
    if auto_step not in (True, False):
        raise UsageError(f"auto_step is {auto_step!r}. Give True or False.")
    if unknown := sorted(options.keys() - _INNER_OPTIONS):
        raise UsageError(
            f"DiLoCo has no option {unknown[0]}. It runs on all ranks, which replica_size divides, and takes "
            "LocalDDP's other keywords."
        )
