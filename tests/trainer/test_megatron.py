"""Runs go on from checkpoints that Megatron-LM wrote, and from the same state in other people's spellings."""

import argparse
import io
import os
import pickle
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from gradslab.trainer.megatron import names
from gradslab.trainer.megatron.arguments import arguments_of
from gradslab.trainer.megatron.checkpoint import MegatronCheckpoint
from gradslab.trainer.megatron.pickles import load_file
from tests.ranks import run_ranks
from tests.trainer.harness import FIXTURES, column, command, saved_model

RUNS = [
    "tied_tp2_pp2",
    "legacy",
    "bf16_buckets",
    "fp16",
    "vpp_zero_torch",
    "tp2_zero_dist",
    "qwen3_dist_zero",
    "vpp_zero_dist",
    "flattened",
    "v19",
]
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    with tarfile.open(FIXTURES / "megatron.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def here(stored, tmp_path, monkeypatch):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def resume(name, line=""):
    """The run's own script, in the folder of the fixtures."""
    script = Path(f"{name}.flags").read_text()
    return command("pretrain --device cpu", script, f"--data-parallel-only --load {name}", line)


def resume_each(folder, runs):
    os.chdir(folder)
    return [resume(name, f"--run-dir {name}.log {line}") for name, line in runs]


def assert_goes_on(name, log):
    theirs = [float(word) for word in Path(f"{name}.losses").read_text().split()]
    pairs = zip(column(log), theirs, strict=True)
    assert column(log, "iteration") == list(range(5, 13))
    assert max(abs(a - b) for a, b in pairs) < {"bf16_buckets": 3e-3, "fp16": 1e-3}.get(name, 1e-5), name


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("ranks", "device", "runs"),
    [
        (1, "cpu", RUNS),
        (2, "cpu", RUNS),
        (3, "cpu", ["vpp_zero_dist"]),
        (2, "sim", ["tied_tp2_pp2", "bf16_buckets"]),
    ],
)
def test_the_loss_curve_goes_on(here, ranks, device, runs):
    lines = [(name, f"--device {device}") for name in runs]
    lines[1::2] = [(name, f"{line} --use-megatron-fsdp") for name, line in lines[1::2]]
    statuses = (
        run_ranks(ranks, resume_each, here, lines, device=device) if ranks > 1 else [resume_each(here, lines)]
    )
    assert statuses == [[0] * len(runs)] * ranks
    for name in runs:
        assert_goes_on(name, f"{name}.log")
    if "fp16" in runs:
        assert column("fp16.log", "loss_scale") == [2**17] * 6 + [2**18] * 2


def test_master_weights_are_not_rounded(here):
    """At a rate of 0 the next checkpoint has the masters that were loaded."""
    line = "--lr 1e-30 --override-opt_param-scheduler --exit-interval 5 --save out"
    assert resume("bf16_buckets", line) == 0
    buffer = next(iter(load_file(here / "bf16_buckets/iter_0000004/mp_rank_00/distrib_optim.pt")[0].values()))
    masters = buffer["param"][: 256 * 16]
    assert not torch.equal(masters, masters.bfloat16().float())
    assert masters.numpy().tobytes() in (here / "out/iter_0000005/rank_00000.bin").read_bytes()


def test_saving_in_megatrons_folder_leaves_its_files_and_survives_requeues(here, monkeypatch, capsys):
    before = contents("legacy")
    line = "--save legacy --keep-last 1 --save-interval 1 --exit-interval 3"
    assert [resume("legacy", line), resume("legacy", line)] == [0, 0]
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert resume("legacy", line) == 0
    assert_goes_on("legacy", "legacy")
    assert [path.name for path in here.glob("legacy/gradslab-run/iter_*")] == ["iter_0000012"]
    assert resume("legacy", "--save legacy --ckpt-step 4 --exit-interval 5") == 0
    assert "kept as iter_0000012.set-aside-1" in capsys.readouterr().out
    assert contents("legacy").items() >= before.items()
    shutil.rmtree("legacy/iter_0000004")
    assert resume("legacy", "--dry-run") == 0
    assert "the next iteration is 6" in capsys.readouterr().out


