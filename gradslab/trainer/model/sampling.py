"""Generates tokens one at a time, with a key-value cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import torch

from gradslab.data import Tokenizer
from gradslab.errors import UsageError
from gradslab.trainer.model.gpt import GPT
from gradslab.trainer.model.layers import KeyValueCache


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 1234


def choose(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise UsageError("The model's output is not finite. Use a checkpoint from before the run diverged.")
    if sampling.temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    chances = ((logits - logits[0]).double() / sampling.temperature).softmax(0)
    chances[chances.cumsum(0) - chances >= sampling.top_p] = 0
    return int(ids[torch.multinomial(chances, 1, generator=generator)])


@torch.no_grad()
def continuation(
    model: GPT, prompt: list[int], tokens: int, vocab_size: int, sampling: Sampling
) -> Iterator[int]:
    """When the context is full, it starts again from its later half."""
    window = min(model.config.max_positions, len(prompt) + tokens)
    generator = torch.Generator().manual_seed(sampling.seed)
    context = unseen = prompt[-window:]
    caches = [KeyValueCache(window) for _ in model.blocks]
    for _ in range(tokens):
        if len(context) > window:
            context = unseen = context[-max(1, window // 2) :]
            caches = [KeyValueCache(window) for _ in model.blocks]
        logits = model(torch.tensor([unseen], device=model.embedding.weight.device), caches=caches)
        unseen = [choose(logits[0, -1, :vocab_size].float().cpu(), sampling, generator)]
        context = context + unseen
        yield unseen[0]


def generate_text(
    model: GPT, tokenizer: Tokenizer, prompt: str, tokens: int, sampling: Sampling, stop_at_eod: bool
) -> str:
    """The prompt and what follows it."""
    ids = list(tokenizer.encode(prompt)) if prompt else []
    start = ids or [tokenizer.eod if tokenizer.bos is None else tokenizer.bos]
    new = continuation(model.eval(), start, tokens, tokenizer.vocab_size, sampling)
    documents = [ids]
    hub = model.config.hub
    ends = {tokenizer.eod, *(hub.end_ids if hub and hub.suits(tokenizer.eod) else ())}
    for token in takewhile(lambda token: not stop_at_eod or token not in ends, new):
        if token in ends:
            documents.append([])
        else:
            documents[-1].append(token)
    return "\n\n".join(tokenizer.decode(document) for document in documents)
