import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradslab.trainer.logs.lines import Step, evaluation_lines, training_line
from gradslab.trainer.logs.utilization import flops_per_token, known_peak, peak_tflops
from gradslab.trainer.model.precision import tf32_products
from tests.ranks import Job
from tests.trainer.harness import TINY, column, fresh_model, metrics, pretrain, resolved, saved_model, train


def step(iteration, loss, skipped=False):
    return Step(iteration, 12 * iteration, 12, 1.5e-4, 1.0, 2.34567, skipped, (), 250.0, 0.0, 0.0, loss=loss)


STEPS = [step(2, 7.0), step(3, float("nan"), skipped=True), step(4, 6.0)]


def test_the_line_of_megatron_23_06():
    assert training_line(resolved(TINY, "--dialect megatron-23.06"), STEPS) == (
        " iteration        4/       6 | consumed samples:           48 |"
        " elapsed time per iteration (ms): 250.0 | learning rate: 1.500E-04 |"
        " global batch size:    12 | lm loss: 6.500000E+00 | loss scale: 1.0 |"
        " grad norm: 2.346 | number of skipped iterations:   1 | number of nan iterations:   1 |"
    )


def test_the_other_dialects_lines():
    head = training_line(resolved(TINY, "--log-throughput"), STEPS)
    assert re.match(r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\] iteration        4/", head)
    assert "| throughput per GPU (TFLOP/s/GPU): 0.0 | learning rate: 1.500000E-04 |" in head
    ascend = training_line(resolved(TINY, "--dialect ascendspeed-2023-12"), STEPS[1:2])
    assert "| consumed tokens:          576 | elapsed" in ascend
    assert "| global batch size:    12 | loss scale: 1.0 | actual seqlen:    16 |" in ascend
    assert ascend.endswith("| samples per second: 48.000 | TFLOPs: 0.00 |")


@pytest.mark.parametrize("window", [16, 5])
def test_utilisation_counts_the_matrices_and_the_keys_in_sight(window):
    config = resolved(TINY, f"--window-size {window - 1},0 --checkpoint-activations", ranks=2)
    matrices = sum(
        p.numel() for name, p in fresh_model().named_parameters() if p.dim() == 2 and "pos" not in name
    )
    pairs = sum(min(query + 0.5, window) for query in range(16))  # half of the diagonal, as Megatron counts
    flops = 6 * 16 * matrices + 2 * 12 * 32 * pairs
    assert 16 * flops_per_token(config) == flops
    assert training_line(config, STEPS, 1e-3).endswith(f"| MFU (%): {100 * 48 * flops / 2e9:.1f} |")


@pytest.mark.parametrize(
    ("name", "dtype", "tf32", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", False, 989.4),
        ("NVIDIA H200 NVL", "fp16", False, 835),
        ("NVIDIA H20", "bf16", False, 148),
        ("NVIDIA A100-SXM4-40GB", "fp32", True, 156),
        ("NVIDIA A100 80GB PCIe", "fp32", False, 19.5),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", False, None),
        ("NVIDIA RTX A1000", "bf16", False, None),
        ("NVIDIA L40", "bf16", False, None),
        ("NVIDIA B200", "fp32", False, None),
    ],
)
def test_a_peak_is_known_or_absent(name, dtype, tf32, peak):
    assert known_peak(name, dtype, tf32) == peak


