"""A run never writes over or prunes checkpoints in --save that it does not continue."""

import shutil

import pytest

from gradslab import load_checkpoint
from tests.ranks import run_ranks
from tests.trainer.harness import column, command, pretrain, pretrain_each, train

SHORT = "--num-layers 1 --global-batch-size 4 --eval-iters 0 --lr-decay-iters 4"
SHORT += " --train-iters 4 --save-interval 2"
TRACKER = "latest_checkpointed_iteration.txt"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in folder.glob("iter_*"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Run a has iterations 2 and 4. Run b, of another seed, has 6 too."""
    folder = tmp_path_factory.mktemp("runs")
    train(f"{SHORT} --save {folder / 'a'}", f"{SHORT} --save {folder / 'b'} --seed 2 --train-iters 6")
    return folder


@pytest.fixture
def here(runs, tmp_path, monkeypatch):
    shutil.copytree(runs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


REFUSED = [
    "",
    "--load typo",
    "--load typo --train-iters 1",
    "--load typo --pretrained-checkpoint b",
    "--pretrained-checkpoint b",
    "--load a --finetune",
    "--load b --finetune",
    "--load b --ckpt-step 2",
    "--load b --train-iters 8 --keep-last 1",
    "--load b --ckpt-step 4 --train-iters 8 --keep-last 1",
]


@pytest.mark.parametrize("restarts", ["0", "1"])
def test_a_run_that_would_destroy_another_is_refused(here, restarts, monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts)
    before = contents(here / "a")
    for line in REFUSED:
        assert pretrain(SHORT, "--save a", line) == 2, line
        assert "--save a holds a run at iteration 4" in capsys.readouterr().err, line
    assert contents(here / "a") == before


def test_all_ranks_refuse_and_all_go_back(here):
    lines = [f"{SHORT} --save {here / 'a'} --load {here / load}" for load in ("typo", "a --ckpt-step 2")]
    assert run_ranks(2, pretrain_each, *lines) == [[2, 0]] * 2
    assert names(here / "a") == ["iter_0000002", "iter_0000004", "iter_0000004.set-aside-1"]


def test_a_hugging_face_start_and_a_wholly_damaged_run_are_no_exception(here, capsys):
    pytest.importorskip("transformers")
    assert command("export --load b --out hf") == 0
    for file in here.glob("a/*/gradslab.json"):
        file.unlink()
    assert pretrain(SHORT, "--save a --load typo --init-from-hf hf") == 2
    assert "--load typo has no checkpoint, and --save a holds a run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "added"),
    [
        ("--load b --train-iters 7", ["iter_0000007"]),
        ("--load b --finetune --train-iters 1", ["iter_0000001"]),
        ("--load b --keep-last 1", []),
        ("--load b --skip-train", []),
        ("--load typo --exit-on-missing-checkpoint", []),
        ("--dry-run", []),
        ("--load a --ckpt-step 2 --dry-run", []),
    ],
)
def test_a_run_that_harms_nothing_goes_ahead(here, line, added):
    before = contents(here / "a/iter_0000002"), contents(here / "a/iter_0000004")
    train(f"{SHORT} --save a {line}")
    assert names(here / "a") == sorted(["iter_0000002", "iter_0000004", *added])
    assert (contents(here / "a/iter_0000002"), contents(here / "a/iter_0000004")) == before


@pytest.mark.parametrize("load", ["copy", "link", "a/iter_0000004"])
def test_the_same_run_by_another_path_is_continued(here, load):
    shutil.copytree("a", "copy")
    (here / "link").symlink_to("a")
    train(f"{SHORT} --save a --load {load} --train-iters 6 --keep-last 1")
    assert names(here / "a") == ["iter_0000006"]


@pytest.mark.parametrize("how", ["--ckpt-step", "tracker", "damage"])
def test_going_back_keeps_the_later_checkpoints(here, how, capsys):
    if how == "tracker":
        (here / "a" / TRACKER).write_text("2")
    if how == "damage":
        (here / "a/iter_0000004/rank_00000.bin").write_bytes(b"cut short")
    before = contents(here / "a/iter_0000004")
    line = "--ckpt-step 2" * (how == "--ckpt-step")
    train(f"{SHORT} --save a --load a --seed 3 --train-iters 6 --keep-last 1 {line}")
    assert "kept as iter_0000004.set-aside-1" in capsys.readouterr().out
    assert names(here / "a") == ["iter_0000004.set-aside-1", "iter_0000006"]
    assert contents(here / "a/iter_0000004.set-aside-1") == before
    assert how == "damage" or load_checkpoint("a/iter_0000004.set-aside-1").iteration == 4


def test_a_start_that_fails_renames_nothing(here):
    before = contents(here / "a")
    assert pretrain(SHORT, "--save a --load a --ckpt-step 2 --data-path missing") == 2
    assert contents(here / "a") == before


def test_pretrained_weights_serve_the_first_launch_only(here, capsys):
    line = f"{SHORT} --pretrained-checkpoint b --load c --save c --exit-interval 2"
    train(line, line, f"{SHORT} --load b --finetune --run-dir d")
    assert column("c", "start_iteration", "run") == [0, 2]
    assert column("c") == column("d")
    assert pretrain(SHORT, "--pretrained-checkpoint typo") == 2
    assert "--pretrained-checkpoint typo has no checkpoint" in capsys.readouterr().err


def test_a_dry_run_opens_the_checkpoint(here, capsys):
    train(f"{SHORT} --dry-run --load a --ckpt-step 2", f"{SHORT} --dry-run --load typo --finetune --save a")
    said = capsys.readouterr().out
    assert "the next iteration is 3" in said and "no checkpoint was checked" in said
    assert pretrain(SHORT, "--dry-run --load a --hidden-size 64") == 2
    assert "hidden_size was 32 and is 64 (--hidden-size)" in capsys.readouterr().err
