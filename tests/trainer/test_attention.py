"""Attention within documents and windows, against a dense mask. tests/device runs the checks on devices."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from gradslab.trainer.model import attention
from gradslab.trainer.model.attention import Documents, Scope, flash_works
from tests.trainer.harness import CPU
from tests.trainer.test_loss import memory_changes

LENGTHS = (1, 2, 3, 30, 4, 40)
"""Two rows of 40: short documents that share a piece, long ones, and a whole row."""


def documents_of(lengths, device):
    return Documents.of(torch.cat([torch.arange(length) for length in lengths]), device)


def dense(queries, keys, values, lengths, window):
    batch, heads, length, size = queries.shape
    owners = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).view(batch, 1, length)
    back = torch.arange(length)[:, None] - torch.arange(length)
    seen = (back >= 0) & (back < (window or length)) & (owners[..., None] == owners[..., None, :])
    keys, values = (each.repeat_interleave(heads // keys.shape[1], 1) for each in (keys, values))
    return (queries @ keys.mT / math.sqrt(size)).masked_fill(~seen, -math.inf).softmax(-1) @ values


def with_gradients(attend, tensors, device, dtype):
    *leaves, upstream = (each.to(device, dtype).requires_grad_() for each in tensors)
    mixed = attend(*leaves)
    return [each.detach().cpu().double() for each in (mixed, *torch.autograd.grad(mixed, leaves, upstream))]


def random_heads(groups, length=40, size=8):
    generator = torch.Generator().manual_seed(0)
    heads = (4, groups, groups, 4)
    return [torch.randn(2, length, n, size, generator=generator).bfloat16().transpose(1, 2) for n in heads]


def check_against_a_dense_mask(device, dtype, flash, stretch=1):
    """`stretch` makes every length that many times as long."""
    for lengths, window, groups in itertools.product((None, LENGTHS), (None, 1, 7), (4, 2)):
        tensors, window = random_heads(groups, 40 * stretch), window and 1 + (window - 1) * stretch
        every = [length * stretch for length in lengths or (40, 40)]
        scope = Scope(lengths and documents_of(every, device), window, flash)
        with mock.patch.object(attention, "PIECE", 8 * stretch):
            found = with_gradients(
                lambda *each, scope=scope: scope.attend(*each, 0.0), tensors, device, dtype
            )
        expected = with_gradients(
            lambda *each, a=(every, window): dense(*each, *a), tensors, CPU, torch.float64
        )
        error = 1e-4 if dtype == torch.float32 else 0.04
        torch.testing.assert_close(
            found, expected, rtol=error, atol=error, msg=f"{lengths} {window} {groups}"
        )


def check_dropout(device, dtype, flash):
    """The output is linear in the values, so their gradient shows whether backward dropped the same."""
    scope, tensors = Scope(documents_of(LENGTHS, device), 7, flash), random_heads(2)
    tensors[2], tensors[3] = tensors[2].abs(), tensors[3].abs()
    mixed, *_, for_values = with_gradients(lambda *each: scope.attend(*each, 0.5), tensors, device, dtype)
    whole = dense(*(each.double() for each in tensors[:3]), LENGTHS, 7)
    assert (mixed - whole).norm() > 0.2 * whole.norm() and 0.85 < mixed.mean() / whole.mean() < 1.15
    assert abs((mixed * tensors[3]).sum() / (for_values * tensors[2]).sum() - 1) < 2e-3


def test_pieces_give_what_a_dense_mask_does():
    check_against_a_dense_mask(CPU, torch.float32, flash=False)
    check_dropout(CPU, torch.float32, flash=False)
    assert not flash_works(torch.bfloat16, 8, CPU)


@pytest.mark.parametrize(("lengths", "window"), [(None, 64), ([8] * 512 + [4096], None), ([4096] * 2, 64)])
def test_masks_grow_no_faster_than_the_tokens(lengths, window):
    masks, kernel = {}, F.scaled_dot_product_attention

    def spy(queries, keys, values, mask, *rest, **named):
        masks[id(mask)] = 0 if mask is None else mask.numel()
        return kernel(queries, keys, values, mask, *rest, **named)

    scope, heads = Scope(lengths and documents_of(lengths, CPU), window, False), torch.zeros(2, 1, 4096, 1)
    with mock.patch.object(F, "scaled_dot_product_attention", spy):
        for _ in range(2):  # layers
            scope.attend(heads, heads, heads, 0.0)
    assert 0 < sum(masks.values()) <= 4096 * attention.PIECE


def test_a_windows_backward_allocates_in_proportion_to_the_length():
    def allocated(length):
        leaves = [each.float().requires_grad_() for each in random_heads(4, length)[:3]]
        with mock.patch.object(attention, "PIECE", 8):
            total = Scope(None, 8, False).attend(*leaves, 0.0).sum()
        return sum(max(change, 0) for change in memory_changes(total.backward))

    assert allocated(256) < 2.2 * allocated(128)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_pieces_on_another_device_get_boolean_masks_and_share_their_repeated_keys(lengths):
    """As Ascend's fused kernel needs them. It keeps the keys and values that it is given."""
    masks, kept = set(), {}

    def kernel(queries, keys, values, mask, *rest, **named):
        masks.add(None if mask is None else mask.dtype)
        kept.update({id(each.untyped_storage()): each.untyped_storage() for each in (keys, values)})
        return queries

    heads = [each.to("meta").requires_grad_() for each in random_heads(2)[:3]]
    scope = Scope(lengths and documents_of(lengths, "meta"), 16, False)
    with (
        mock.patch.object(F, "scaled_dot_product_attention", kernel),
        mock.patch.object(attention, "PIECE", 8),
    ):
        scope.attend(*heads, 0.0)
    assert masks == {None, torch.bool}
    assert sum(storage.nbytes() for storage in kept.values()) == 2 * heads[0].nbytes


def test_torchs_own_flash_operator_takes_the_call_and_compiles_into_one_graph():
    """On the meta device, which has torch's schema, shapes and derivative."""
    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, inputs: graphs.append(graph.code) or make_boxed_func(graph)
    )
    attend = torch.compile(lambda scope, *each: scope.attend(*each, 0.1), backend=backend, fullgraph=True)
    for lengths in (LENGTHS, (40, 40), (20, 20, 40)):
        leaves = [each.to("meta").requires_grad_() for each in random_heads(2)[:3]]
        attend(Scope(documents_of(lengths, "meta"), 7, True, True), *leaves).sum().backward()
        assert [leaf.grad.shape for leaf in leaves] == [leaf.shape for leaf in leaves]
    # Forward and backward, for any number of documents.
    assert len(graphs) == 2 and all("_flash_attention_" in graph for graph in graphs)
