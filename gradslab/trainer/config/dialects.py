"""Where Megatron's and AscendSpeed's versions give the same flags different meanings."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Dialect:
    name: str
    rules: Literal["head", "23.06", "ascendspeed"]
    """Whose splits, blends, loss averaging and log lines apply."""
    grouped_scalars: bool = False
    """TensorBoard names carry a group, as in `lm-loss-training/lm loss`."""

    @property
    def head(self) -> bool:
        return self.rules == "head"

    @property
    def ascendspeed(self) -> bool:
        return self.rules == "ascendspeed"

    @property
    def mindspeed(self) -> bool:
        return self.name == "mindspeed-llm"


HEAD = Dialect("megatron", "head")
MEGATRON_2306 = Dialect("megatron-23.06", "23.06")
ASCENDSPEED_08 = Dialect("ascendspeed-2023-08", "ascendspeed", grouped_scalars=True)
ASCENDSPEED_12 = Dialect("ascendspeed-2023-12", "ascendspeed")
MINDSPEED = Dialect("mindspeed-llm", "head")
"""Megatron core 0.12, with MindSpeed-LLM's changes."""
DEEPSPEED = Dialect("megatron-deepspeed", "23.06", grouped_scalars=True)
"""The data and the loop of Megatron 23.06, with today's meaning of the model's flags."""
DIALECTS = {
    dialect.name: dialect
    for dialect in (HEAD, MINDSPEED, DEEPSPEED, MEGATRON_2306, ASCENDSPEED_08, ASCENDSPEED_12)
}

_GATED = {"swiglu": True, "bias": False, "tied": False, "hidden_dropout": 0.0, "attention_dropout": 0.0}
_LLAMA = {**_GATED, "normalization": "RMSNorm", "position_embedding_type": "rope"}


def presets(dialect: Dialect, family: str) -> dict[str, Any]:
    """The defaults that differ from the declared ones, which are those of current Megatron's GPT."""
    defaults: dict[str, Any] = {} if dialect.head else {"check_for_nan": False}
    if dialect is ASCENDSPEED_12:
        return defaults | _GATED
    return defaults | _LLAMA if family == "llama" else defaults
