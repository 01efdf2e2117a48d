"""The output layer's loss, against plain autograd. tests/device runs the checks on devices."""

import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from gradslab.trainer.model import loss as loss_module
from gradslab.trainer.model.layers import linear
from gradslab.trainer.model.loss import LossPlan, OutputLoss, Targets, plan_loss
from tests.ranks import run_ranks
from tests.trainer.harness import CPU, NO_DROPOUT, column, pretrain

IDS, WIDTH, TOKENS = 300, 16, (3, 15)
ERRORS = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@contextmanager
def in_chunks(chunk):
    """Chunks and slices that do not divide the tokens."""
    with (
        mock.patch.object(loss_module, "plan_loss", lambda *arguments: LossPlan(chunk, 0)),
        mock.patch.dict(loss_module.SLICE_ELEMENTS, cpu=2000, accelerator=2000),
    ):
        yield


def example(dtype, device=CPU, widen=False, ids=IDS, tokens=TOKENS):
    generator = torch.Generator().manual_seed(0)
    layer = linear(WIDTH, ids, False, widen).to(device, dtype)
    layer.weight.data.copy_(torch.randn(ids, WIDTH, generator=generator) / 2)
    x = torch.randn(*tokens, WIDTH, generator=generator).to(device, dtype).requires_grad_()
    labels = torch.randint(ids, tokens, generator=generator).to(device)
    return x, layer, labels, (torch.rand(tokens, generator=generator) > 0.3).float().to(device)


def plain(x, layer, labels, mask, z_loss, scale):
    x, weight = (each.detach().cpu().double().requires_grad_() for each in (x, layer.weight))
    logits = F.linear(x, weight)
    losses = F.cross_entropy(logits.mT, labels.cpu(), reduction="none") + z_loss * logits.logsumexp(-1) ** 2
    summed = (losses if mask is None else losses * mask.cpu()).sum()
    return summed, *torch.autograd.grad(summed * scale, (x, weight))


def assert_near(found, expected, error, case=None):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.detach().cpu() - theirs).norm() < error * theirs.norm(), case


def check_gradients(device, dtypes=tuple(ERRORS), compiled=False):
    for case in itertools.product(dtypes, (None, 16), (0.0, 0.1), {False, device == CPU and not compiled}):
        dtype, chunk, z_loss, widen = case
        x, layer, labels, mask = example(dtype, device, widen)
        mask, loss = mask if z_loss else None, OutputLoss(z_loss, widen, compiled)
        with in_chunks(chunk):
            summed = loss(x, layer, Targets(labels, mask, torch.full((), 8.0, device=device)))
            with torch.no_grad():
                assert loss(x, layer, Targets(labels, mask)).item() == pytest.approx(summed.item())
            # Not the factor that was announced.
            found = summed, *torch.autograd.grad(summed * 3, (x, layer.weight))
        assert_near(found, plain(x, layer, labels, mask, z_loss, 3), ERRORS[dtype], case)


def test_the_loss_and_its_gradients_are_plain_autograds():
    check_gradients(CPU)


@pytest.mark.parametrize("chunk", [None, 16])
def test_under_autocast(chunk):
    x, layer, labels, mask = example(torch.float32)
    with in_chunks(chunk), torch.autocast("cpu", torch.bfloat16):
        summed = OutputLoss(0.0, False, False)(x, layer, Targets(labels, mask))
    found = summed, *torch.autograd.grad(summed, (x, layer.weight))
    expected = plain(x, layer, labels, mask, 0.0, 1)
    assert_near(found, expected, 2e-2)
    assert summed.dtype == torch.float32 and (found[1] - expected[1]).norm() > 1e-4 * expected[1].norm()


@pytest.mark.parametrize("chunk", [None, 2])
def test_fp16s_loss_scale_saves_the_small_chances_and_can_overflow(chunk):
    x, layer, labels, _ = example(torch.float16, tokens=(1, 4))
    with torch.no_grad():  # id 0 has a chance of about 1e-9
        x[..., 0], layer.weight[0], layer.weight[0, 0] = 1, 0, -14

    def gradient(scale):
        with in_chunks(chunk):
            summed = OutputLoss(0.0, False, False)(x, layer, Targets(labels, None, torch.tensor(scale)))
            return torch.autograd.grad(summed * scale, layer.weight)[0]

    assert_near([gradient(2.0**13)[0]], [plain(x, layer, labels, None, 0.0, 2.0**13)[2][0]], 0.03)
    assert not gradient(1.0)[0].any() and not gradient(2.0**20).isfinite().all()


@pytest.mark.parametrize("chunk", [None, 16])
def test_a_second_backward_is_refused(chunk):
    x, layer, labels, mask = example(torch.float32)
    with in_chunks(chunk):
        summed = OutputLoss(0.0, False, False)(x, layer, Targets(labels, mask))
    summed.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"inplace|forward again"):
        summed.backward()


def memory_changes(work):
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        work()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]


def peak_bytes(work):
    return max(itertools.accumulate(memory_changes(work)))


@pytest.mark.parametrize("widen", [False, True])
def test_the_peak_is_the_planned_one_and_under_a_quarter_of_whole_logits(widen):
    dtype = torch.bfloat16 if widen else torch.float32
    x, layer, labels, _ = example(dtype, widen=widen, ids=4096, tokens=(1, 2048))
    peak = peak_bytes(lambda: OutputLoss(0.0, widen, False)(x, layer, Targets(labels)).backward())
    whole = peak_bytes(lambda: F.cross_entropy(layer(x)[0].float(), labels[0]).backward())
    assert peak < whole / 4
    assert plan_loss(2048, 4096, WIDTH, dtype.itemsize, widen, CPU).peak_bytes == pytest.approx(
        peak, rel=0.15
    )


def train_both_ways(lines, folder):
    for (number, line), chunk in itertools.product(enumerate(lines), (None, 12)):
        with in_chunks(chunk):
            assert pretrain(f"{line} --run-dir {folder}/{number}-{chunk}") == 0, line


def assert_trained_alike(lines, folder):
    for (number, line), (name, kind) in itertools.product(
        enumerate(lines), [("loss", "train"), ("grad_norm", "train"), ("loss", "valid")]
    ):
        expected = pytest.approx(
            column(folder / f"{number}-None", name, kind), rel=1e-2 if "16" in line else 1e-4
        )
        assert column(folder / f"{number}-12", name, kind) == expected, line


@pytest.mark.parametrize("ranks", [1, 3])
def test_chunks_train_as_whole_logits_do_in_every_set_up(ranks, tmp_path, documents):
    untied, strategy = "--untie-embeddings-and-output-weights", "--data-parallel-sharding-strategy"
    ways = ["--fp16 --initial-loss-scale 1024 --calculate-per-token-loss --checkpoint-activations"]
    if ranks > 1:
        ways = [
            "--DDP-impl torch --bf16",
            f"{strategy} optim_grads --optimizer muon",
            f"{strategy} optim_grads_params --bf16 --checkpoint-activations",
            f"{strategy} optim_grads_params {untied} --full-validation --split 99,1,0",
        ]
    lines = [f"{documents} {NO_DROPOUT} --num-layers 1 --train-iters 2 --eod-mask-loss {way}" for way in ways]
    run_ranks(ranks, train_both_ways, lines, tmp_path)
    assert_trained_alike(lines, tmp_path)
