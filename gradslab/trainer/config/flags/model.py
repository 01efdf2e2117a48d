"""The flags that say what is trained, and on which data."""

from gradslab.trainer.config.dialects import DIALECTS, HEAD
from gradslab.trainer.config.flags.declare import (
    OneOf,
    count,
    fraction,
    option,
    path,
    positive,
    seed,
    share,
    switch,
    switch_off,
)

DIALECT = [
    option("--dialect", OneOf(*DIALECTS), HEAD.name, "Whose rules apply where versions differ."),
    option("--family", OneOf("gpt", "llama"), "gpt", "The default model; pretrain_llama.py sets llama."),
    switch("--data-parallel-only", "Run a tensor-, pipeline- or context-parallel script on whole replicas."),
]

MODEL = [
    option("--num-layers", count, 4, "Transformer blocks.", announce=True),
    option("--hidden-size", count, 128, "Model width.", announce=True),
    option("--num-attention-heads", count, 4, "Query heads.", announce=True),
    option("--ffn-hidden-size", count, None, "MLP width; 4h, or about 8h/3 with --swiglu."),
    option("--kv-channels", count, None, "Width of a head; hidden size / heads."),
    switch("--group-query-attention", "Make --num-query-groups count."),
    option("--num-query-groups", count, 1, "Key and value heads, with --group-query-attention."),
    option("--num-key-value-heads", count, None, "Key and value heads, with no further switch."),
    option("--max-position-embeddings", count, None, "Longest context; the sequence length."),
    option(
        "--position-embedding-type",
        OneOf("learned_absolute", "rope", absolute="learned_absolute"),
        "learned_absolute",
        "How positions are encoded.",
    ),
    switch("--use-rotary-position-embeddings", "Rope. In megatron-23.06 the learned table stays too."),
    switch_off("--no-position-embedding", "position_table", "Drop the learned position table."),
    option("--rotary-base", positive, 10000.0, "Rope's frequency base."),
    option("--rotary-percent", share, 1.0, "Share of each head that rope turns."),
    switch("--use-rope-scaling", "Llama 3.1's rescaling of rope's frequencies."),
    option("--rope-scaling-factor", positive, 8.0, "Factor of that rescaling."),
    option("--normalization", OneOf("LayerNorm", "RMSNorm"), "LayerNorm", "Kind of norm."),
    option("--norm-epsilon --layernorm-epsilon", positive, 1e-5, "Constant inside the norm."),
    switch("--apply-layernorm-1p", "Store norm gains as offsets from 1."),
    switch("--swiglu", "Gated SiLU MLP."),
    switch_off("--no-add-gate", "swiglu", "Plain GELU MLP.", default=False),
    switch_off("--no-bias-gelu-fusion", "gelu_fusion", "GELU's erf form; with biases it is otherwise tanh."),
    switch_off("--disable-bias-linear", "bias", "No biases in linear layers."),
    switch("--add-bias-linear", "Biases in linear layers.", "bias", default=True),
    switch("--add-qkv-bias", "A bias in the QKV projection, even with --disable-bias-linear.", "qkv_bias"),
    switch("--qk-layernorm", "Normalise each query and key head, before rope."),
    switch_off("--untie-embeddings-and-output-weights", "tied", "Give the output its own matrix."),
    switch("--no-untie-embeddings-and-output-weights", "Share that matrix.", "tied", default=True),
    option("--make-vocab-size-divisible-by", count, 128, "Round embedding rows up to a multiple of this."),
    option("--pad-vocab-size-to", count, None, "Exact number of embedding rows."),
    option("--hidden-dropout", fraction, 0.1, "Dropout on embeddings and on each residual branch."),
    option("--attention-dropout", fraction, 0.1, "Dropout on attention weights."),
    option("--init-method-std", positive, 0.02, "Standard deviation of the initial weights."),
    option("--init-from-hf", path, None, "Start from a Hugging Face GPT-2 or Llama, by name or folder."),
]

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
