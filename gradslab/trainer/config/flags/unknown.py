"""What to say about a word that is no flag of the command."""

import os
from collections.abc import Iterable, Mapping

from gradslab.arguments import near_miss

_OF_OTHER_PROGRAMS = {
    **dict.fromkeys(
        ("--nnodes", "--node-rank", "--master-addr", "--master-port", "--rdzv-backend", "--rdzv-endpoint"),
        "is torchrun's. Put it before the script: torchrun FLAGS pretrain_gpt.py ...",
    ),
    **dict.fromkeys(
        ("--input", "--encoding", "--skip-missing-text", "--literal-quotes"),
        "belongs to gradslab preprocess. Run that first, and give its output to --data-path.",
    ),
}

ABSENT = {
    "mixtures of experts": "--moe- --expert- --ep- --overlap-moe-",
    "fp8, fp4 and quantization": "--fp8- --no-fp8- --disable-fp8- --fp4- --kitchen- --use-kitchen- --qad-",
    "reinforcement learning": "--rl- --no-rl- --grpo- --langrl- --perform-rl-",
    "serving": "--inference- --no-inference-",
    "other kinds of model": "--bert- --retro- --retriever- --biencoder- --ict- --vision- --dino- --img-",
    "other kinds of layer": "--mamba- --mla- --mtp- --mhc- --gdp- --dsa- --no-dsa- --disable-dsa-",
    "distillation and ModelOpt": "--export- --logits- --kd- --modelopt- --finetune-hf- --finetune-data-",
    "filling in the middle": "--fim-",
    "LoRA": "--lora- --qlora",
    "restarts inside a process": "--inprocess-",
    "injecting faults": "--fault-injector-",
    "weights sharded by tensor parallelism": "--gtp-",
}
"""Upstream's features that have dozens of flags each, by how those start."""


def explain_unknown(leftovers: Iterable[str], known: Iterable[str]) -> list[str]:
    names = {_plain(name): name for name in known}
    problems, after_flag = [], False
    for word in leftovers:
        if word.startswith("--"):
            name, after_flag = word.partition("=")[0], True
            problems.append(f"{name} {_explain(_plain(name), names)}")
        elif not after_flag:
            flag = "--data-path" if "--data-path" in names else "--load"
            remedy = f"Put {flag} before it" if os.path.exists(word) else "Remove it"
            problems.append(f"{word!r} belongs to no flag. {remedy}, or quote a value that has spaces.")
    return problems


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")


def _explain(name: str, known: Mapping[str, str]) -> str:
    if "--data-path" in known and name not in known:
        if name in _OF_OTHER_PROGRAMS:
            return _OF_OTHER_PROGRAMS[name]
        for feature, starts in ABSENT.items():
            if name.startswith(tuple(starts.split())):
                return f"is for {feature}, which gradslab does not support. Remove it."
    nearest = near_miss(name, known)
    return "is not a flag. " + (f"Did you mean {known[nearest]}?" if nearest else "--help lists them.")
