"""Absurd numbers and odd paths, given to every flag of every command that takes one."""

import contextlib
import io
import os
import resource
import shutil
import traceback
from pathlib import Path

import pytest

from gradslab import cli
from gradslab.arguments import near_miss, path
from gradslab.trainer.config.flags import commands, parser
from tests.ranks import run_ranks

NEVER_NUMBERS = ["-7", "1e308", "nan", "inf"]
SOMETIMES_NUMBERS = ["0", "1000000000000"]
NEVER_PATHS = ["loop", "loop/x", "x" * 300, f"new/{'x' * 300}", "~nosuchuser/x", "fifo", "file/x", ""]
SOMETIMES_PATHS = ["file", "empty"]

RUN = (
    "--device cpu --num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 4 --micro-batch-size 1"
    " --data-path text.txt --train-iters 2 --eval-iters 1 --exit-interval 2"
)
BASES = {
    "pretrain": RUN,
    "samples": f"{RUN} --first 1",
    "generate": "--load run --device cpu --tokens 1",
    "export": "--load nothing --out model",
    "report": "run",
    "preprocess": "--input text.txt --output-prefix tokens",
    "bench": "",
    "selftest": "",
}
COMPANIONS = {
    "--dry-run --device-tflops 1": "--max-restarts --hosts --bandwidth-gbit --latency-ms --device-tflops",
    "--fp16": "--initial-loss-scale --min-loss-scale --loss-scale-window --hysteresis",
    "--save saved": "--save-interval --save-retain-interval --keep-last",
    "--load run": "--ckpt-step",
    "--optimizer sgd": "--sgd-momentum",
    "--decoupled-lr 1e-3": "--decoupled-min-lr",
    "--recompute-granularity full": "--recompute-num-layers",
    "--lr-decay-style WSD": "--lr-wsd-decay-iters --lr-wsd-decay-samples",
    "--weight-decay-incr-style linear --start-weight-decay 0 --end-weight-decay 0": (
        "--start-weight-decay --end-weight-decay"
    ),
    "--position-embedding-type rope --use-rope-scaling": (
        "--rotary-base --rope-scaling-factor --low-freq-factor --high-freq-factor"
    ),
}
"""Without these, the flags would not be read."""
OF_PLAIN_PARSERS = {
    "report": ("", "--out"),
    "preprocess": (
        "--vocab-size --workers --partitions",
        "--input --vocab-file --merge-file --tokenizer-model --output-prefix",
    ),
    "bench": ("--ranks --rounds --steps --gbit", "--json"),
    "selftest": ("--nproc-per-node --timeout", "--folder"),
}
DECLARED = {
    "pretrain": parser.SECTIONS,
    "samples": {"own": commands.SAMPLES["Samples"]},
    "generate": commands.GENERATE,
    "export": commands.EXPORT,
}


def swept_flags():
    """The command, the flag, whether it takes a number, and how many values it takes."""
    for command, sections in DECLARED.items():
        for flag in (flag for section in sections.values() for flag in section):
            if (shown := parser.shown_value(flag)) in ("N", "PATH", "FOLDER"):
                yield command, flag.name, shown == "N", flag.nargs if isinstance(flag.nargs, int) else 1
    for command, (numeric, paths) in OF_PLAIN_PARSERS.items():
        yield from ((command, name, name in numeric.split(), 1) for name in f"{numeric} {paths}".split())


def outcome(argv):
    """The exit status and the last error, or a traceback."""
    print(argv, flush=True)  # names the case if the deadline passes
    errors = io.StringIO()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
            status = cli.main(argv)
    except SystemExit as stop:
        status = stop.code
    except Exception:
        return None, traceback.format_exc()
    return status, errors.getvalue()


def sweep(folder):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    # A missed refusal must fail here, and not take the machine's memory.
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    os.chdir(folder)
    Path("text.txt").write_text("To be, or not to be. " * 200)
    Path("file").write_bytes(b"\x80 not what any flag wants")
    os.symlink("loop", "loop")
    os.mkfifo("fifo")
    assert outcome(["pretrain", *RUN.split(), "--save", "run"])[0] == 0
    faults, ran = [], 0
    for command, name, numeric, values in swept_flags():
        never = NEVER_NUMBERS if numeric else NEVER_PATHS
        sometimes = SOMETIMES_NUMBERS if numeric else SOMETIMES_PATHS
        if command in ("bench", "selftest"):  # what these accept takes minutes
            never, sometimes = never + SOMETIMES_NUMBERS * numeric, []
        if name in ("--json", "--data-cache-path"):  # which may be pipes or devices
            never = [value for value in never if value != "fifo"]
        beside = next((more for more, names in COMPANIONS.items() if name in names.split()), "")
        base = f"{command} {BASES[command]} {beside if command == 'pretrain' else ''}"
        for value in never + sometimes:
            for scratch in ("empty", "saved"):
                shutil.rmtree(scratch, ignore_errors=True)
            os.mkdir("empty")
            status, errors = outcome([*base.split(), name, *[value] * values])
            refused = status in (1, 2) and "error: " in errors and "Traceback" not in errors
            if not ((refused and name in errors) if value in never else (refused or status == 0)):
                faults.append(f"{command} {name} {value[:20]}: status {status}\n{errors[-600:]}")
            ran += status == 0
    status, errors = outcome(["pretrain", *RUN.split(), "--train-iters", "2000000000"])
    if status != 2 or "Traceback" in errors:
        faults.append(f"a sample order that is larger than memory: status {status}\n{errors[-600:]}")
    return faults, ran


def test_every_flag_refuses_or_survives_absurd_values(tmp_path):
    ((faults, ran),) = run_ranks(1, sweep, tmp_path, start_group=False, deadline=300)
    assert not faults, "\n".join(faults)
    assert ran > 50 and len(list(swept_flags())) > 130


@pytest.mark.parametrize("name", ["loop", "x" * 300, "fifo"])
def test_an_odd_run_folder_is_refused_by_report(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    os.mkfifo("fifo")
    assert cli.main(["report", name]) == 2
    assert "RUN_DIR" in capsys.readouterr().err


def test_scripts_may_say_never_with_a_huge_number_and_no_cache_with_dev_null(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("To be, or not to be. " * 200)
    limits = """--eval-interval --save-interval --exit-interval --log-interval --keep-last --train-tokens
        --lr-decay-iters --loss-scale-window --hysteresis --bucket-cap-mb --distributed-timeout-minutes"""
    never = " ".join(f"{name} {2**63 - 1}" for name in limits.split())
    for line in (
        f"pretrain {RUN} --fp16 --save run --data-cache-path /dev/null {never}",
        f"samples {RUN} --data-impl lazy --data-cache-path text.txt",
        f"generate {BASES['generate']} --top-k {2**63 - 1}",
    ):
        assert cli.main(line.split()) == 0


def test_a_tilde_that_the_shell_left_is_expanded_unless_it_names_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("~draft.txt").touch()
    assert (path("~/run"), path("~draft.txt")) == (str(tmp_path / "run"), "~draft.txt")


@pytest.mark.parametrize(
    ("typed", "guess"),
    [
        ("--num-layer", "--num-layers"),
        ("--sede", "--seed"),
        ("--globl-bach-size", "--global-batch-size"),
        ("--kv-layernorm-1p", None),
        ("--fp32", None),
        ("--adam-beta3", None),
        ("--max-lr", None),
        ("--no-swiglu", None),
        ("--use-rope", None),
    ],
)
def test_only_a_slip_of_the_fingers_gets_a_guess(typed, guess):
    assert near_miss(typed, [name for flag in parser.TRAINER_FLAGS for name in flag.names]) == guess
