"""Which samples a rank takes next, and the tensors made from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from gradslab.errors import UsageError

if TYPE_CHECKING:  # imported on use: preprocessing workers start without torch
    import torch


def sample_indices(
    kind: str,
    length: int,
    consumed: int,
    micro_batch: int,
    ranks: int,
    rank: int,
    data_sharding: bool = True,
) -> np.ndarray:
    """This rank's next micro-batch, after all ranks together have taken `consumed` samples."""
    if kind == "cyclic":
        return _cyclic(length, consumed, micro_batch, ranks, rank, data_sharding)
    if kind != "single":
        raise UsageError(f"--dataloader-type {kind} is not supported. Use single or cyclic.")
    if consumed + ranks * micro_batch > length:
        raise UsageError(
            f"The data ran out after {consumed:,} of its {length:,} samples. Give each corpus in --data-path "
            "a weight, so that it can repeat, or use --dataloader-type cyclic."
        )
    return np.arange(micro_batch) + consumed + rank * micro_batch


def _cyclic(length: int, consumed: int, micro_batch: int, ranks: int, rank: int, sharded: bool) -> np.ndarray:
    usable = length - length % (micro_batch * ranks)
    if usable == 0:
        raise UsageError(
            f"The data has {length} samples, too few for a micro-batch of {micro_batch} on {ranks} ranks. "
            "Lower --micro-batch-size or --seq-length, or add data."
        )
    epoch, offset = divmod(consumed, usable)
    # After a resume at another rank count, a micro-batch can straddle the end of the epoch: it wraps.
    if sharded:
        share = usable // ranks
        places = offset // ranks + np.arange(micro_batch)
        return rank * share + _permutation(share, epoch).take(places, mode="wrap")
    places = offset + rank + ranks * np.arange(micro_batch)
    return _permutation(length - length % micro_batch, epoch).take(places, mode="wrap")


@lru_cache(maxsize=3)  # training, validation and test
def _permutation(count: int, seed: int) -> np.ndarray:
    import torch

    return torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu").numpy()


@dataclass(frozen=True)
class Batch:
    """A field is None where the plain thing applies: every loss counts, positions 0..S-1, a causal mask."""

    tokens: torch.Tensor  # int64 [b, s]
    labels: torch.Tensor  # int64 [b, s]
    loss_mask: torch.Tensor | None = None  # float32 [b, s]
    position_ids: torch.Tensor | None = None  # int64 [b, s]
    attention_mask: torch.Tensor | None = None  # bool [b, 1, s, s], True where a query may see a key

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Batch:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        return Batch(**{name: change(tensor) for name, tensor in vars(self).items() if tensor is not None})


def _document_mask(positions: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """`starts` holds, for each token, the position where its document begins."""
    mask = positions >= starts[:, None, :, None]
    mask &= positions <= positions[:, None]
    return mask


def make_batch(
    ids: np.ndarray,
    eod: int,
    pad: int | None = None,
    eod_mask_loss: bool = False,
    reset_position_ids: bool = False,
    reset_attention_mask: bool = False,
) -> Batch:
    """Inputs, labels and masks from rows of S + 1 ids. The three switches look at the inputs."""
    import torch

    tokens, labels = (np.array(part, np.int64, order="C") for part in (ids[:, :-1], ids[:, 1:]))
    extras: dict[str, np.ndarray] = {}
    if eod_mask_loss:
        extras["loss_mask"] = (tokens != eod).astype(np.float32)
    if reset_position_ids or reset_attention_mask:
        positions = np.arange(tokens.shape[1])
        starts = np.zeros_like(tokens)
        starts[:, 1:] = np.maximum.accumulate((tokens[:, :-1] == eod) * positions[1:], axis=1)
        if reset_position_ids:
            extras["position_ids"] = positions - starts
        if reset_attention_mask:
            extras["attention_mask"] = _document_mask(positions, starts)
    if pad is not None:
        extras["loss_mask"] = extras.get("loss_mask", np.float32(1)) * (labels != pad)
        tokens[tokens == pad] = labels[labels == pad] = 0  # as Megatron does
    tensors = {name: torch.from_numpy(values) for name, values in extras.items()}
    return Batch(torch.from_numpy(tokens), torch.from_numpy(labels), **tensors)
