"""The flags of `gradslab samples`, `generate` and `export`."""

from gradslab.arguments import amount, count, folder, index, limit, path, seed, share
from gradslab.trainer.config.flags import data, running, training
from gradslab.trainer.config.flags.declare import OneOf, option, switch

SAMPLES = {
    "Samples": [
        option("--which", OneOf("train", "valid", "test"), "train", "The set to print."),
        option("--first", index, 10, "How many samples to print."),
        switch("--decode", "Print each sample's text, as a JSON string."),
        option("--ranks", count, 1, "The run's ranks; they matter only without --global-batch-size."),
    ],
    "Dialect": running.DIALECT,
    "Tokenizer": data.TOKENIZER,
    "Data": data.DATA,
    "Length of the run, which the order depends on": training.BATCHES,
}

_CHECKPOINT = {
    "Checkpoint": [
        option("--load", path, None, "The folder that the run had as --save."),
        option("--ckpt-step", index, None, "Use this iteration rather than the newest."),
    ],
    "Tokenizer, if the run's files have moved": data.TOKENIZER,
}

GENERATE = {
    "Sampling": [
        option("--prompt", str, "", "The text to continue."),
        option("--tokens --max-new-tokens", limit, 200, "The most tokens to generate."),
        option("--temperature", amount, 0.8, "0 always takes the likeliest token."),
        option("--top-k", limit, None, "Sample among this many of the likeliest tokens."),
        option("--top-p", share, 1.0, "Sample among the likeliest tokens that have this much probability."),
        option("--seed", seed, 1234, "Seeds the sampling."),
        switch("--ignore-eod", "Go on past the end of a document."),
        option("--device", str, None, "cpu, cuda or npu; the accelerator when there is one."),
    ],
    **_CHECKPOINT,
}

EXPORT = {
    "Output": [
        option("--out", folder, None, "A new or empty folder."),
        option("--dtype", OneOf("fp32", "bf16", "fp16"), None, "Type of the weights; the run's."),
    ],
    **_CHECKPOINT,
}