def test_a_megatron_run_that_is_not_continued_gets_no_new_files(here, capsys):
    before = contents("legacy")
    for load in ("typo", "tied_tp2_pp2"):
        assert resume("tied_tp2_pp2", f"--save legacy --load {load}") == 2
        assert "holds a run of Megatron's own" in capsys.readouterr().err
    assert contents("legacy") == before


def test_a_script_without_its_tensor_parallel_size_keeps_the_padding(here):
    script = Path("tied_tp2_pp2.flags")
    script.write_text(script.read_text().replace("--tensor-model-parallel-size 2", ""))
    for _ in range(2):
        assert resume("tied_tp2_pp2", "--save tied_tp2_pp2 --exit-interval 8") == 0
    assert_goes_on("tied_tp2_pp2", "tied_tp2_pp2")


@pytest.mark.parametrize(
    ("line", "iteration", "lr"),
    [
        ("--no-load-optim", 5, 0.005),
        ("--finetune", 1, 0.005),
        ("--load new --save new --pretrained-checkpoint v19", 1, 0.005),
        ("--load v19/iter_0000004 --lr 0.5 --use-checkpoint-opt_param-scheduler", 5, 0.00794),
    ],
)
def test_what_each_flag_takes(here, line, iteration, lr):
    assert resume("v19", f"{line} --run-dir log --exit-interval 1") == 0
    assert column("log", "iteration") == [iteration]
    assert column("log", "lr") == pytest.approx([lr], abs=1e-5)
    assert column("log")[0] < 5.5  # an untrained model has 5.7


@pytest.mark.parametrize(
    ("line", "status", "says"),
    [
        ("--num-layers 3", 2, "num_layers was 2 and is 3 (--num-layers)"),
        ("--num-attention-heads 8 --kv-channels 4 --num-query-groups 4", 2, "num_heads was 4 and is 8"),
        ("--rotary-interleaved", 2, "(--rotary-interleaved)"),
        ("--apply-layernorm-1p", 2, "(--apply-layernorm-1p)"),
        ("--vocab-size 1000", 2, "padded_vocab_size was 256 and is 1000"),
        ("--optimizer sgd", 2, "has --optimizer adam"),
        ("--train-iters 20", 2, "decay_samples was 48 and is 80"),
        ("--ckpt-step 8", 1, "no checkpoint of iteration 8. It has: 4"),
        ("--rotary-base 500", 0, "rotary_base was 10000.0 and is 500"),
        ("", 0, "Would resume from Megatron's"),
    ],
)
def test_a_dry_run_holds_the_flags_against_the_checkpoint(here, line, status, says, capsys):
    assert resume("v19", f"--dry-run {line}") == status
    assert says in "".join(capsys.readouterr())


def test_other_data_flags_are_announced(here, capsys):
    assert resume("v19", "--seed 5 --adam-beta2 0.9 --exit-interval 1") == 0
    said = capsys.readouterr().out
    assert "may be reshuffled: seed was 1234 and is 5" in said and "betas was (0.9, 0.999)" in said


def test_the_checkpoint_alone_describes_the_model(here, capsys):
    line = "--lr 1e-30 --override-opt_param-scheduler --exit-interval 1 --save ours"
    assert resume("vpp_zero_dist", line) == 0
    capsys.readouterr()
    texts = []
    for folder in ("vpp_zero_dist", "ours"):
        assert (
            command(f"generate --device cpu --load {folder} --prompt '70 105' --tokens 9 --ignore-eod") == 0
        )
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] and len(texts[0].split()) == 11
    line = (
        "--use-checkpoint-args --finetune --seq-length 16 --train-iters 1 --eval-iters 0 --data-path corpus"
    )
    assert command("pretrain --device cpu --load vpp_zero_dist --save adopted", line) == 0
    assert saved_model("adopted").config == saved_model("ours").config


