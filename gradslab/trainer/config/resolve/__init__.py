"""From flags to a frozen config: defaults, dialects, and the checks that need several flags at once."""

from gradslab.trainer.config.resolve.batches import resolve_batches, resolve_schedule
from gradslab.trainer.config.resolve.data import resolve_data, resolve_tokenizer
from gradslab.trainer.config.resolve.run import resolve

__all__ = ["resolve", "resolve_batches", "resolve_data", "resolve_schedule", "resolve_tokenizer"]
