"""Deals a run's samples to this rank."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gradslab.data import Batch, SampleSet, Tokenizer, build_datasets, make_batch, sample_indices
from gradslab.errors import UsageError
from gradslab.trainer.config.schema import BatchConfig, TrainConfig
from gradslab.trainer.model.attention import Documents
from gradslab.trainer.record import Progress

PREFETCH = 4
"""Micro-batches that wait in pinned memory for an accelerator."""


class MicroBatch(NamedTuple):
    tensors: Batch
    documents: Documents | None
    """None if attention may cross them."""

    def moved(self, move: Callable[[Any], Any]) -> "MicroBatch":
        documents = self.documents and replace(self.documents, on_device=move(self.documents.on_device))
        return MicroBatch(move(self.tensors), documents)


def requested_samples(batch: BatchConfig, head: bool) -> tuple[int, int, int]:
    """Megatron's requests, on which the order of the samples depends. 0 asks for one epoch."""
    due = batch.train_iters // batch.eval_interval + 1 - batch.start_eval_at_iter // batch.eval_interval
    evaluations = 1 if batch.skip_train and head else max(due, 0)
    valid = 0 if batch.full_validation else evaluations * batch.eval_samples
    return batch.train_samples, valid, batch.eval_samples


def _masked_id(config: TrainConfig, tokenizer: Tokenizer, notify: Callable[[str], None]) -> int | None:
    """The pad id, on which Megatron core takes no loss, and which its model reads as 0."""
    if config.dialect.mindspeed and config.tokenizer.type == "PretrainedFromHF":
        pad = tokenizer.eod if tokenizer.named_pad is None else tokenizer.named_pad
        if pad == tokenizer.eod:
            notify("As in MindSpeed-LLM, the end id counts as padding: it gets no loss, and is read as id 0.")
        return pad
    return tokenizer.pad if config.dialect.head and tokenizer.pad != tokenizer.eod else None


def _order(
    config: TrainConfig, tokenizer: Tokenizer, requested: tuple[int, int, int], notify: Callable[[str], None]
) -> dict[str, SampleSet | None]:
    try:
        sets = build_datasets(config.data, tokenizer, requested, notify)
    except MemoryError:
        raise UsageError(
            f"Memory ran out while ordering {requested[0]:,} training and {requested[1]:,} validation"
            " samples. Shorten the run, or lower --eval-iters."
        ) from None
    return dict(zip(("train", "valid", "test"), sets, strict=True))


