import csv
import re
import shlex
import subprocess
import sys

import pytest

from gradslab import UsageError
from gradslab.trainer.config.flags import manual, parse
from gradslab.trainer.config.flags.notices import flag_notices
from gradslab.trainer.config.flags.parser import CORE, TRAINER_FLAGS
from tests.trainer.harness import FIXTURES, ROOT, command, words

BY_NAME = {name: flag for flag in TRAINER_FLAGS for name in flag.names}


def refusal(line):
    with pytest.raises(UsageError) as raised:
        parse(words(line))
    return str(raised.value)


def test_every_flag_of_the_public_scripts_is_known_in_its_class():
    rows = list(csv.DictReader((FIXTURES / "script_flags.tsv").read_text().splitlines(), delimiter="\t"))
    assert len(rows) > 200
    reclassed = {row["flag"]: BY_NAME[row["flag"]].kind for row in rows}.items() - {
        (row["flag"], row["class"]) for row in rows
    }
    built_anyway = words(
        "--no-bias-gelu-fusion --activations-checkpoint-method --wandb-project --wandb-exp-name",
        "--wandb-save-dir --profile-with-stack --profile-with-memory --data-parallel-sharding-strategy",
        "--use-megatron-fsdp --use-torch-fsdp2 --init-model-with-meta-device",
    )
    tuning = dict.fromkeys(["--fsdp-double-buffer", "--fsdp-manual-registration"], "hint")
    assert dict(reclassed) == {**dict.fromkeys(built_anyway, "core"), **tuning, "--data-impl": "refuse"}


def test_the_flags_of_current_scripts_are_known_and_no_name_is_declared_twice():
    names = (FIXTURES / "current_flags.txt").read_text().split()
    assert len(names) > 100 and [name for name in names if name not in BY_NAME] == []
    assert len(BY_NAME) == sum(len(flag.names) for flag in TRAINER_FLAGS)


def test_no_accepted_flag_without_effect_goes_unmentioned():
    idle = [flag.name for flag in TRAINER_FLAGS if flag.kind == "hint" or flag.beside]
    said = " ".join(flag_notices(parse(idle))).replace(".", " ").split()
    assert len(idle) > 400 and set(idle) <= set(said)


def test_samples_refuses_only_what_would_change_the_samples(capsys):
    assert command("samples --mock-data --first 1 --train-iters 1 --deepspeed --fp8-format hybrid") == 0
    assert command("samples --mock-data --no-shuffle") == 2
    assert "--no-shuffle is not supported" in capsys.readouterr().err


def test_help_is_printed_without_torch():
    program = (
        "import atexit, sys; from gradslab import cli;"
        " atexit.register(lambda: print('torch' in sys.modules)); cli.main(['pretrain', '--help'])"
    )
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT).stdout
    assert "--data-args-path" in shown and "--use-flash-attn" not in shown and shown.endswith("False\n")


def test_every_core_setting_is_read_somewhere():
    folders = ROOT / "gradslab/trainer", ROOT / "gradslab/data"
    sources = [path for folder in folders for path in folder.rglob("*.py") if path.parent.name != "flags"]
    sources.append(ROOT / "gradslab/trainer/config/flags/forks.py")
    text = "\n".join(path.read_text() for path in sources)
    by_stem = re.compile(r"(lr_\w+)_(iters|samples|tokens)")
    keys = {by_stem.sub(r"\1", flag.key) for flag in CORE}
    assert [key for key in sorted(keys) if not re.search(rf'[."]{key}\b', text)] == []


def test_flags_that_share_a_setting_share_its_default():
    defaults = {flag.key: flag.default for flag in CORE}
    assert [flag.name for flag in CORE if flag.default != defaults[flag.key]] == []


