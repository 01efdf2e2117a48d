"""The report, on the real trainer's metrics and on damaged ones, in a real browser where there is one."""

import json
import os
import shutil
import subprocess

import pytest

from gradslab.cli import main
from gradslab.report.advice import advise
from gradslab.report.runs import read_run
from tests.ranks import run_ranks

HOSTILE = "<img src=x onerror=document.title=1> $\\frac$ & 中文"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / HOSTILE
    flags = "--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --micro-batch-size 2"
    flags += " --global-batch-size 4 --train-iters 12 --log-interval 4 --eval-iters 1 --bucket-cap-mb 0.02"
    flags += " --peak-tflops 0.001"
    assert run_ranks(2, main, ["pretrain", *flags.split(), "--run-dir", str(folder)]) == [0, 0]
    return folder


def test_the_page_shows_the_runs_and_keeps_their_names_text(trained, tmp_path):
    text = (trained / "metrics.jsonl").read_text()
    (tmp_path / "metrics.jsonl").write_text(text[: text.index('"iteration": 7') + 5])
    assert main(["report", str(trained), str(tmp_path)]) == 0
    page = (trained / "report.html").read_text()
    if browser := shutil.which("chromium"):
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (
            os.geteuid() == 0
        )
        command = [
            browser,
            *flags.split(),
            f"--user-data-dir={tmp_path / 'profile'}",
            (trained / "report.html").as_uri(),
        ]
        page = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True).stdout
    assert "<img" not in page and "<script" not in page
    assert "&lt;img src=x onerror=document.title=1&gt; $\\frac$ &amp; 中文" in page
    assert page.count("<svg") == 4 + 2
    assert "12 of 12" in page and "6 of 12" in page and "running, or killed; 1 unreadable" in page
    assert f"{read_run(trained).last('train')['loss']:.4f}" in page
    assert f">{read_run(trained).typical('train', 'mfu'):.1%}<" in page and "the median of the logged" in page


def write(folder, *records):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return read_run(folder)


def test_a_resumed_run_replaces_what_it_repeats(tmp_path):
    steps = [{"kind": "train", "iteration": i, "loss": loss} for i, loss in ((1, 5), (2, 4), (3, 9), (3, 3))]
    run = write(
        tmp_path,
        {"kind": "run", "start_iteration": 0},
        *steps[:3],
        {"kind": "run", "start_iteration": 2},
        steps[3],
    )
    assert run.series("train", "loss") == ([1, 2, 3], [5, 4, 3])


def test_the_timeline_is_of_a_typical_step(tmp_path):
    def steps(**ms):
        times = {int(name[1:]): value for name, value in ms.items()}
        return [
            {"kind": "buckets", "iteration": i, "backward_ms": t, "exposed_ms": 1} for i, t in times.items()
        ]

    start, resumed = ({"kind": "run", "start_iteration": done} for done in (0, 20))
    assert write(tmp_path, start, *steps(i1=90)).typical_buckets()["iteration"] == 1
    assert write(tmp_path, start, *steps(i1=5, i7=9)).typical_buckets()["iteration"] == 7
    run = write(tmp_path, start, *steps(i1=90, i10=8, i20=9), resumed, *steps(i21=80, i30=70))
    assert run.typical_buckets()["iteration"] == 20


def test_advice_follows_the_measured_waits(tmp_path):
    header = {
        "kind": "run",
        "ranks": 2,
        "hosts": 2,
        "device": "cpu",
        "settings": {"ddp_impl": "local", "overlap": True},
    }
    for exposed_ms, optimizer_ms, flag in (
        (60, 1, "--grad-compression int8"),
        (1, 40, "--use-distributed-optimizer"),
    ):
        step = {"kind": "train", "step_ms": 100, "optimizer_ms": optimizer_ms}
        assert (
            advise(write(tmp_path, header, step, {"kind": "buckets", "exposed_ms": exposed_ms}))[0].flag
            == flag
        )


def accelerator_advice(folder, header=None, settings=None, step=None, bucket_bytes=400):
    settings = {"ddp_impl": "local", "overlap": True, "sharded": True, "compile": True, **(settings or {})}
    run = {"kind": "run", "ranks": 16, "hosts": 2, "device": "cuda", "clock": "device", "parameters": 100}
    step = {"kind": "train", "step_ms": 100, "optimizer_ms": 1, "data_ms": 0, **(step or {})}
    buckets = {"kind": "buckets", "exposed_ms": 40, "buckets": [{"bytes": bucket_bytes}]}
    found = advise(write(folder, {**run, "settings": settings, **(header or {})}, step, buckets))
    return {advice.flag: advice.share for advice in found}


@pytest.mark.parametrize("width", [2, 4])
def test_compression_promises_no_more_than_its_smaller_copy(width, tmp_path):
    advice = accelerator_advice(tmp_path, bucket_bytes=100 * width)
    assert 0.1 < advice["--grad-compression int8 --use-distributed-optimizer"] < 0.4 * (1 - 1 / width)
    assert accelerator_advice(tmp_path, {"hosts": 1}) == {}


def test_advice_for_an_accelerator_needs_the_devices_times(tmp_path):
    assert accelerator_advice(tmp_path, {"clock": None}, step={"data_ms": 50}) == {}
    assert next(iter(accelerator_advice(tmp_path, step={"data_ms": 50}))).startswith("--data-path")
    assert accelerator_advice(tmp_path, settings={"ddp_impl": "torch"}) == {}
    slow_update = accelerator_advice(tmp_path, settings={"ddp_impl": "torch"}, step={"optimizer_ms": 32})
    assert slow_update == {"--DDP-impl local": pytest.approx(0.3)}


def test_odd_records_give_a_page_and_a_wrong_folder_one_message(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) != 0
    assert "--run-dir" in capsys.readouterr().err
    odd = [{"kind": "train", "loss": None, "iteration": "x"}, {"kind": "buckets", "buckets": [3]}, [1]]
    write(tmp_path, {"kind": "run", "settings": 3, "memory": None}, *odd)
    assert main(["report", str(tmp_path)]) == 0
