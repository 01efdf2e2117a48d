"""The other things that Megatron's forks mean by --load."""

import glob
import os
from dataclasses import replace

from gradslab.errors import UsageError
from gradslab.trainer.config.dialects import DIALECTS
from gradslab.trainer.config.flags.settings import Flags


def settle_load(flags: Flags) -> Flags:
    """Pai-Megatron-Patch takes its tokenizer from --load, and MindSpeed-LLM a Hugging Face model."""
    for key in ("patch_tokenizer_type", "enable_hf2mg_convert"):
        if key in flags.given and not flags.load:
            raise UsageError(f"{flags.spellings[key]} reads the folder of --load. Add that, or remove it.")
    if flags.patch_tokenizer_type and not flags.tokenizer_model:
        named = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": flags.load}
        flags = replace(flags, given={**flags.given, **named})
    holds_model = bool(flags.load) and os.path.isfile(os.path.join(flags.load, "config.json"))
    if flags.enable_hf2mg_convert and not holds_model:
        raise UsageError(
            f"--enable-hf2mg-convert needs a Hugging Face model, and --load {flags.load} has no config.json."
            " To continue a saved run, remove the flag."
        )
    # MindSpeed-LLM sees the weights, and converts them unasked.
    unasked = (
        holds_model and DIALECTS[flags.dialect].mindspeed and glob.glob("*.safetensors", root_dir=flags.load)
    )
    if not (flags.enable_hf2mg_convert or unasked):
        return flags
    if flags.init_from_hf:
        raise UsageError("--init-from-hf and --load both name a Hugging Face model. Keep one.")
    given = flags.without("load", "exit_on_missing_checkpoint").given
    return replace(flags, given={**given, "init_from_hf": flags.load})
