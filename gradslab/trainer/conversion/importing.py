"""--init-from-hf: reads safetensors and JSON only, and never a model's own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradslab.errors import UsageError
from gradslab.optional import require
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.conversion.families import imported_config, imported_weights
from gradslab.trainer.model.gpt import GPT


@contextmanager
def _reading(source: str) -> Iterator[Any]:
    transformers = require("transformers", "Reading a Hugging Face model")
    transformers.utils.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # The hub, the parsers and the validators share no base class.
        reason = " ".join(str(error).split()).rstrip(".")
        raise UsageError(
            f"Cannot load the Hugging Face model {source}: {reason}. Give the name or the folder of a GPT-2"
            " or Llama model that has config.json and safetensors weights."
        ) from error


def read_config(source: str) -> ModelConfig:
    with _reading(source) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        return imported_config(config.to_dict())


def load_transformers_model(source: str, dtype: torch.dtype = torch.float32) -> Any:
    with _reading(source) as transformers:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        if report["missing_keys"]:
            raise UsageError(f"its files have no {min(report['missing_keys'])}")
        return model.eval()


def load_weights(model: GPT, source: str) -> None:
    theirs = load_transformers_model(source, model.embedding.weight.dtype)
    model.load_state_dict(imported_weights(model.config, theirs.state_dict()))
