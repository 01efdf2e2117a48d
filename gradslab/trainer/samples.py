"""`gradslab samples`: prints what a run with the same flags would see."""

import json
import sys

from gradslab.data import build_datasets, build_tokenizer
from gradslab.errors import UsageError
from gradslab.trainer.config.dialects import DIALECTS
from gradslab.trainer.config.flags import parse_command
from gradslab.trainer.config.flags.commands import SAMPLES
from gradslab.trainer.config.flags.parser import TRAINER_FLAGS
from gradslab.trainer.config.resolve import resolve_batches, resolve_data, resolve_tokenizer
from gradslab.trainer.loop.feed import requested_samples

_SUMMARY = (
    "Prints the first samples of a set, each as a JSON list of its S+1 token ids. The trainer's other flags"
    " are accepted too, so a script's whole command line can be pasted in."
)


def _notify(text: str) -> None:
    print(f"notice: {text}", file=sys.stderr)


def main(argv: list[str]) -> int:
    flags = parse_command(argv, "samples", _SUMMARY, SAMPLES, TRAINER_FLAGS)
    ranks = 1 if flags.global_batch_size else flags.nproc_per_node or flags.ranks
    batch = resolve_batches(flags, ranks, lambda notice: None)
    tokenizer = build_tokenizer(resolve_tokenizer(flags))
    requested = requested_samples(batch, DIALECTS[flags.dialect].head)
    sets = build_datasets(resolve_data(flags, _notify), tokenizer, requested, _notify)
    samples = sets[("train", "valid", "test").index(flags.which)]
    if samples is None:
        raise UsageError(
            f"There is no {flags.which} set. Give it a share in --split, or --{flags.which}-data-path."
        )
    if flags.dataloader_type == "cyclic":
        _notify("This is the set's own order. --dataloader-type cyclic permutes it again in each epoch.")
    if flags.first > len(samples):
        _notify(f"The set has only {len(samples)} samples.")
    for position in range(min(flags.first, len(samples))):
        ids = samples[position].tolist()
        print(json.dumps(tokenizer.decode(ids) if flags.decode else ids, ensure_ascii=False))
    return 0
