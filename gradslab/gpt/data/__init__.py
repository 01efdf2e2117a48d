"""Corpora, tokenizers and Megatron's sample order. Nothing here communicates: every rank builds the same."""

from gradslab.gpt.data.batches import Batch, make_batch, sample_indices
from gradslab.gpt.data.build import DataConfig, build_datasets
from gradslab.gpt.data.indexed import IndexedDataset
from gradslab.gpt.data.samples import SampleSet
from gradslab.gpt.data.tokenizer import Tokenizer
from gradslab.gpt.data.tokenizer_choice import TOKENIZER_TYPES, TokenizerConfig, build_tokenizer
from gradslab.gpt.data.writer import IndexedWriter

__all__ = [
    "TOKENIZER_TYPES",
    "Batch",
    "DataConfig",
    "IndexedDataset",
    "IndexedWriter",
    "SampleSet",
    "Tokenizer",
    "TokenizerConfig",
    "build_datasets",
    "build_tokenizer",
    "make_batch",
    "sample_indices",
]
