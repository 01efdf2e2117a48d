"""Corpora, tokenizers and Megatron's sample order. Nothing here communicates: every rank builds the same."""

from gradslab.data.batches import Batch, make_batch, sample_indices
from gradslab.data.build import DataConfig, build_datasets
from gradslab.data.indexed import IndexedDataset
from gradslab.data.samples import SampleSet
from gradslab.data.tokenizer import Tokenizer
from gradslab.data.tokenizer_choice import TOKENIZER_TYPES, TokenizerConfig, build_tokenizer
from gradslab.data.writer import IndexedWriter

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
