import os
import signal

import pytest
import torch

from gradslab import save_checkpoint
from gradslab.trainer import pretrain as pretrain_module
from tests.ranks import Job
from tests.trainer.harness import (
    NO_DROPOUT,
    TINY,
    column,
    command,
    metrics,
    pretrain,
    saved_model,
    train,
    wait_until,
)

WARM = "--train-iters 8 --lr-warmup-iters 5 --lr-decay-iters 8"


def folder_flags(folder):
    return f"--save {folder} --load {folder}"


def assert_same_weights(one, other):
    torch.testing.assert_close(saved_model(one).state_dict(), saved_model(other).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ranks", "line"),
    [
        (1, "--dataloader-type cyclic"),
        (3, "--data-parallel-random-init --async-save"),
        (2, "--fp16 --initial-loss-scale 1048576 --loss-scale-window 2 --family llama"),
        (2, "--bf16 --reuse-fp32-param --grad-compression int8 --use-distributed-optimizer"),
        (3, "--DDP-impl torch --bucket-cap-mb 0.03"),
    ],
)
def test_resuming_is_bit_exact_with_dropout(ranks, line, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    common = f"{WARM} --hidden-dropout 0.2 --attention-dropout 0.2 {line}"
    stopping = f"{common} {folder_flags(broken)} --exit-interval 5"
    train(f"{common} --save {whole}", stopping, stopping, ranks=ranks)
    assert column(broken, "start_iteration", "run") == [0, 5]
    for name in ("loss", "lr", "grad_norm", "loss_scale", "consumed_samples"):
        assert column(broken, name) == column(whole, name)
    assert metrics(broken, "valid") == metrics(whole, "valid")
    assert_same_weights(whole, broken)


def test_a_run_moves_between_rank_counts_and_keeps_its_global_batch(tmp_path):
    moving = f"{WARM} {NO_DROPOUT} {folder_flags(tmp_path / 'moved')} --micro-batch-size 4 --exit-interval 3"
    train(moving, ranks=3)
    train(f"{moving} --DDP-impl torch", ranks=2)
    assert command("pretrain", TINY.replace("--global-batch-size 12", ""), moving) == 0
    train(f"{WARM} {NO_DROPOUT} --run-dir {tmp_path / 'whole'}")
    settings = column(tmp_path / "moved", "settings", "run")
    assert [(s["micro_batch_size"], s["global_batch_size"]) for s in settings] == [(4, 12), (3, 12), (4, 12)]
    assert column(tmp_path / "moved") == pytest.approx(column(tmp_path / "whole"), abs=1e-4)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A run of 8 iterations, with checkpoints at 4 and 8."""
    folder = tmp_path_factory.mktemp("source")
    train(f"{WARM} --save {folder} --save-interval 4")
    return folder


@pytest.mark.parametrize(
    ("line", "iteration", "consumed", "lr", "same_loss"),
    [
        ("", 5, 60, 0.01, True),
        ("--no-load-optim", 5, 60, 0.002, True),
        ("--no-load-rng", 5, 60, 0.01, False),
        ("--finetune", 1, 12, 0.002, False),
        ("--lr 0.5 --override-opt_param-scheduler", 5, 60, 0.5, True),
        ("--lr 0.5 --use-checkpoint-opt_param-scheduler", 5, 60, 0.01, True),
    ],
)
def test_what_each_flag_takes_from_the_checkpoint(source, line, iteration, consumed, lr, same_loss, tmp_path):
    train(f"{WARM} --load {source} --ckpt-step 4 --run-dir {tmp_path} {line}")
    first, original = metrics(tmp_path)[0], column(source)
    assert (first["iteration"], first["consumed_samples"], first["lr"]) == (
        iteration,
        consumed,
        pytest.approx(lr),
    )
    assert (first["loss"] == pytest.approx(original[4], abs=1e-6)) == same_loss
    assert first["loss"] < original[0] - 0.2


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--load {0} --lr 0.5", "lr was 0.01 and is 0.5. Add --override-opt_param-scheduler"),
        ("--load {0} --num-attention-heads 2", "num_heads was 4 and is 2"),
        ("--load {0} --optimizer sgd", "has --optimizer adam"),
        ("--load {0} --decoupled-lr 0.1 --dry-run", "trained without --decoupled-lr"),
        ("--load {0} --use-checkpoint-args --num-layers 3", "--num-layers (it has 2)"),
        ("--save {0}", "holds a run at iteration 8"),
    ],
)
def test_flags_that_do_not_fit_the_checkpoint(source, line, says, capsys):
    assert pretrain(WARM, line.format(source)) == 2
    assert says in capsys.readouterr().err


def test_muons_groups_stay_unless_its_state_is_left_out(tmp_path, capsys):
    line = f"--optimizer muon --train-iters 2 --eval-iters 0 {folder_flags(tmp_path)}"
    train(f"{line} --muon-no-split-qkv --exit-interval 1")
    assert pretrain(line) == 2
    assert "trained with --muon-no-split-qkv" in capsys.readouterr().err
    train(f"{line} --no-load-optim")


def test_the_model_can_come_from_the_checkpoint(source, tmp_path):
    line = f"--load {source} --use-checkpoint-args --finetune --seq-length 16 --train-iters 1 --eval-iters 0"
    assert command("pretrain", line, f"--save {tmp_path}") == 0
    assert saved_model(tmp_path).config == saved_model(source).config


@pytest.mark.parametrize(
    ("line", "reshuffled"),
    [("--train-iters 9", False), ("--seed 7", True), ("--train-iters 9000 --exit-interval 9", True)],
)
def test_a_reshuffle_is_announced(source, line, reshuffled, capsys):
    train(f"{WARM} --load {source} {line}")
    assert ("training data is reshuffled" in capsys.readouterr().out) == reshuffled


@pytest.mark.parametrize("beta", [0.999, 0.95])
def test_adam_settings_that_the_checkpoint_overrules_are_announced(source, beta, capsys):
    train(f"{WARM} --load {source} --adam-beta2 {beta}")
    assert ("optimizer settings win: betas was (0.9, 0.999)" in capsys.readouterr().out) == (beta != 0.999)


def test_keeping_the_last_ones_and_saving_no_optimizer(tmp_path, capsys):
    train(f"{folder_flags(tmp_path)} --save-interval 1 --keep-last 2 --no-save-optim --no-save-rng")
    assert sorted(path.name for path in tmp_path.glob("iter_*")) == ["iter_0000005", "iter_0000006"]
    assert pretrain(folder_flags(tmp_path)) == 2
    assert "Add --no-load-optim" in capsys.readouterr().err
    train(f"{folder_flags(tmp_path)} --no-load-optim --train-iters 7")
    assert column(tmp_path, "iteration")[-2:] == [6, 7]


def test_a_missing_checkpoint_can_be_a_reason_to_stop(tmp_path, capsys):
    train(f"{folder_flags(tmp_path)} --exit-on-missing-checkpoint")
    assert "has no checkpoint" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--finetune", "--skip-train"])
def test_random_weights_are_not_finetuned_or_evaluated_for_a_mistyped_folder(flag, tmp_path, capsys):
    assert pretrain(f"--load {tmp_path / 'typo'} {flag}") == 2
    assert f"{flag} would get random weights" in capsys.readouterr().err
    (tmp_path / "config.json").write_text("{}")
    assert pretrain(f"--load {tmp_path} {flag}") == 2
    assert "--init-from-hf" in capsys.readouterr().err


def test_the_first_launch_of_a_script_that_keeps_finetune_starts(tmp_path):
    train(f"{folder_flags(tmp_path)} --finetune --train-iters 2")
    assert column(tmp_path, "iteration") == [1, 2]


def test_a_run_does_not_resume_on_the_default_text(tmp_path, capsys):
    (book := tmp_path / "book.txt").write_text("All work and no play. " * 200)
    train(f"{folder_flags(tmp_path / 'run')} --data-path {book} --exit-interval 2")
    assert pretrain(folder_flags(tmp_path / "run")) == 2
    assert f"trained on {book}, and this run names no data" in capsys.readouterr().err


def test_an_interval_with_nowhere_to_save_is_announced(capsys):
    train("--save-interval 1 --train-iters 1")
    assert "Nothing will be saved: --save-interval needs --save" in capsys.readouterr().out


def test_another_programs_checkpoint_is_explained(tmp_path, capsys):
    save_checkpoint(tmp_path, torch.nn.Linear(2, 2), iteration=1)
    assert pretrain(f"--load {tmp_path}") == command(f"generate --load {tmp_path}") == 1
    assert capsys.readouterr().err.count("was not written by gradslab's trainer") == 2


def test_after_a_restart_the_jobs_own_checkpoint_wins(source, tmp_path, monkeypatch):
    line = f"--load {source} --finetune --save {tmp_path} --exit-interval 4"
    train(line)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    train(line)
    assert column(tmp_path, "iteration") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("number", "line", "reason"),
    [
        (signal.SIGINT, "", "Ctrl-C"),
        (signal.SIGTERM, "--exit-signal-handler --async-save", "SIGTERM"),
        (None, "--exit-duration-in-mins 0.002", "--exit-duration-in-mins"),
    ],
)
def test_one_ranks_wish_to_stop_saves_and_stops_all(number, line, reason, tmp_path):
    endless = f"--train-iters 50000 --log-interval 999 --eval-interval 999 --save {tmp_path} {line}"
    with Job(2, pretrain, endless, start_group=False) as job:
        log = tmp_path / "metrics.jsonl"
        wait_until(lambda: log.exists() and '"train"' in log.read_text())
        if number:
            os.kill(job.processes[0].pid, number)
        assert job.wait(60) == [0, 0], job.output()
        assert [job.result(0), job.result(1)] == [0, 0], job.output()
        last = column(tmp_path, "iteration")[-1]
        assert f"Stopped after iteration {last} for {reason}." in job.stdout(1)
    assert int((tmp_path / "latest_checkpointed_iteration.txt").read_text()) == last
    assert metrics(tmp_path, "test") == []


@pytest.mark.parametrize("source", ["data", "data/rows.csv"])
def test_a_run_of_the_first_readers_keeps_its_data(source, tmp_path, monkeypatch, capsys):
    """Its records name no version. They read all splits of a folder, and a CSV as one document."""
    (tmp_path / "data").mkdir()
    for name in ("train", "test"):
        lines = (f'{{"text": "{name} {number} {name * number}"}}\n' for number in range(40))
        (tmp_path / f"data/{name}.jsonl").write_text("".join(lines))
    (tmp_path / "data/rows.csv").write_text("id,text\n" + "".join(f"{n},row {n * n}\n" for n in range(300)))
    (tmp_path / "rows.txt").write_text((tmp_path / "data/rows.csv").read_text())
    whole = (
        f"{tmp_path}/data/test.jsonl {tmp_path}/data/train.jsonl"
        if source == "data"
        else tmp_path / "rows.txt"
    )
    describe = pretrain_module.describe_run

    def as_released(*arguments):
        record = describe(*arguments) | {"corpora": f"/elsewhere/{source}"}
        return {key: value for key, value in record.items() if key != "readers"}

    line = f"--eval-iters 0 --exit-interval 2 --save {tmp_path}/run --load {tmp_path}/run"
    with monkeypatch.context() as patch:
        patch.setattr(pretrain_module, "describe_run", as_released)
        train(f"{line} --data-path {whole}")
    train(*[f"{line} --data-path {tmp_path / source}"] * 2)
    assert "reshuffled" not in capsys.readouterr().out
    train(f"--eval-iters 0 --data-path {whole} --run-dir {tmp_path}/whole")
    assert column(tmp_path / "run") == column(tmp_path / "whole")
