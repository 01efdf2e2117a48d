"""The outer loop of one model: counts the steps, and sends and merges each fragment in its turn."""

import logging
import weakref
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

from gradslab import _torch
from gradslab.agreement import by_rank
from gradslab.ddp.checksums import checksums
from gradslab.ddp.handle import Reducer
from gradslab.device import Readback, is_capturing
from gradslab.diloco import layout
from gradslab.diloco.fragment import Fragment
from gradslab.diloco.replicas import STEP_EQUALLY, Replicas
from gradslab.diloco.settings import OuterRule, Schedule
from gradslab.diloco.start import held_checksums
from gradslab.diloco.weights import OwnWeights
from gradslab.errors import ReplicaError, UsageError
from gradslab.tensors import overwrite

_log = logging.getLogger("gradslab")


@contextmanager
def _plain() -> Iterator[None]:
    """Other threads write to the tensors made here, which inference mode would forbid."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _close(fragments: list[Fragment], replicas: Replicas) -> None:
    for fragment in fragments:
        with suppress(RuntimeError):  # a peer has left already
            fragment.abandon()
    replicas.close()


class Place(NamedTuple):
    """How far the run has got."""

    steps: int = 0
    begun: bool = False
    """Until then the model's weights are the shared ones, and may be loaded or edited."""
    in_step: bool = False
    """Whether an optimizer has stepped, and another may follow in the same step."""


class OuterLoop:
    """All of the job's ranks call its methods together."""

    def __init__(
        self, reducer: Reducer, weights: OwnWeights, replicas: Replicas, schedule: Schedule, rule: OuterRule
    ) -> None:
        self.reducer, self.weights, self.replicas = reducer, weights, replicas
        self.schedule, self.rule = schedule, rule
        sizes = [extent.length for extent in weights.extents]
        self._plan = layout.plan(sizes, schedule.fragments, replicas.size)
        self.fragments = self.blank_fragments()
        self.place = Place()
        self.is_showing = False
        self._unread: deque[Readback] = deque()
        self._left_out: list[int] = []
        self.close = weakref.finalize(self, _close, self.fragments, replicas)

    def blank_fragments(self) -> list[Fragment]:
        with _plain():
            return [Fragment(blocks, self.weights, self.replicas) for blocks in self._plan]

    def resume(self, place: Place, fragments: list[Fragment]) -> None:
        """With nothing in flight."""
        self.place, self.fragments[:] = place, fragments

    def restart(self, *ignored: object) -> None:
        """After weights were loaded: the next step starts from them. Needs no other rank."""
        self.check_not_showing("load weights")
        self.place = Place()

    def check_not_showing(self, doing: str) -> None:
        if self.is_showing:
            raise UsageError(f"Cannot {doing} inside shared_weights(). Do it after the `with` block.")

    def before_step(self) -> None:
        self.check_not_showing("take a step")
        if not self.place.begun:
            self._begin()
            self.place = Place(begun=True)

    def note_partial_step(self) -> None:
        self.place = self.place._replace(in_step=True)

    def _begin(self) -> None:
        self.receive_all()
        self.replicas.meet("DiLoCo's first step")
        with _plain():
            for fragment in self.fragments:
                fragment.begin()
        self.check_equal()

    @_torch.never_compiled
    def step(self) -> None:
        if is_capturing(self.replicas.device):
            raise UsageError(
                "DiLoCo's work differs from step to step, so a graph cannot capture it. Pass "
                "auto_step=False, and call model.step() after each replay."
            )
        self.before_step()
        self.place = Place(steps := self.place.steps + 1, begun=True)
        with _plain():
            if (number := self.schedule.leaving(steps)) is not None:
                self.weights.check_still_frozen()
                self.fragments[number].send(steps)
            if (number := self.schedule.arriving(steps)) is not None:
                self._receive(self.fragments[number])
                self.fragments[number].merge(self.rule)

    def finish_step(self) -> None:
        if self.place.in_step:
            self.step()

    def _receive(self, fragment: Fragment) -> None:
        if (finite := fragment.receive(self.rule)) is not None and self.replicas.job.rank == 0:
            self._unread.append(Readback(finite))
        while self._unread and self._unread[0].ready():
            left_out = [index for index, counted in enumerate(self._unread.popleft().get()) if not counted]
            if left_out and left_out != self._left_out:
                _log.warning(
                    "DiLoCo has left out the change of %s, which is NaN or infinite. If that goes on, the "
                    "optimizer's state is spoilt there: load an earlier checkpoint.",
                    " and ".join(map(self.replicas.name, left_out)),
                )
            self._left_out = left_out

    def receive_all(self) -> None:
        """Leaves nothing in flight. The merges keep their turns."""
        with _plain():
            for fragment in self.fragments:
                self._receive(fragment)

    def settle(self, call: str) -> None:
        """Makes the fragments hold the shared weights as of now."""
        self.finish_step()
        self.replicas.meet(call)
        if len(set(steps := self.replicas.gather(self.place.steps))) > 1:
            counts = by_rank(f"{count} steps" for count in steps)
            raise ReplicaError(f"The ranks are out of step ({counts}). {STEP_EQUALLY}")
        if self.place.begun:
            self.receive_all()
        else:
            self._begin()

    def check_equal(self) -> None:
        """With nothing in flight. Waits for the device."""
        state = [tensor for each in self.fragments for tensor in (each.shared, each.momentum)]
        sums = checksums(state), held_checksums(self.weights, list(self.weights.frozen.values()))
        rows = self.replicas.gather([zlib.crc32(str(each).encode()) for each in sums])
        for column, what in enumerate(("shared", "frozen")):
            if unlike := self.replicas.unlike_first([row[column] for row in rows]):
                raise ReplicaError(
                    f"The {what} weights of {self.replicas.name(unlike[0])} are not those of replica 0. Load "
                    "and edit weights in the same way on every rank. model.state_dict() is one replica's "
                    "own, so resume with gradslab.load_checkpoint()."
                )

    def soundest_replica(self) -> int:
        """The first of those whose buffers hold the fewest values that are not finite."""
        buffers = self.weights.buffers()
        spoilt = int(sum((~each.isfinite()).sum().cpu() for each in buffers if each.is_floating_point()))
        kinds = zlib.crc32(str([(each.shape, each.dtype) for each in buffers]).encode())
        counts, all_kinds = zip(*self.replicas.gather([spoilt, kinds]), strict=True)
        if len(set(all_kinds)) > 1:
            raise ReplicaError(
                "The ranks' buffers differ in shape or type. Register caches with persistent=False."
            )
        firsts = counts[:: self.replicas.size]
        return firsts.index(min(firsts))

    def show(self) -> None:
        """Overwrites the model's weights and buffers with the shared ones."""
        with _plain():
            for fragment in self.fragments:
                fragment.show()
            self.weights.written()
            self.replicas.broadcast(self.weights.buffers(), self.soundest_replica())

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Errors name a call by its function, so this one has the public name."""
        if self.is_showing:
            yield
            return
        self.settle("shared_weights")
        weights, own = self.weights, {}
        everything = range(len(weights.parameters))
        with _plain():
            weights.visit_rounded(everything, lambda i, shard, _: own.update({i: shard.data.clone()}), False)
            buffers = [(buffer, buffer.clone()) for buffer in weights.buffers()]
        self.is_showing = True
        try:
            self.show()
            yield
        finally:
            self.is_showing = False
            with _plain():
                weights.visit_rounded(everything, lambda i, shard, _: shard.data.copy_(own.pop(i)), True)
                weights.written()
            for buffer, values in buffers:
                overwrite(buffer, values)