def test_export(here):
    safetensors = pytest.importorskip("safetensors.torch")
    pytest.importorskip("transformers")
    assert command("export --load qwen3_dist_zero --out hf") == 0
    weight = safetensors.load_file("hf/model.safetensors")["model.layers.1.self_attn.k_proj.weight"]
    fused = MegatronCheckpoint(here / "qwen3_dist_zero/iter_0000004")._files.read(
        "blocks.1.attention.qkv.weight"
    )
    assert torch.equal(weight, torch.cat([fused[16:24], fused[48:56]]))


def rewrite(name, edit):
    """Saves each rank's file again, after `edit`."""
    for file in Path(name).glob("*/mp_rank_*/model_optim_rng.pt"):
        shutil.copy(file, copy := Path(f"{file.parent.name}.pt"))
        saved = load_file(copy)
        plain = int | float | str | list | None
        arguments = {key: value for key, value in arguments_of(saved).items() if isinstance(value, plain)}
        saved = {key: saved[key] for key in saved if key != "rerun_state_machine"}
        saved["args"] = argparse.Namespace(**arguments)
        edit(saved)
        torch.save(saved, file, pickle_protocol=4)
        copy.unlink()


def count_in_groups(saved):
    """As Apex's, Transformer Engine's and MindSpeed's Adam do."""
    optimizer = saved["optimizer"]
    for group in optimizer["param_groups"]:
        group["step"] = 4
    for state in optimizer["state"].values():
        del state["step"]


def reorder(saved, model, renamed, decayed):
    """Gives the plain optimizer's state the numbers that it would have in the new `model`."""
    optimizer = saved["optimizer"]
    states = {}
    for group in optimizer["param_groups"]:
        members = [key for key in renamed if (renamed[key][0].dim() > 1) == bool(group["wd_mult"])]
        states |= {key: optimizer["state"][at] for key, at in zip(members, group["params"], strict=True)}
    by_new = {}
    for key, (_, *new) in renamed.items():
        for part, name in enumerate(new):
            by_new[name] = {k: v.chunk(len(new))[part] if v.dim() else v for k, v in states[key].items()}
    groups = [[key for key in model if decayed(key, model[key]) == wanted] for wanted in (True, False)]
    optimizer["state"] = dict(enumerate(by_new[key] for group in groups for key in group))
    numbers = iter(optimizer["state"])
    for group, members in zip(optimizer["param_groups"], groups, strict=True):
        group["params"] = [next(numbers) for _ in members]


def as_transformer_engine(saved):
    weights = {key: value for key, value in saved["model"].items() if torch.is_tensor(value)}
    renamed = {
        key: (
            weight,
            key.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_").replace(
                "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"
            ),
        )
        for key, weight in weights.items()
    }
    order = list(renamed)
    for at in [at for at, key in enumerate(order) if key.endswith("input_layernorm.weight")]:
        order[at : at + 4] = order[at + 2 : at + 4] + order[at : at + 2]  # the projection comes first
    model = {renamed[key][1]: weights[key] for key in order}
    reorder(saved, model, renamed, lambda key, weight: weight.dim() > 1)
    count_in_groups(saved)
    extras = {"a._extra_state": io.BytesIO(b"fp8"), "b._extra_state": torch.zeros(3, dtype=torch.uint8)}
    saved["model"] = model | extras


def flattened(saved, prefix=""):
    for key, value in saved.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        elif torch.is_tensor(value):
            yield prefix + key, value