def test_the_flags_page_is_current():
    assert (ROOT / "docs/flags.md").read_text() == manual.render()


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("--no-contigous-buffers-in-local-ddp", "contiguous", False),
        ("--no-contiguous-buffers-in-local-ddp --use-contiguous-buffers-in-ddp", "contiguous", True),
        ("--layernorm-epsilon=1e-6", "norm_epsilon", 1e-6),
        ("--normalization rmsnorm", "normalization", "RMSNorm"),
        ("--position-embedding-type absolute", "position_embedding_type", "learned_absolute"),
        ("--initial-loss-scale 4096.0", "initial_loss_scale", 4096),
        ("--optimizer fused_adam", "optimizer", "adam"),
        ("--override-lr-scheduler", "override_schedule", True),
        ("--checkpoint-activations", "recompute_granularity", "full"),
        ("--lr-wsd-decay-style 1-sqrt", "lr_wsd_decay_style", "minus_sqrt"),
        ("--check-weight-hash-across-dp-replicas-interval 10", "replica_check_interval", 10),
        ("--local_rank=3", "local_rank", 3),
        ("--train-iters 5 --train-iters 1e3", "train_iters", 1000),
    ],
)
def test_old_and_new_spellings(line, key, value):
    assert getattr(parse(words(line)), key) == value


def test_all_refusals_come_at_once_with_their_edits():
    message = refusal(
        "--tensor-model-parallel-size 8 --context-parallel-algo ulysses --deepspeed --num-layer 3"
        " --fp8-format hybrid --fp8-amax-history-len 1024 --data-impl lazy --lr abc --seed 0"
    )
    assert message.startswith("8 flags need an edit")
    assert (
        "--tensor-model-parallel-size 8 is not supported. Set it to 1, or add --data-parallel-only" in message
    )
    assert "--num-layer is not a flag. Did you mean --num-layers?" in message
    assert all(name in message for name in ("--deepspeed ", "--fp8-amax-history-len", "--data-impl lazy"))


def test_neutral_values_pass_and_hints_make_one_notice():
    flags = parse(
        words(
            "--tensor-model-parallel-size 1 --zero-stage=0 --num-experts 1 --moe-router-topk 2",
            "--fp8-amax-compute-algo max --data-impl mmap --use-flash-attn --num-workers 4",
            "--ckpt-format torch",
        )
    )
    (notice,) = flag_notices(flags)
    idle = (
        "--use-flash-attn --num-workers --ckpt-format --moe-router-topk --fp8-amax-compute-algo --data-impl"
    )
    assert f"{idle}." in notice and "own format" in notice
    assert flag_notices(parse([])) == []


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--rampup-batch-size 1 x 3", "--rampup-batch-size: expected a whole number"),
        ("--num-layers 0", "--num-layers: expected a whole number above 0, not '0'"),
        ("--hidden-size 1.5", "whole number"),
        ("--lr nan", "--lr: expected a number"),
        ("--hidden-dropout 1", "below 1"),
        ("--seed 0", "from 1"),
        ("--save ''", "is a shell variable unset?"),
        ("--load --bf16", "--load: expected one argument"),
        ("--position-embedding-type alibi", "use one of learned_absolute, rope"),
        ("--dataloader-type external", "use one of single, cyclic"),
        ("--bf16 true", "'true' belongs to no flag"),
        ("--ddp-impl local", "Did you mean --DDP-impl?"),
        ("--micro_batch_size=4", "Did you mean --micro-batch-size?"),
        ("--node_rank 0", "--node_rank is torchrun's"),
        ("--encoding gbk", "belongs to gradslab preprocess"),
        (shlex.quote(__file__), "Put --data-path before it"),
        ("--moe-grouped-gemm", "is for mixtures of experts"),
        ("--optimizer lion --lion-beta1 0.95", "use one of adam, sgd, muon"),
        ("--zero-stage 3", "--data-parallel-sharding-strategy"),
        ("--handler-name AlpacaStyleInstructionHandler", "stream of documents"),
        ("--enable-hf2mg-convert", "reads the folder of --load"),
        ("--enable-hf2mg-convert --load nothing", "To continue a saved run, remove the flag"),
        ("--batch-size 4", "Use --micro-batch-size"),
    ],
)
def test_a_wrong_flag_is_named(line, says):
    assert says in refusal(line)