class Feed:
    def __init__(
        self,
        config: TrainConfig,
        tokenizer: Tokenizer,
        start: Progress,
        rank: int,
        device: torch.device,
        notify: Callable[[str], None],
    ) -> None:
        batch = self._batch = config.batch
        self._rank, self._device = rank, device
        self._eod, self._pad = tokenizer.eod, _masked_id(config, tokenizer, notify)
        self.masks_tokens = batch.eod_mask_loss or self._pad is not None
        # Pinning uses the thread's current device. The thread starts with its first job, so never on a CPU.
        self._reader = ThreadPoolExecutor(1, "gradslab-data", torch.accelerator.set_device_index, (device,))
        train, valid, test = requested_samples(batch, config.dialect.head)
        needed = train
        if batch.sizes.steps or len(batch.sizes.every_size()) == 1:
            # More than Megatron asks for, under a step schedule or if the saved run had larger batches.
            left = batch.train_iters - start.iteration
            needed = max(train, batch.sizes.samples(left, start.consumed_samples))
        self._needed = (
            min(needed, batch.train_tokens // config.data.seq_length) if batch.train_tokens else needed
        )
        self.sets = _order(config, tokenizer, (train if batch.sizes.steps else needed, valid, test), notify)
        if train < needed and batch.sizes.steps and self._runs_out():
            notify(
                f"Megatron would run out of samples before the {needed:,} that --step-batch-size-schedule"
                " takes. More are asked for here, so their order differs."
            )
            self.sets = _order(config, tokenizer, (needed, valid, test), lambda repeated: None)

    def _runs_out(self) -> bool:
        return self._batch.dataloader_type == "single" and len(self.sets["train"] or ()) < self._needed

    def check_training_set(self) -> None:
        train = self.sets["train"]
        if train is None:
            raise UsageError("There is no training set. Give it a share in --split, or --train-data-path.")
        if self._runs_out():
            raise UsageError(
                f"The run needs {self._needed:,} samples, and the data has {len(train):,}. Put a weight"
                " before each path so that it can repeat, or shorten the run."
            )

    @property
    def fingerprint(self) -> str:
        """Equal for runs whose iterations hold the same samples."""
        batch, train = self._batch, self.sets["train"]
        if train is None:
            return ""
        if batch.dataloader_type == "single":
            return train.fingerprint
        return f"{train.fingerprint} cyclic {batch.micro_batch_size} {batch.ranks} {batch.data_sharding}"

    def micro_batches(self, which: str, consumed: int, count: int | None = None) -> Iterator[MicroBatch]:
        """This rank's share of the `count` samples after the first `consumed`, or of all that follow."""
        batch, samples = self._batch, self._set(which)
        size = batch.micro_batch_size if which == "train" else batch.eval_micro_batch_size
        stride = size * batch.ranks
        # An evaluation that runs out of samples starts again; training must not do so silently.
        wraps = which != "train" and batch.dataloader_type == "single"

        def indices(first: int) -> np.ndarray:
            chosen = sample_indices(
                batch.dataloader_type,
                first + stride if wraps else len(samples),
                first,
                size,
                batch.ranks,
                self._rank,
                batch.data_sharding,
            )
            return chosen % len(samples) if wraps else chosen

        if count is None:
            return self._load(samples, indices, itertools.count(consumed, stride))
        return self._load(samples, indices, range(consumed, consumed + count, stride))

    def whole_set(self, which: str) -> Iterator[MicroBatch]:
        """This rank's share of every sample. Ranks can get different amounts."""
        samples, size = self._set(which), self._batch.eval_micro_batch_size
        firsts = range(self._rank * size, len(samples), size * self._batch.ranks)
        return self._load(samples, lambda first: np.arange(first, min(first + size, len(samples))), firsts)

    def lacks_last_batch(self, which: str) -> bool:
        """Whether `whole_set` gives this rank one batch fewer than it gives rank 0."""
        batches = -(-len(self._set(which)) // self._batch.eval_micro_batch_size)
        return 0 < batches % self._batch.ranks <= self._rank

    def _set(self, which: str) -> SampleSet:
        samples = self.sets[which]
        if samples is None:
            raise LookupError(f"the run has no {which} set")
        return samples

    def _load(
        self, samples: SampleSet, indices: Callable[[int], np.ndarray], firsts: Iterable[int]
    ) -> Iterator[MicroBatch]:
        batch = self._batch

        def make(first: int) -> MicroBatch:
            ids, apart = samples.batch(indices(first).tolist()), batch.reset_attention_mask
            made = make_batch(
                ids, self._eod, self._pad, batch.eod_mask_loss, batch.reset_position_ids or apart
            )
            documents = Documents.of(made.position_ids) if apart and made.position_ids is not None else None
            return MicroBatch(
                made if batch.reset_position_ids else replace(made, position_ids=None), documents
            )

        if self._device.type == "cpu":  # a thread would only take the model's cores
            return map(make, firsts)
        pinned = self._prefetch(lambda first: make(first).moved(lambda part: part.pin_memory()), firsts)
        # Nothing writes to pinned memory again, and torch does not reuse it until the copy is done.
        return (each.moved(lambda part: part.to(self._device, non_blocking=True)) for each in pinned)

    def _prefetch(self, make: Callable[[int], MicroBatch], firsts: Iterable[int]) -> Iterator[MicroBatch]:
        """An error, such as the data's end, is raised only if its batch is asked for."""
        ahead: deque[Future[MicroBatch]] = deque()
        for first in firsts:
            ahead.append(self._reader.submit(make, first))
            if len(ahead) > PREFETCH:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