def test_the_peak_is_tf32s_where_torch_uses_it_without_the_flag(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100-SXM4-80GB")
    config, gpu = resolved(TINY), torch.device("cuda")
    with tf32_products():
        assert peak_tflops(config, gpu) == 156
        torch.backends.cuda.matmul.allow_tf32 = False
        assert peak_tflops(config, gpu) == 19.5


def test_a_cpu_says_what_it_lacks_and_a_short_run_records_its_last_step(tmp_path, capsys):
    train(f"--train-iters 2 --log-interval 100 --eval-iters 0 --tf32 --log-throughput --run-dir {tmp_path}")
    output = capsys.readouterr().out
    assert "--tf32 has no effect on cpu" in output and "give --peak-tflops" in output and "MFU" not in output
    assert column(tmp_path, "mfu") == [None] * 2 and column(tmp_path, "iteration", "buckets") == [1, 2]


@pytest.mark.parametrize(
    ("dialect", "which", "final", "moment"),
    [
        ("megatron", "valid", False, "iteration 100"),
        ("megatron", "valid", True, "iteration 100 on validation set"),
        ("megatron-23.06", "test", True, "iteration 100 on 12-sample draw from test set"),
        ("ascendspeed-2023-08", "valid", True, "the end of training for val data"),
    ],
)
def test_validation_lines(dialect, which, final, moment):
    line = f" validation loss at {moment} | lm loss value: 6.500000E+00 | lm loss PPL: 6.651416E+02 | "
    rule = "-" * (len(line) + 1)
    config = resolved(TINY, f"--dialect {dialect}")
    assert evaluation_lines(config, which, 100, 6.5, final).split("\n") == [rule, line, rule]


def test_one_rank_speaks_and_the_run_folder_is_filled(tmp_path):
    line = (
        f"--save {tmp_path} --log-params-norm --log-num-zeros-in-grad --sample-tokens 20 --sample-prompt Once"
    )
    with Job(
        2, pretrain, f"{line} --profile --profile-step-start 1 --profile-step-end 3 --profile-ranks 0"
    ) as job:
        assert job.wait(60) == [0, 0], job.output()
        silent, output = job.stdout(0), job.stdout(1)
    assert silent == "" and "\r" not in output
    assert re.findall(r" iteration +(\d+)/", output) == ["1", "2", "4", "6"]
    assert "collective:  shm" in output and "sharded optimizer" in output and "\n\nOnce" in output
    norm = sum(weight.square().sum() for weight in saved_model(tmp_path).parameters()).sqrt().item()
    assert re.search(rf"num zeros: \d+ \| params norm: {norm:.3f} ", output)
    assert column(tmp_path, "iteration") == [1, 2, 3, 4, 5, 6]
    assert [column(tmp_path, "iteration", kind) for kind in ("valid", "test", "end")] == [[3, 6, 6], [6], [6]]
    assert metrics(tmp_path, "buckets")[-1]["buckets"] and metrics(tmp_path, "run")[0]["ranks"] == 2
    assert [path.name for path in tmp_path.glob("trace*")] == ["trace-rank0.json"]
    events = json.loads((tmp_path / "trace-rank0.json").read_text())["traceEvents"]
    assert any("bucket" in event.get("name", "") for event in events)


def test_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    train("")
    assert re.search(r"\d/6, loss \d\.\d+, [\d,]+ tokens/s, \S+ left", capsys.readouterr().out)


def test_half_a_line_from_a_killed_run_does_not_swallow_the_next(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"kind": "tra')
    train(f"--run-dir {tmp_path} --train-iters 1")
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[1])["kind"] == "run"


@pytest.mark.parametrize(
    ("dialect", "loss", "others"),
    [
        (
            "megatron",
            "lm loss",
            {"batch-size", "iteration-time", "mem-allocated-bytes", "lm loss validation ppl"},
        ),
        ("ascendspeed-2023-08", "lm-loss-training/lm loss", {"grad-norm/grad-norm vs tokens"}),
    ],
)
def test_tensorboard_has_megatrons_names(dialect, loss, others, tmp_path):
    switches = " ".join(f"--log-{name}-to-tensorboard" for name in ("timers", "memory", "validation-ppl"))
    train(f"--dialect {dialect} --tensorboard-dir {tmp_path} --tensorboard-log-interval 2 {switches}")
    events = EventAccumulator(str(tmp_path)).Reload()
    assert others <= set(events.Tags()["scalars"])
    assert [event.value for event in events.Scalars(loss)] == pytest.approx(column(tmp_path)[1::2])
    assert [event.step for event in events.Scalars(f"{loss} vs samples")] == [24, 48, 72]


def test_weights_and_biases_gets_the_scalars_or_the_user_is_told(tmp_path, monkeypatch, capsys):
    line, started, logged = f"--wandb-project p --wandb-exp-name n --run-dir {tmp_path}", {}, []
    run = SimpleNamespace(log=lambda values, step: logged.append(values), finish=lambda: logged.append({}))
    monkeypatch.setitem(
        sys.modules, "wandb", SimpleNamespace(init=lambda **given: started.update(given) or run)
    )
    train(line)
    assert (started["project"], started["name"], logged[-1]) == ("p", "n", {})
    assert [values["lm loss"] for values in logged if "lm loss" in values] == column(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", None)
    train(line)
    assert "Nothing is sent to Weights & Biases" in capsys.readouterr().out
