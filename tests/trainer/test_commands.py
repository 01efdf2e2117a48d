"""The commands as a user meets them."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from gradslab import __version__
from gradslab.data import build_datasets, build_tokenizer
from gradslab.trainer.plan import summary as plan
from tests.ranks import Job, free_port
from tests.trainer.harness import (
    CPU,
    ROOT,
    TINY,
    column,
    command,
    pretrain,
    resolved,
    train,
    wait_until,
    words,
)

MANUAL = (
    "--DDP-impl local --num-layers 30 --hidden-size 4096 --num-attention-heads 32 --micro-batch-size 4"
    " --global-batch-size 8 --seq-length 2048"
)


def test_help_version_and_a_wrong_flag_do_not_wait_for_torch():
    program = (
        "import sys; from gradslab.cli import main\n"
        "print([main(line.split()) for line in ('--help', '--version', 'pretrian', 'pretrain --nope')])\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(f"gradslab {__version__}\n[0, 0, 2, 2]\n")
    assert "Did you mean pretrain?" in done.stderr


@pytest.mark.parametrize("name", ["pretrain", "samples", "generate", "export"])
def test_each_command_lists_its_flags(name, capsys):
    with pytest.raises(SystemExit) as stop:
        command(name, "--help")
    assert stop.value.code == 0 and "--tokenizer-type" in capsys.readouterr().out


def test_the_manuals_command_is_described_and_then_refused(capsys, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
    assert command("pretrain", MANUAL, "--dry-run --device cpu") == 0
    output = capsys.readouterr().out
    assert "6,051,364,864 parameters" in output and "8 = 4 samples x 1 rank(s) x 2 micro-batch(es)" in output
    assert "weights 22.54 GiB, gradients 22.54 GiB, optimizer 45.09 GiB" in output
    assert re.search("defaults: .*--lr 0.0003 .*--train-iters 1000", output)
    assert command("pretrain", MANUAL, "--device cpu") == 2
    refusal = capsys.readouterr().err
    assert re.search(r"needs about [\d.]+ GiB of cpu memory, and 1.\d+ GiB is free", refusal)
    assert "--recompute-granularity full saves" in refusal and "smaller --num-layers" in refusal


def test_a_gpu_job_is_planned_on_a_host_without_one(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pretrain("--dry-run --device cuda --hosts 2") == 2
    assert "--device-tflops" in capsys.readouterr().err
    assert pretrain("--dry-run --device cuda --hosts 2 --device-tflops 150") == 0
    output = capsys.readouterr().out
    assert "fp32 on cuda" in output and "prediction:" in output and "Compare the memory" in output


def test_following_the_advice_lowers_the_need():
    config = resolved(MANUAL)
    need = sum(plan.estimate(config, CPU, 1).values())
    assert plan.shortage(config, CPU, 1, need) is None
    edits = re.findall(r"  (--.*) saves", plan.shortage(config, CPU, 1, need - 1))
    assert len(edits) == 4
    assert all(plan.shortage(resolved(MANUAL, edit), CPU, 1, need - 1) is None for edit in edits)


def test_a_slower_link_predicts_a_slower_step(capsys):
    for link in ("100 --device-tflops 100", "1 --device-tflops 100"):
        assert (
            command(
                "pretrain",
                MANUAL,
                "--global-batch-size 64 --dry-run --hosts 4 --nproc-per-node 2",
                f"--bandwidth-gbit {link}",
            )
            == 0
        )
    assert pretrain("--dry-run --hosts 2") == 0
    output = capsys.readouterr().out
    fast, slow, tiny = (int(ms.replace(",", "")) for ms in re.findall(r"prediction: +([\d,]+) ms", output))
    assert "4 samples x 8 rank(s)" in output and tiny < fast < slow / 10


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--global-batch-size 7", "not a multiple"),
        ("--data-path no/such/file", "no/such/file"),
        ("--run-dir /proc/self/run", "On rank 2: Cannot write"),
        ("--num-layer 2", "Did you mean"),
    ],
)
def test_a_mistake_gets_one_message_from_three_ranks(line, says):
    with Job(3, pretrain, line, start_group=False) as job:
        assert job.wait(60) == [0] * 3, job.output()
        assert [job.result(rank) for rank in range(3)] == [2] * 3
        errors = "".join(job.stderr(rank) for rank in range(3))
    assert errors.startswith("gradslab: error: ") and errors.count("\n") == 1 and says in errors


def pretrain_on_own_copy(folder):
    return pretrain(f"--data-path {folder}/{os.environ['RANK']}.txt")


def test_ranks_with_different_data_are_refused(tmp_path):
    for rank, word in enumerate(["this ", "that "]):
        (tmp_path / f"{rank}.txt").write_text(word * 500)
    with Job(2, pretrain_on_own_copy, tmp_path) as job:
        job.wait(60)
        assert "has other training samples than rank 0" in job.stderr(1)


def test_a_blend_that_would_run_out_is_refused_before_training(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("word " * 100)
    assert command(f"preprocess --input {tmp_path}/a.txt --output-prefix {tmp_path}/a --workers 1") == 0
    assert pretrain("--split 1 --data-path", *[tmp_path / "a_text_document"] * 2) == 2
    output = capsys.readouterr()
    assert "a weight" in output.err and " iteration " not in output.out


@pytest.mark.parametrize(("which", "position"), [("train", 0), ("valid", 1), ("test", 2)])
def test_samples_prints_what_the_run_sees(which, position, documents, capsys):
    config = resolved(TINY, documents)
    tokenizer = build_tokenizer(config.tokenizer)
    expected = build_datasets(config.data, tokenizer, (72, 36, 12), id)[position].batch(range(3)).tolist()
    for extra, rows in (("", expected), ("--decode", list(map(tokenizer.decode, expected)))):
        assert command("samples", TINY, documents, f"--which {which} --first 3 {extra}") == 0
        assert list(map(json.loads, capsys.readouterr().out.splitlines())) == rows


def test_generate_continues_what_was_learnt(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("abcdefg" * 500)
    train(f"--data-path {tmp_path}/text.txt --train-iters 40 --micro-batch-size 12 --save {tmp_path}/run")
    capsys.readouterr()
    assert command(f"generate --load {tmp_path}/run --prompt cde --tokens 30 --temperature 0") == 0
    assert capsys.readouterr().out == ("cdefgab" * 5)[:33] + "\n"
    assert command(f"generate --load {tmp_path}/nothing") == 2
    assert "has no checkpoint" in capsys.readouterr().err


@contextmanager
def started(*parts):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    with psutil.Popen([sys.executable, *words(*parts)], cwd=ROOT, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    member.kill()


def test_the_launcher_restarts_a_killed_rank_and_stops_cleanly_on_ctrl_c(tmp_path):
    line = f"--nproc-per-node 2 --max-restarts 1 --train-iters 50000 --save-interval 5 --save {tmp_path}"
    with started("-m gradslab pretrain", TINY, line, "--log-interval 999 --eval-interval 999") as launcher:
        wait_until(lambda: (tmp_path / "latest_checkpointed_iteration.txt").exists())
        launcher.children()[0].kill()
        wait_until(lambda: '"train"' in "".join((tmp_path / "metrics.jsonl").read_text().split('"run"')[2:]))
        launcher.send_signal(signal.SIGINT)
        output = launcher.communicate(timeout=60)[0]
    assert launcher.returncode == 0 and "Traceback" not in output, output
    assert column(tmp_path, "start_iteration", "run")[1] >= 5
    last = (tmp_path / "latest_checkpointed_iteration.txt").read_text().strip()
    assert f"Stopped after iteration {last} for Ctrl-C" in output


def test_a_script_under_the_old_launcher():
    launcher = (
        f"-m torch.distributed.launch --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}"
    )
    with started(launcher, "pretrain_llama.py", TINY, "--distributed-backend nccl --use-flash-attn") as job:
        output = job.communicate(timeout=120)[0]
    assert job.returncode == 0, output
    assert "RMSNorm, rope" in output and "x 2 rank(s)" in output and "gloo" in output
    assert output.count("on test set") == 1
