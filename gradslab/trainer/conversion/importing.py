"""--init-from-hf: reads safetensors and JSON only, and never a model's own code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from gradslab import open_weights
from gradslab.errors import UsageError
from gradslab.optional import require
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.conversion.config_import import imported_config
from gradslab.trainer.conversion.weights import imported_weights
from gradslab.trainer.model.gpt import GPT

GENERATION_CONFIG = "generation_config.json"


@contextmanager
def _reading(source: str) -> Iterator[Any]:
    transformers = require("transformers", "Reading a Hugging Face model")
    transformers.utils.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # The hub, the parsers and the validators share no base class.
        reason = " ".join(str(error).split()).rstrip(".")
        raise UsageError(
            f"Cannot load the Hugging Face model {source}: {reason}. Give the name or the folder of a GPT-2,"
            " Llama, Qwen2, Qwen3 or Mistral model that has config.json and safetensors weights."
        ) from error


def read_config(source: str) -> ModelConfig:
    with _reading(source) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        return imported_config(config.to_dict(), _generation_config(transformers, source))


def _generation_config(transformers: Any, source: str) -> dict[str, Any] | None:
    """As it is written: GenerationConfig would add its own version's defaults, and refuse some mixes."""
    try:
        path = transformers.utils.cached_file(source, GENERATION_CONFIG)
    except OSError:  # most older models have none
        return None
    try:
        settings = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise UsageError(f"its {GENERATION_CONFIG} is not JSON ({error})") from None
    if not isinstance(settings, dict):
        raise UsageError(f"its {GENERATION_CONFIG} is not a JSON object")
    return settings


def load_transformers_model(source: str) -> Any:
    with _reading(source) as transformers:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise UsageError(f"its files have no {min(report['missing_keys'])}")
        return model.eval()


def _folder_of(transformers: Any, source: str) -> Path:
    """Where the weights are, once the hub's have been downloaded."""
    try:
        return Path(transformers.utils.cached_file(source, "model.safetensors")).parent
    except OSError:
        index = Path(transformers.utils.cached_file(source, "model.safetensors.index.json"))
    for name in set(json.loads(index.read_bytes())["weight_map"].values()):
        transformers.utils.cached_file(source, name)
    return index.parent


@torch.no_grad()
def load_weights(model: GPT, source: str) -> None:
    """Holds one of their tensors at a time."""
    with _reading(source) as transformers:
        saved = open_weights(_folder_of(transformers, source))

    def read(name: str) -> torch.Tensor:
        spellings = [name, name.partition(".")[2]]  # A model saved without its head has no prefix.
        tied = model.config.tied and name.endswith(("wte.weight", "embed_tokens.weight"))
        found = [saved[each] for each in spellings + ["lm_head.weight"] * tied if each in saved]
        if not found:
            raise UsageError(f"its files have no {name}")
        if tied and not found[0].equal(found[-1]):
            raise UsageError("it has tie_word_embeddings, but its lm_head differs from its embedding")
        return found[0]

    parameters = dict(model.named_parameters())
    with _reading(source):
        for name, value in imported_weights(model.config, parameters, read):
            if value.shape != parameters[name].shape:
                shapes = f"{list(value.shape)} in its files and {list(parameters[name].shape)} by config.json"
                raise UsageError(f"the shape of {name} is {shapes}")
            parameters[name].copy_(value)