def as_ascendspeed(saved):
    """Its gate is a matrix of its own, and its RMSNorm gains are in the decayed group."""
    renamed = {}
    for key, weight in flattened(saved["model"]):
        new = key.replace("encoder.", "").replace("self_attention", "attention")
        new = new.replace("_norm", "_layernorm").replace("dense_4h_to_h", "down_proj")
        halves = [new.replace("dense_h_to_4h", half) for half in ("gate_proj", "up_proj")]
        renamed[key] = (weight, *dict.fromkeys(halves))
    model = {k: part for w, *new in renamed.values() for k, part in zip(new, w.chunk(len(new)), strict=True)}
    reorder(saved, model, renamed, lambda key, weight: not key.endswith("bias"))
    count_in_groups(saved)
    saved["model"] = model | {"language_model.layers.0.attention.rotary_emb.inv_freq": torch.ones(2)}
    scheduler = saved.pop("opt_param_scheduler")
    saved["lr_scheduler"] = {key.removeprefix("lr_"): scheduler[key] for key in scheduler if "wd" not in key}


@pytest.mark.parametrize(
    ("name", "edit"), [("tied_tp2_pp2", as_transformer_engine), ("legacy", as_ascendspeed)]
)
def test_other_spellings_of_the_same_state(here, name, edit):
    rewrite(name, edit)
    assert resume(name, "--run-dir log") == 0
    assert_goes_on(name, "log")


def test_a_converters_checkpoint_is_described_by_the_flags(here, capsys):
    def convert(saved):
        for key in ("args", "optimizer", "opt_param_scheduler"):
            del saved[key]

    rewrite("tied_tp2_pp2", convert)
    assert resume("tied_tp2_pp2") == 2
    assert "Add --no-load-optim" in capsys.readouterr().err
    assert resume("tied_tp2_pp2", "--no-load-optim --vocab-size 256 --run-dir log --exit-interval 1") == 0
    assert column("log") == pytest.approx([float(Path("tied_tp2_pp2.losses").read_text().split()[0])])
    assert command("generate --load tied_tp2_pp2") == 2
    assert "do not describe its model" in capsys.readouterr().err


def test_a_release_gives_its_weights(here):
    Path("legacy/iter_0000004").rename("legacy/release")
    Path("legacy", TRACKER).write_text("release\n")
    assert (
        resume("legacy", "--save legacy --exit-interval 1")
        == resume("legacy", "--save legacy --exit-interval 2")
        == 0
    )
    assert column("legacy", "iteration") == [1, 2]


@pytest.mark.parametrize("how", ["missing", "shifted"])
def test_an_optimizer_that_cannot_be_read_is_named(here, how, capsys):
    file = here / "bf16_buckets/iter_0000004/mp_rank_00/distrib_optim.pt"
    buffers = {
        key: value.roll(64)
        for key, value in next(iter(load_file(file)[0].values())).items()
        if torch.is_tensor(value)
    }
    file.unlink()
    if how == "shifted":
        torch.save({0: {torch.float32: buffers}}, file)
    assert resume("bf16_buckets") == 2
    assert re.search("Cannot read the optimizer's state .* Add --no-load-optim", capsys.readouterr().err)
    assert resume("bf16_buckets", "--no-load-optim --exit-interval 1") == 0


def flip_a_weight(file):
    with zipfile.ZipFile(file) as archive:
        entry = next(each for each in archive.infolist() if each.filename.endswith("data/0"))
    data = bytearray(file.read_bytes())
    data[entry.header_offset + 300] ^= 1
    file.write_bytes(data)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-200])


