"""The trainer against a plain PyTorch loop over the whole batch."""

import io
import re
from contextlib import redirect_stderr

import pytest
import torch
import torch.nn.functional as F

from gradslab.data import build_datasets, build_tokenizer
from gradslab.trainer.model.loss import OutputLoss
from tests.marks import exhaustive
from tests.ranks import Job, run_ranks
from tests.trainer.harness import NO_DROPOUT, TINY, column, command, fresh_model, pretrain, resolved, train

TWENTY = f"{NO_DROPOUT} --train-iters 20 --lr 3e-3 --lr-warmup-iters 3 --weight-decay 0.1 --eval-interval 20"


def plain_run(line, pieces=1):
    """Losses and gradient norms. The gradient is the mean over `pieces` of the batch, of each one's mean."""
    config, model = resolved(TINY, line), fresh_model(line)
    size, iterations = config.batch.sizes.final, config.batch.train_iters
    samples = build_datasets(config.data, build_tokenizer(config.tokenizer), (size * iterations, 1, 1), id)[0]
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    sgd = config.optimizer.optimizer == "sgd"
    optimizer = torch.optim.SGD(groups, momentum=0.9) if sgd else torch.optim.AdamW(groups)
    pooled, means, norms = [], [], []
    for done in range(iterations):
        ids = torch.from_numpy(samples.batch(range(done * size, (done + 1) * size)))
        mask = (ids[:, :-1] != 256) | (not config.batch.eod_mask_loss)
        losses = F.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:], reduction="none") * mask
        loss = (losses.view(pieces, -1).sum(1) / mask.view(pieces, -1).sum(1)).mean()
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        for group in optimizer.param_groups:
            group["lr"] = config.schedule.rate(done * size)
        optimizer.step()
        pooled.append((losses.sum() / mask.sum()).item())
        means.append(loss.item())
    return pooled if config.dialect.head else means, norms


def assert_same_run(folder, expected):
    assert column(folder) == pytest.approx(expected[0], abs=1e-4), folder
    assert column(folder, "grad_norm") == pytest.approx(expected[1], rel=1e-3), folder


@pytest.mark.parametrize("ranks", [1, exhaustive(2), 3])
def test_every_way_of_reducing_gives_the_losses_of_one_process(ranks, tmp_path):
    styles = ["", "--no-contigous-buffers-in-local-ddp", "--DDP-impl torch"]
    collectives = ["backend", "ring", "shm"] if ranks > 1 else ["auto"]
    lines = [f"{style} --collective {collective}" for collective in collectives for style in styles]
    lines += ["--no-use-distributed-optimizer --no-overlap-grad-reduce", "--no-share-weights"]
    common = f"{TWENTY} --micro-batch-size {6 // ranks} --bucket-cap-mb 0.03"
    train(*(f"{common} {line} --run-dir {tmp_path / str(n)}" for n, line in enumerate(lines)), ranks=ranks)
    expected = plain_run(TWENTY)
    assert expected[0][-1] < expected[0][0] - 1
    for number, line in enumerate(lines):
        assert_same_run(tmp_path / str(number), expected)
        validation = column(tmp_path / str(number), kind="valid")
        assert validation == pytest.approx(column(tmp_path / "0", kind="valid"), abs=1e-4)
        if ranks > 1 and "--collective" in line:
            assert column(tmp_path / str(number), "settings", "run")[0]["collective"] == line.split()[-1]


def test_masked_tokens_are_averaged_by_each_rule(tmp_path, documents):
    base = f"{TWENTY} --train-iters 6 {documents} --eod-mask-loss --family llama"
    rules = {"--calculate-per-token-loss": 1, "--optimizer sgd": 6, "--dialect megatron-23.06": 6}
    train(*(f"{base} {rule} --run-dir {tmp_path / str(n)}" for n, rule in enumerate(rules)), ranks=3)
    for number, (rule, pieces) in enumerate(rules.items()):
        assert_same_run(tmp_path / str(number), plain_run(f"{base} {rule}", pieces))
    assert column(tmp_path / "1")[0] != pytest.approx(column(tmp_path / "2")[0], abs=1e-5)


def test_16_bit_and_compressed_runs_stay_near_fp32(tmp_path):
    lines = {
        "bf16": "--bf16",
        "reused": "--bf16 --reuse-fp32-param",
        "narrow": "--bf16 --grad-reduce-in-bf16",
        "torch": "--bf16 --DDP-impl torch",
        "fp16": "--fp16 --initial-loss-scale 1024 --recompute-granularity full",
        "int8": "--grad-compression int8 --collective ring",
        "int8-sharded": "--grad-compression int8 --use-distributed-optimizer",
    }
    common = f"{TWENTY} --train-iters 8 --micro-batch-size 3"
    train(*(f"{common} {line} --run-dir {tmp_path / name}" for name, line in lines.items()), ranks=2)
    exact = plain_run(common)[0]
    for name in lines:
        assert column(tmp_path / name) == pytest.approx(exact, abs=0.03), name
        assert column(tmp_path / name) != pytest.approx(exact, abs=1e-6), name
    assert column(tmp_path / "reused") == column(tmp_path / "bf16")


