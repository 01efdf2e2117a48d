"""One of Megatron's checkpoints, in either format, as our model and optimizer take it."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from gradslab import DistributedOptimizer
from gradslab.errors import UsageError
from gradslab.shards import MASTER, NamedState, Shard
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.resolve.common import Notify
from gradslab.trainer.megatron import arguments, names
from gradslab.trainer.megatron.adam import SavedOptimizer, UnreadableError
from gradslab.trainer.megatron.buffers import same_values
from gradslab.trainer.megatron.by_rank import RankFiles
from gradslab.trainer.megatron.distributed import DistributedFiles
from gradslab.trainer.megatron.layout import RELEASE
from gradslab.trainer.megatron.pickles import drop_pages, reading, verify_archive
from gradslab.trainer.model.gpt import GPT


class MegatronCheckpoint:
    """The files are mapped, and tensors are put together one at a time. No call involves another rank."""

    def __init__(self, path: Path) -> None:
        self.path, self.release = path, path.name == RELEASE
        self.notices: tuple[str, ...] = ()
        with reading(path):
            self._files = _open(path)
            common = self._files.common
            if (common.get("checkpoint_version") or 0) < 2:
                raise UsageError(
                    f"{path} has a checkpoint_version below 2, whose attention is laid out otherwise. Load"
                    " and save it with a later Megatron."
                )
            self.arguments = arguments.arguments_of(common)
            arguments.check_supported(self.arguments, path)
            self.iteration = 0 if self.release else int(common["iteration"])
            self.has_optimizer = bool(common.get("optimizer"))
            self._shapes = dict(self._files.shapes)
            if self._output_is_a_copy():
                del self._shapes[names.OUTPUT]

    def _output_is_a_copy(self) -> bool:
        """The last stage of a pipeline saves its own copy of a tied embedding."""
        if names.OUTPUT not in self._shapes or self.arguments.get("untie_embeddings_and_output_weights"):
            return False
        return same_values(self._files.read(names.OUTPUT), self._files.read(names.EMBEDDING))

    def verify(self, rank: int, ranks: int, optimizer: bool) -> None:
        """Checks this rank's share of the checksums. What only the `optimizer` needs may be left out."""
        for file, data in self._files.archives(optimizer)[rank::ranks]:
            with reading(file):
                verify_archive(data())

    def record(self, flags: Flags) -> dict[str, Any]:
        """What the trainer would have recorded. `flags` stand in for the arguments that were not saved."""
        with reading(self.path):
            model = arguments.saved_model(self.arguments, self._shapes, flags, self.path)
            return arguments.saved_run(self._files.common, self.iteration) | {"model": asdict(model)}

    def check_describes_model(self, flags: Flags, notify: Notify) -> None:
        """For commands that take the model and the tokenizer from the checkpoint alone."""
        record, saved = self.record(flags), self.arguments
        model, stated = record["model"], flags.given.keys() | {key for key in saved if saved[key]}
        positions = (
            model["position_table"] or model["rotary_size"] or saved.get("position_embedding_type") == "none"
        )
        if not positions or "num_attention_heads" not in stated:
            raise UsageError(
                f"The arguments in {self.path} do not describe its model. Give `gradslab pretrain` the"
                " model's flags; the checkpoints that it saves describe themselves."
            )
        if not stated & {"tokenizer_type", "tokenizer_model", "tokenizer_name_or_path", "vocab_file"}:
            raise UsageError(f"{self.path} does not name its tokenizer. Give it, as with --tokenizer-model.")
        if model["rotary_size"] and not arguments.was_trained(saved):
            notify(
                f"A converter wrote {self.path}, and some leave settings at their defaults. Check that rope's"
                f" base is {model['rotary_base']:g} and the norm's epsilon {model['norm_epsilon']:g}."
            )

    def check_optimizer(self) -> None:
        """Raises now if the optimizer's state cannot be read."""
        with reading(self.path):
            for key in self._optimizer.keys:
                self._optimizer.read("final_norm.weight", key)

    @cached_property
    def _optimizer(self) -> SavedOptimizer:
        with reading(self.path):
            try:
                return self._files.optimizer(self._shapes)
            except UnreadableError as error:
                raise UsageError(
                    f"Cannot read the optimizer's state in {self.path}: {error}. Add --no-load-optim to go on"
                    " from the weights, with a new optimizer and warm-up."
                ) from None

    @torch.no_grad()
    def load_weights(self, model: GPT) -> None:
        parameters = dict(model.named_parameters())
        if strays := {name.replace(".gate.", ".up.") for name in self._shapes} ^ parameters.keys():
            raise UsageError(f"Only one of {self.path} and the model of these flags has {min(strays)}.")
        with reading(self.path):
            for name, parameter in parameters.items():
                parameter.copy_(self._tensor(name, None, model.config).view(parameter.shape))
                drop_pages()

    def load_optimizer(self, optimizer: DistributedOptimizer, model: GPT, scratch: torch.device) -> None:
        """Keeps only this rank's shards, on `scratch` until the optimizer has copied them."""
        saved, states = self._optimizer, {}
        narrow = model.embedding.weight.element_size() < 4
        sources: dict[str, str | None] = {key: key for key in saved.keys if key != MASTER}
        if narrow:  # without masters, the saved weights are the most exact
            sources[MASTER] = MASTER if MASTER in saved.keys else None
        with reading(self.path):
            step = {"step": torch.tensor(saved.step)} if "exp_avg" in saved.keys else {}
            for name, extent in optimizer.extents().items():
                state: dict[str, Any] = dict(step)
                for key, source in sources.items():
                    data = torch.empty(extent.length, dtype=torch.float32, device=scratch)
                    if extent.length:
                        whole = self._tensor(name, source, model.config).flatten()
                        data.copy_(whole[extent.offset : extent.offset + extent.length])
                        drop_pages()
                    state[key] = Shard(data, extent)
                states[name] = state
            groups = [
                group | {key: value for key, value in saved.settings.items() if key in group}
                for group in optimizer.named_state().groups
            ]
            shared = saved.loss_scale
        optimizer.load_named_state(NamedState(states, groups, shared), consume=True)

    def _tensor(self, name: str, state_key: str | None, config: ModelConfig) -> torch.Tensor:
        """A weight, or its state, with the rows in our order."""

        def read(part: str) -> torch.Tensor:
            tensor = self._files.read(part) if state_key is None else self._optimizer.read(part, state_key)
            if tensor.shape != self._shapes[part]:
                raise ValueError(f"{part} has the shapes {self._shapes[part]} and {tuple(tensor.shape)}")
            return tensor

        if ".up." in name and (gate := name.replace(".up.", ".gate.")) in self._shapes:
            return torch.cat([read(gate), read(name)])
        if ".qkv." not in name:
            return read(name)
        # Megatron's rows go group by group: its queries, its key, its value.
        groups = read(name).unflatten(0, (config.num_kv_heads, -1))
        parts = groups.split([size // config.num_kv_heads for size in config.qkv_sizes], 1)
        return torch.cat([part.flatten(0, 1) for part in parts])


def _open(path: Path) -> RankFiles | DistributedFiles:
    if any(path.glob("mp_rank_[0-9]*")):
        return RankFiles(path)
    if any(path.glob("*/.zarray")):
        raise UsageError(f"{path} is in the zarr format. Have Megatron save it as torch or torch_dist.")
    return DistributedFiles(path)