@pytest.mark.parametrize(
    ("path", "damage", "says"),
    [
        ("tied_tp2_pp2/*/mp_rank_01_001", shutil.rmtree, "rank 1 of pipeline stage 1"),
        ("legacy/*/mp_rank_00_001", shutil.rmtree, "saved by 2 pipeline-parallel ranks"),
        ("legacy/*/mp_rank_00_001/*.pt", cut_short, "mp_rank_00_001/model_optim_rng.pt"),
        ("legacy/*/mp_rank_00_001/*.pt", flip_a_weight, "Bad CRC"),
        (f"legacy/{TRACKER}", Path.unlink, "Name one with --ckpt-step"),
        ("v19/*/__0_0.distcp", Path.unlink, "__0_0.distcp (No such file"),
        ("v19/*/__0_0.distcp", cut_short, "shorter than the index says"),
        ("v19/*/.metadata", Path.unlink, ".metadata (No such file"),
        ("v19/*/.metadata", cut_short, "damaged or incomplete"),
    ],
)
def test_damage_is_named(here, path, damage, says, capsys):
    damage(next(here.glob(path)))
    assert resume(path.partition("/")[0]) == 1
    assert says in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (
            lambda saved: saved["model"].update({"layers.0.mlp.router.weight": torch.ones(2)}),
            "mlp.router.weight",
        ),
        (lambda saved: setattr(saved["args"], "qk_l2_norm", True), "--qk-l2-norm"),
        (lambda saved: setattr(saved["args"], "softmax_type", "off-by-one"), "--softmax-type"),
        (lambda saved: setattr(saved["args"], "embedding_multiplier_scale", 8.0), "--embedding-multiplier"),
        (lambda saved: setattr(saved["args"], "position_embedding_type", "alibi"), "alibi"),
        (lambda saved: saved.pop("checkpoint_version"), "checkpoint_version below 2"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused(here, edit, says, capsys):
    rewrite("legacy", edit)
    assert resume("legacy") == 2
    assert says in capsys.readouterr().err


def test_neutral_arguments_and_a_window_from_yaml_are_read(here, capsys):
    neutral = {"embedding_multiplier_scale": 1.0, "cla_share_factor": 1, "window_size": [4, 0]}
    rewrite("legacy", lambda saved: vars(saved["args"]).update(neutral))
    assert resume("legacy", "--dry-run") == 0
    assert "window was 5 and is None" in capsys.readouterr().out


def test_folders_that_are_not_one_checkpoint_are_refused(here, capsys):
    def refused(name, line=""):
        assert resume(name, f"--dry-run {line}") in (1, 2)
        return capsys.readouterr().err

    assert "Give the folder above it" in refused("legacy", "--load legacy/iter_0000004/mp_rank_00_000")
    Path("deepspeed/global_step4").mkdir(parents=True)
    Path("deepspeed/global_step4/mp_rank_00_model_states.pt").touch()
    assert "as DeepSpeed's" in refused("legacy", "--load deepspeed")
    seeds = iter(range(2))
    rewrite("legacy", lambda saved: setattr(saved["args"], "seed", next(seeds)))
    assert "another iteration or run" in refused("legacy")
    ranks = here / "tied_tp2_pp2/iter_0000004"
    shutil.copytree(ranks / "mp_rank_00_001", ranks / "mp_rank_01_001", dirs_exist_ok=True)
    assert "mp_rank_01_001 is a copy of" in refused("tied_tp2_pp2")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_pickled_code_runs(here):
    rewrite("legacy", lambda saved: saved.update(rng_state=MakesAFolder()))
    Path("v19/iter_0000004/.metadata").write_bytes(pickle.dumps(MakesAFolder()))
    assert (resume("legacy", "--exit-interval 1"), resume("v19")) == (0, 1)
    assert not Path("ran").exists()
    pickle.loads(Path("v19/iter_0000004/.metadata").read_bytes())
    assert Path("ran").exists()


def test_tensor_parallel_parts_join_to_the_whole():
    shapes = {"blocks.0.mlp.up.weight": (8, 1), "blocks.0.mlp.down.weight": (1, 4)}
    parts = names.split("blocks.0.mlp.up.weight", torch.arange(8)[:, None], 2, shapes)
    assert [part.flatten().tolist() for part in parts] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert names.join("blocks.0.mlp.up.weight", parts, shapes).flatten().tolist() == list(range(8))
