import numpy as np
import pytest
import torch

from gradslab.data import make_batch, sample_indices
from gradslab.errors import UsageError
from tests.data.support import CASES, GOLDEN, build


def test_masks_are_megatrons():
    case = CASES["eod_masks"]
    settings = {key: case[key] for key in ("split", "seq_length", "seed")}
    ids = build(GOLDEN / "u16a", requested=case["num_samples"], **settings)[0].batch(range(12))
    batch = make_batch(ids, 50256, None, True, True, True).to("cpu")
    assert batch.loss_mask.tolist() == case["masks"]["loss_mask"]
    assert batch.position_ids.tolist() == case["masks"]["position_ids"]
    keys = torch.arange(16)
    first = torch.tensor(case["masks"]["first_visible_key"])[:, None, :, None]
    assert torch.equal(batch.attention_mask, (keys >= first) & (keys <= keys[:, None]))


def test_a_plain_batch_has_no_masks():
    batch = make_batch(np.array([[1, 9, 2, 3]]), eod=9).to("cpu")
    assert (batch.tokens.tolist(), batch.labels.tolist()) == ([[1, 9, 2]], [[9, 2, 3]])
    assert batch.loss_mask is batch.position_ids is batch.attention_mask is None


def test_padding_is_not_learned():
    ids = np.array([[1, 9, 2, 7, 7]])
    batch = make_batch(ids, eod=9, pad=7, eod_mask_loss=True)
    assert batch.loss_mask.tolist() == [[1, 0, 0, 0]]
    assert batch.labels.tolist() == [[9, 2, 0, 0]]
    assert make_batch(ids, eod=9, pad=7).loss_mask.dtype == torch.float32
    assert make_batch(np.array([[1, 9, 2, 3]]), eod=9, pad=9).loss_mask.tolist() == [[0, 1, 1]]
    assert ids.tolist() == [[1, 9, 2, 7, 7]]


def deal(kind, length, start, stop, micro_batch, ranks, *options):
    return [
        int(index)
        for consumed in range(start, stop, micro_batch * ranks)
        for rank in range(ranks)
        for index in sample_indices(kind, length, consumed, micro_batch, ranks, rank, *options)
    ]


@pytest.mark.parametrize(("micro_batch", "ranks"), [(12, 1), (3, 2), (2, 3)])
def test_the_global_batch_does_not_depend_on_the_ranks(micro_batch, ranks):
    assert deal("single", 36, 24, 36, micro_batch, ranks) == list(range(24, 36))
    with pytest.raises(UsageError, match="ran out"):
        deal("single", 35, 24, 36, micro_batch, ranks)


@pytest.mark.parametrize("epoch", [0, 2])
def test_cyclic_order(epoch):
    def permutation(count):
        return torch.randperm(count, generator=torch.Generator().manual_seed(epoch))

    sharded = torch.stack([permutation(6).view(3, 2) + 6 * rank for rank in range(3)], 1)
    assert deal("cyclic", 23, 18 * epoch, 18 * epoch + 18, 2, 3) == sharded.flatten().tolist()
    shared = permutation(22)[:18].view(3, 2, 3).transpose(1, 2)
    assert deal("cyclic", 23, 18 * epoch, 18 * epoch + 18, 2, 3, False) == shared.flatten().tolist()


def test_cyclic_batches_stay_whole_after_a_change_of_ranks():
    assert len(set(deal("cyclic", 18, 16, 22, 2, 3))) == 6
    with pytest.raises(UsageError, match="too few"):
        sample_indices("cyclic", 5, 0, 2, 3, 0)
