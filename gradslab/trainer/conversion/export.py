"""`gradslab export`: a checkpoint as a folder that Transformers loads with no custom code."""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from gradslab.data import Tokenizer
from gradslab.errors import CheckpointError, UsageError
from gradslab.optional import require
from gradslab.tensors import dtype_name
from gradslab.trainer.config.flags import parse_command
from gradslab.trainer.config.flags.commands import EXPORT
from gradslab.trainer.conversion.config_export import exported_config
from gradslab.trainer.conversion.families import family_of
from gradslab.trainer.conversion.importing import GENERATION_CONFIG, load_transformers_model
from gradslab.trainer.conversion.weights import exported_weights
from gradslab.trainer.model.gpt import GPT
from gradslab.trainer.model.precision import DTYPES
from gradslab.trainer.trained import load_trained

TOLERANCE = 1e-3
_PROBE = "It'S 12345 cafe\u0301s:  环形.\n\n x"


def main(argv: list[str]) -> int:
    flags = parse_command(argv, "export", "Writes a checkpoint as a Hugging Face model.", EXPORT)
    if not flags.out:
        raise UsageError("Give the folder to write with --out.")
    out = Path(flags.out).resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"--out {flags.out} already exists. Remove it, or choose a new or empty folder.")
    trained = load_trained(flags, torch.device("cpu"), "fp32", accept=family_of)
    dtype = DTYPES[flags.dtype or trained.dtype]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            _write(trained.model, trained.tokenizer, dtype, folder)
            difference = _check_logits(trained.model, folder)
            _check_tokenizer(trained.tokenizer, folder)
            os.replace(folder, out)
    except OSError as error:
        raise UsageError(
            f"Cannot write --out {flags.out}: {error.strerror}. Choose another folder."
        ) from error
    print(
        f"Exported iteration {trained.iteration} to {flags.out} as {family_of(trained.model.config)}."
        f" Transformers' logits differ from gradslab's by at most {difference:.1e}."
    )
    return 0


@torch.no_grad()
def _write(model: GPT, tokenizer: Tokenizer, dtype: torch.dtype, folder: Path) -> None:
    safetensors = require("safetensors.torch", "Exporting a model", "safetensors")
    # The check then sees the conversion, and not the rounding that was asked for.
    offset = 1 if model.config.norm_offset else 0
    for name, parameter in model.named_parameters():
        shift = offset if name.endswith("norm.weight") else 0
        parameter.copy_((parameter + shift).to(dtype).float() - shift)
    weights = {
        name: weight.to(dtype, memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, weight in exported_weights(model.config, model.state_dict()).items()
    }
    hub = model.config.hub
    if hub and not hub.suits(tokenizer.eod):
        _notify(
            f"The tokenizer ends documents with id {tokenizer.eod}, and the imported model did not."
            f" The export has the tokenizer's ids, and no {GENERATION_CONFIG}."
        )
        hub = None
    config = exported_config(model.config) | {
        "torch_dtype": dtype_name(dtype),
        "bos_token_id": tokenizer.eod if tokenizer.bos is None else tokenizer.bos,
        "eos_token_id": tokenizer.eod,
        "pad_token_id": tokenizer.pad,
        **(hub.token_ids if hub else {}),
    }
    if hub and hub.generation is not None:
        (folder / GENERATION_CONFIG).write_text(json.dumps(hub.generation, indent=2) + "\n")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    safetensors.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save_pretrained(str(folder))


@torch.no_grad()
def _check_logits(model: GPT, folder: Path) -> float:
    config = model.config
    shape = (2, min(64, config.max_positions))
    tokens = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    theirs = load_transformers_model(str(folder))(tokens).logits
    difference = (model(tokens)[..., : config.vocab_size] - theirs).abs().max().item()
    if not difference <= TOLERANCE:
        raise CheckpointError(
            f"Nothing was exported: Transformers' logits differ from gradslab's by {difference:.1e}, and"
            f" {TOLERANCE:g} is allowed. If the run diverged, choose an earlier checkpoint with --ckpt-step."
        )
    return difference


def _check_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """For some model types, qwen2 among them, AutoTokenizer applies that family's rules to any vocabulary."""
    if not (folder / "tokenizer.json").exists():
        return
    text = _PROBE if tokenizer.reads_prose else f"0 {tokenizer.eod}"
    transformers = require("transformers", "Exporting a model")
    declared, chosen = transformers.PreTrainedTokenizerFast, transformers.AutoTokenizer
    try:
        same = chosen.from_pretrained(folder).encode(text) == declared.from_pretrained(folder).encode(text)
    except Exception:  # The tokenizers library raises plain Exception.
        same = False
    if not same:
        _notify(
            "For this model type, AutoTokenizer gives other ids than the run's tokenizer. Load the tokenizer"
            " with PreTrainedTokenizerFast.from_pretrained."
        )


def _notify(text: str) -> None:
    print(f"notice: {text}", file=sys.stderr)
