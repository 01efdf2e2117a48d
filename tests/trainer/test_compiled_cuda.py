"""--compile and --tf32 on CUDA, with documents and a window. `make gpu-check` runs it."""

import pytest
import torch

from tests.ranks import run_ranks
from tests.trainer.harness import NO_DROPOUT, column, pretrain
from tests.trainer.test_loss import in_chunks

WAYS = {"plain": "", "tf32": "--tf32", "eager": "--bf16", "compiled": "--bf16 --compile"}


def train_each_way(line, folder):
    torch.backends.cuda.matmul.allow_tf32 = False  # the environment may have turned it on
    for name, way in WAYS.items():
        with in_chunks(12):
            assert pretrain(f"{line} {way} --device cuda --run-dir {folder / name}") == 0
    return torch.cuda.get_device_capability() >= (8, 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.timeout(165)
def test_compiling_and_tf32_change_only_the_rounding(tmp_path, documents):
    line = f"--family llama --num-key-value-heads 2 --hidden-size 128 --sliding-window 5 {NO_DROPOUT}"
    line += f" {documents} --reset-attention-mask --eod-mask-loss --lr 1e-3 --eval-iters 0"
    (has_tf32,) = run_ranks(1, train_each_way, line, tmp_path, device="cuda", deadline=160)
    for name in WAYS:
        assert column(tmp_path / name) == pytest.approx(column(tmp_path / "plain"), abs=0.03), name
    assert (column(tmp_path / "tf32") != column(tmp_path / "plain")) == has_tf32
