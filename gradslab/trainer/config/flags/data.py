"""The flags that say which data is trained on, and how it is read."""

import os

from gradslab.arguments import count, path, seed, stream
from gradslab.trainer.config.flags.declare import OneOf, option, switch, switch_off


def blend_item(text: str) -> str:
    """A path or a weight, or a whole blend that the shell has passed as one word."""
    if len(text.split()) < 2 or os.path.lexists(text):
        return path(text)
    for word in text.split():
        path(word)
    return text


TOKENIZER = [
    option("--tokenizer-type", str, None, "Megatron's name for it; else from the files given, or bytes."),
    option("--vocab-file", path, None, "GPT-2's vocabulary."),
    option("--merge-file", path, None, "GPT-2's merges."),
    option("--tokenizer-model --tokenizer-name-or-path", path, None, "SentencePiece or Hugging Face model."),
    option("--vocab-size", count, None, "Vocabulary of NullTokenizer."),
    switch_off(
        "--tokenizer-not-use-fast --tokenizer-hf-no-use-fast",
        "fast_tokenizer",
        "Ask for Hugging Face's slow tokenizer.",
    ),
]

DATA = [
    option(
        "--data-path", blend_item, (), "Raw data or .bin/.idx prefixes, each after its weight.", nargs="+"
    ),
    option("--train-data-path", blend_item, (), "The same, used whole for training.", nargs="+"),
    option("--valid-data-path", blend_item, (), "The same, for validation.", nargs="+"),
    option("--test-data-path", blend_item, (), "The same, for the final test.", nargs="+"),
    option("--data-args-path", path, None, "A file that holds the words of --data-path."),
    option(
        "--per-split-data-args-path", path, None, 'JSON with those words for "train", "valid" and "test".'
    ),
    option("--split", str, None, "Train, validation and test shares of --data-path; 969,30,1."),
    option("--json-keys", str, (), "The field of raw data that holds the text; text.", nargs="+"),
    switch("--append-eod", "End each raw document with the end id; always, except in MindSpeed's scripts."),
    switch("--mock-data", "Train on generated tokens."),
    option("--data-cache-path", stream, None, "Where sample orders are cached."),
    option("--seq-length --encoder-seq-length", count, 128, "Input tokens in a sample.", announce=True),
    option("--seed", seed, 1234, "Seeds the weights, dropout and the sample order."),
    option("--dataloader-type", OneOf("single", "cyclic"), "single", "How samples are dealt to ranks."),
    switch_off("--no-data-sharding", "data_sharding", "With cyclic, permute over all ranks' samples."),
    switch("--eod-mask-loss", "No loss where the input ends a document."),
    switch("--reset-position-ids", "Positions restart with each document."),
    switch("--reset-attention-mask", "No attention across documents."),
]
