"""The flags that say which data is trained on, and how it is read."""

from gradslab.arguments import count, path, seed
from gradslab.trainer.config.flags.declare import OneOf, option, switch, switch_off

TOKENIZER = [
    option("--tokenizer-type", str, None, "Megatron's name for it; else from the files given, or bytes."),
    option("--vocab-file", path, None, "GPT-2's vocabulary."),
    option("--merge-file", path, None, "GPT-2's merges."),
    option("--tokenizer-model --tokenizer-name-or-path", path, None, "SentencePiece or Hugging Face model."),
    option("--vocab-size", count, None, "Vocabulary of NullTokenizer."),
    switch_off("--tokenizer-not-use-fast", "fast_tokenizer", "Ask for Hugging Face's slow tokenizer."),
]

DATA = [
    option("--data-path", path, (), "Text files or .bin/.idx prefixes, each after its weight.", nargs="+"),
    option("--train-data-path", path, (), "The same, used whole for training.", nargs="+"),
    option("--valid-data-path", path, (), "The same, for validation.", nargs="+"),
    option("--test-data-path", path, (), "The same, for the final test.", nargs="+"),
    option("--split", str, None, "Train, validation and test shares of --data-path; 969,30,1."),
    switch("--mock-data", "Train on generated tokens."),
    option("--data-cache-path", path, None, "Where sample orders are cached."),
    option("--seq-length --encoder-seq-length", count, 128, "Input tokens in a sample.", announce=True),
    option("--seed", seed, 1234, "Seeds the weights, dropout and the sample order."),
    option("--dataloader-type", OneOf("single", "cyclic"), "single", "How samples are dealt to ranks."),
    switch_off("--no-data-sharding", "data_sharding", "With cyclic, permute over all ranks' samples."),
    switch("--eod-mask-loss", "No loss where the input ends a document."),
    switch("--reset-position-ids", "Positions restart with each document."),
    switch("--reset-attention-mask", "No attention across documents."),
]
