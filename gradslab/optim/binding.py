"""Builds an optimizer's parts for one model, as that is wrapped at the moment."""

from collections.abc import Callable

from gradslab.ddp.dtensors import leaf
from gradslab.ddp.protocol import Gradients
from gradslab.optim.grad_scaler import ShardUnscaler
from gradslab.optim.groups import Groups
from gradslab.optim.loss_scale import Scaler
from gradslab.optim.membership import Membership
from gradslab.optim.proof import Proofs
from gradslab.optim.saving import Saving
from gradslab.optim.segments import Segments
from gradslab.optim.updater import Updater
from gradslab.optim.view import StateView


class Binding:
    def __init__(
        self,
        gradients: Gradients,
        membership: Membership,
        proofs: Proofs,
        scaler: Scaler,
        groups: Callable[[], Groups],
        reuse_fp32_param: bool,
        skip_nonfinite: bool,
    ) -> None:
        self.gradients, self.membership = gradients, membership
        self.segments = segments = Segments(
            gradients, membership, proofs.needs_wholes, groups, reuse_fp32_param
        )
        segments.follow_groups()
        self.view = view = StateView(segments, gradients, membership)
        self.saving = Saving(gradients, membership, segments, view, scaler)
        self.updater = Updater(
            gradients, membership, segments, view, proofs, scaler, groups, self.saving, skip_nonfinite
        )
        self._unscaler = ShardUnscaler(gradients, self.updater, groups)

    def take_over(self, old: "Binding") -> None:
        """The state of an unsharded one, whose model has been wrapped since."""
        index_of, parameters = self.membership.index_of, old.membership.parameters
        states = {index_of.get(id(leaf(parameters[i]))): state for i, state in old.saving.states().items()}
        old.segments.load({})
        self.segments.load({index: state for index, state in states.items() if index is not None})
