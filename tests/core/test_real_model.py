"""A pretrained Hugging Face model against one process on the whole batch."""

from pydoc_data.topics import topics

import pytest
import torch

from gradslab import DistributedOptimizer, LocalDDP
from tests.core.support import rank, ranks
from tests.ranks import run_ranks

NAME = "distilbert/distilgpt2"


def train():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        module, tokenizer = (
            AutoModelForCausalLM.from_pretrained(NAME).eval(),
            AutoTokenizer.from_pretrained(NAME),
        )
    except OSError:
        return None
    batches = torch.tensor(tokenizer(topics["assignment"][:2000]).input_ids[:192]).view(4, 2, 24)
    if ranks() > 1:
        model = LocalDDP(module)
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, lr=1e-4, eps=1e-6)
    else:
        model, optimizer = module, torch.optim.AdamW(module.parameters(), lr=1e-4, eps=1e-6, fused=True)
    losses = []
    for ids in batches[:, rank() :: ranks()]:
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), [p.detach().flatten()[::997].clone() for p in module.parameters()]


def test_distilgpt2_trains_as_in_one_process():
    (alone,) = run_ranks(1, train, start_group=False, deadline=200)
    if alone is None:
        pytest.skip(f"{NAME} cannot be downloaded")
    first, second = run_ranks(2, train)
    torch.testing.assert_close((first[0] + second[0]) / 2, alone[0], rtol=0, atol=1e-4)
    torch.testing.assert_close(first[1], alone[1], rtol=0, atol=2e-5)
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)
