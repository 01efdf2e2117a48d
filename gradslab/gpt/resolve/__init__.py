"""From flags to a frozen config: defaults, dialects, and the checks that need several flags at once."""

from gradslab.gpt.resolve.batches import resolve_batches, resolve_schedule
from gradslab.gpt.resolve.data import resolve_data, resolve_tokenizer
from gradslab.gpt.resolve.run import resolve

__all__ = ["resolve", "resolve_batches", "resolve_data", "resolve_schedule", "resolve_tokenizer"]