def test_an_overflow_consumes_data_but_not_the_schedule(tmp_path, capsys):
    train(f"--fp16 --initial-loss-scale 4194304 --train-iters 12 --lr-warmup-iters 10 --run-dir {tmp_path}")
    skipped, scales = column(tmp_path, "skipped"), column(tmp_path, "loss_scale")
    assert skipped[:3] == [True] * 3 and not skipped[-1]
    assert scales[:3] == [2**22, 2**21, 2**20]
    updates = [skipped[: n + 1].count(False) for n in range(12)]
    assert column(tmp_path, "lr") == pytest.approx([1e-3 * done for done in updates])
    assert column(tmp_path, "consumed_samples") == list(range(12, 156, 12))
    assert re.findall(r"skipped iterations: +(\d+)", capsys.readouterr().out)[:3] == [
        "1",
        "1",
        str(sum(skipped[2:4])),
    ]


def pretrain_with_a_nan(line):
    """Rank 1's loss is NaN in its third forward pass."""
    factors, real = iter([1, 1, float("nan")] * (torch.distributed.get_rank() == 1)), OutputLoss.__call__
    OutputLoss.__call__ = lambda *arguments: real(*arguments) * next(factors, 1)
    raise SystemExit(pretrain("--micro-batch-size 4", line))


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_nan_names_its_rank(goes_on, tmp_path):
    line = f"--run-dir {tmp_path} {'--no-check-for-nan-in-loss-and-grad' * goes_on}"
    with Job(3, pretrain_with_a_nan, line) as job:
        assert job.wait(60) == [int(not goes_on)] * 3, job.output()
        output = job.output()
    assert output.count("Iteration 3 is skipped on all ranks: the gradients are not finite on rank 1.") == 1
    assert "Traceback" not in output
    assert [loss is None for loss in column(tmp_path)] == [False, False, True, *[False] * 3 * goes_on]
    assert ("number of nan iterations:   1" in output) == goes_on


def pretrain_compiled(line):
    """Dynamo traces as usual, and the graphs run without a C++ compiler."""
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph.forward):
        return pretrain(line), len(graphs)


def test_compiled_blocks_train_evaluate_and_sample(tmp_path):
    line = f"{TWENTY} --train-iters 4 --eval-interval 2"
    results = run_ranks(2, pretrain_compiled, f"{line} --compile --sample-tokens 5 --run-dir {tmp_path}")
    assert all(status == 0 and graphs > 0 for status, graphs in results)
    assert_same_run(tmp_path, plain_run(line))


def pretrain_with_a_broken_compiler():
    def backend(graph, inputs):
        raise FileNotFoundError("no Python.h")

    with torch.compiler.set_stance(force_backend=backend), redirect_stderr(io.StringIO()) as errors:
        return pretrain("--compile"), errors.getvalue()


def test_a_compiler_that_fails_is_named_without_a_traceback():
    ((status, errors),) = run_ranks(1, pretrain_with_a_broken_compiler)
    assert status == 1 and "Traceback" not in errors
    assert "--compile failed on rank 0. Remove the flag" in errors and "no Python.h" in errors


def test_ramp_up_and_the_token_limit(tmp_path):
    line = TINY.replace(
        "--train-iters 6", "--train-samples 100 --rampup-batch-size 4 4 16 --train-tokens 600"
    )
    assert command("pretrain", line, f"--run-dir {tmp_path}") == 0
    assert column(tmp_path, "consumed_samples") == [4, 8, 16, 28, 40]


def test_full_validation_covers_each_sample_once_at_any_rank_count(tmp_path):
    line = "--skip-train --full-validation --split 995,5,0 --init-method-std 0.2"
    train(f"{line} --micro-batch-size 4 --run-dir {tmp_path}", ranks=3)
    config = resolved(TINY, line)
    samples = build_datasets(config.data, build_tokenizer(config.tokenizer), (1, 0, 0), id)[1]
    ids = torch.from_numpy(samples.batch(range(len(samples))))
    expected = F.cross_entropy(fresh_model(line).eval()(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
    assert column(tmp_path, kind="valid") == pytest.approx([expected.item()], abs=1e-5)
    assert column(tmp_path) == []
