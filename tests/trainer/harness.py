"""Runs the commands in this process or on real ranks, and reads what they leave behind."""

import json
import shlex
import time
from pathlib import Path

import torch

from gradslab import cli, load_checkpoint
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.flags import parse
from gradslab.trainer.config.resolve import resolve
from gradslab.trainer.model.gpt import build_model, initialize
from tests.ranks import run_ranks

CPU = torch.device("cpu")
FIXTURES = Path(__file__).parent / "fixtures"
ROOT = Path(__file__).parents[2]

TINY = (
    "--device cpu --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16"
    " --micro-batch-size 2 --global-batch-size 12 --train-iters 6 --lr 1e-2 --split 90,5,5"
    " --log-interval 2 --eval-interval 3 --eval-iters 1"
)
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"


def words(*parts):
    return [word for part in parts for word in shlex.split(str(part))]


def command(*parts):
    return cli.main(words(*parts))


def pretrain(*parts):
    """The exit status of a tiny run. Later flags win."""
    return command("pretrain", TINY, *parts)


def pretrain_each(*command_lines):
    return [pretrain(line) for line in command_lines]


def train(*command_lines, ranks=1):
    """Runs the command lines one after another, and checks that they succeed."""
    if ranks == 1:
        statuses = [pretrain_each(*command_lines)]
    else:
        statuses = run_ranks(ranks, pretrain_each, *command_lines)
    assert statuses == [[0] * len(command_lines)] * ranks


def resolved(*parts, ranks=1, notices=None):
    return resolve(parse(words(*parts)), ranks, ([] if notices is None else notices).append)[0]


def fresh_model(*parts):
    config = resolved(TINY, *parts)
    torch.manual_seed(config.data.seed)
    model = build_model(config.model, config.compute, CPU)
    initialize(model)
    return model


def saved_model(folder, iteration=None):
    record = load_checkpoint(folder, iteration=iteration).extra
    model = build_model(ModelConfig.from_json(record["model"]), resolved().compute, CPU)
    load_checkpoint(folder, model, iteration=iteration, load_rng=False)
    return model.eval()


def metrics(folder, kind="train"):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def column(folder, name="loss", kind="train"):
    return [line[name] for line in metrics(folder, kind)]


def wait_until(condition, deadline=90):
    end = time.monotonic() + deadline
    while not condition():
        assert time.monotonic() < end, f"nothing happened in {deadline} s"
        time.sleep(0.02)
