"""Deals a run's samples to this rank."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

from gradslab.data import Batch, SampleSet, Tokenizer, build_datasets, make_batch, sample_indices
from gradslab.errors import UsageError
from gradslab.trainer.config.schema import BatchConfig, TrainConfig
from gradslab.trainer.record import Progress


def requested_samples(batch: BatchConfig, head: bool) -> tuple[int, int, int]:
    """Megatron's requests, on which the order of the samples depends. 0 asks for one epoch."""
    evaluation = batch.eval_iters * batch.sizes.final
    evaluations = 1 if batch.skip_train and head else batch.train_iters // batch.eval_interval + 1
    return batch.train_samples, 0 if batch.full_validation else evaluations * evaluation, evaluation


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
        self._eod, self._pad = tokenizer.eod, tokenizer.pad if config.dialect.head else None
        self.masks_tokens = batch.eod_mask_loss or self._pad is not None
        self.seconds = 0.0
        """Spent on making batches so far."""
        train, valid, test = requested_samples(batch, config.dialect.head)
        if len(batch.sizes.every_size()) == 1:
            # More than Megatron asks for, if the checkpoint's run had larger batches.
            train = max(
                train, start.consumed_samples + (batch.train_iters - start.iteration) * batch.sizes.final
            )
        self._needed = (
            min(train, batch.train_tokens // config.data.seq_length) if batch.train_tokens else train
        )
        sets = build_datasets(config.data, tokenizer, (train, valid, test), notify)
        self.sets = dict(zip(("train", "valid", "test"), sets, strict=True))

    def check_training_set(self) -> None:
        train = self.sets["train"]
        if train is None:
            raise UsageError("There is no training set. Give it a share in --split, or --train-data-path.")
        if self._batch.dataloader_type == "single" and len(train) < self._needed:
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

    def micro_batches(self, which: str, consumed: int, count: int) -> Iterator[Batch]:
        """This rank's share of the `count` samples after the first `consumed`."""
        batch, samples = self._batch, self._set(which)
        # An evaluation that runs out of samples starts again; training must not do so silently.
        wraps = which != "train" and batch.dataloader_type == "single"
        length = consumed + count if wraps else len(samples)
        for first in range(consumed, consumed + count, batch.micro_batch_size * batch.ranks):
            started = time.perf_counter()
            indices = sample_indices(
                batch.dataloader_type,
                length,
                first,
                batch.micro_batch_size,
                batch.ranks,
                self._rank,
                batch.data_sharding,
            )
            made = self._make(samples, indices % len(samples) if wraps else indices)
            self.seconds += time.perf_counter() - started
            yield made

    def whole_set(self, which: str) -> Iterator[Batch]:
        """This rank's share of every sample. Ranks can get different amounts."""
        samples, size = self._set(which), self._batch.micro_batch_size
        for first in range(self._rank * size, len(samples), size * self._batch.ranks):
            yield self._make(samples, np.arange(first, min(first + size, len(samples))))

    def _set(self, which: str) -> SampleSet:
        samples = self.sets[which]
        if samples is None:
            raise LookupError(f"the run has no {which} set")
        return samples

    def _make(self, samples: SampleSet, indices: np.ndarray) -> Batch:
        batch = self._batch
        switches = batch.eod_mask_loss, batch.reset_position_ids, batch.reset_attention_mask
        made = make_batch(samples.batch(indices.tolist()), self._eod, self._pad, *switches)
        return made if self._device.type == "cpu" else made.to(self._device)
