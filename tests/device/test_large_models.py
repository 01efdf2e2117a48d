"""The trainer's loss and attention on a device."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradslab.trainer.model.attention import Scope, flash_works
from tests import simdev
from tests.core.support import device
from tests.trainer import test_attention as attention
from tests.trainer import test_loss as loss


def check_kernels(has_flash):
    here = torch.device(device(), torch.accelerator.current_device_index())
    real = here.type != "sim"
    if here.type == "cuda":
        has_flash = torch.cuda.get_device_capability() >= (8, 0)
    flash = flash_works(torch.bfloat16, 8, here)
    assert has_flash in (flash, None)
    for dtype, uses_flash in {(torch.float32, False), (torch.bfloat16, flash)}:
        attention.check_against_a_dense_mask(here, dtype, uses_flash, stretch=17 if real else 1)
        attention.check_dropout(here, dtype, uses_flash)
    loss.check_gradients(here)
    if here.type == "cuda":
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):  # no unfused kernel
            attention.check_against_a_dense_mask(here, torch.float32, False)
            attention.check_against_a_dense_mask(here, torch.float16, flash)
    if not real:
        x, layer, labels, mask = loss.example(torch.bfloat16, here)
        documents, heads = attention.documents_of(attention.LENGTHS, here), attention.random_heads(2)
        heads = [each.to(here).requires_grad_() for each in heads[:3]]
        with simdev.count() as counts, loss.in_chunks(16):
            loss.OutputLoss(0.1, False, False)(x, layer, loss.Targets(labels, mask)).backward()
            Scope(documents, 7, flash).attend(*heads, 0.0).sum().backward()
        assert counts.operations and not counts.waits


def test_attention_and_the_loss_give_plain_results(on_device, request):
    on_device(
        1, check_kernels, {"nccl": True, "ascend": False}.get(request.node.callspec.params["on_device"])
    )
