"""Damage, crashes, full disks and other people's files, in one process."""

import io
import json
import os
import pickle
import random
import shutil
import subprocess
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from gradslab import CheckpointError, UsageError
from gradslab.checkpoint import CheckpointWarning, check_save_directory, load_checkpoint, save_checkpoint
from tests.faults.training import assert_identical, build, state_of, train

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def run(tmp_path):
    """Checkpoints of iterations 1 to 3 in tmp_path, and the state at each."""
    model, optimizer = build()
    states = {}
    for step in (1, 2, 3):
        train(model, optimizer, step - 1, step)
        save_checkpoint(tmp_path, model, optimizer, iteration=step)
        states[step] = state_of(model, optimizer)
    return states


def load_state(directory, **options):
    model, optimizer = build(seed=9)
    return load_checkpoint(directory, model, optimizer, **options), state_of(model, optimizer)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def flip(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


def reseal(path, edit):
    document = json.loads(path.read_bytes())
    del document["crc32"]
    edit(document)
    document["crc32"] = zlib.crc32(json.dumps(document, separators=(",", ":")).encode())
    path.write_text(json.dumps(document))


def test_megatrons_names(tmp_path, run):
    assert sorted(os.listdir(tmp_path)) == ["iter_0000001", "iter_0000002", "iter_0000003", TRACKER]
    assert sorted(os.listdir(tmp_path / "iter_0000003")) == ["gradslab.json", "rank_00000.bin"]
    assert (tmp_path / TRACKER).read_text() == "3"
    assert_identical(load_state(tmp_path, iteration=1)[1], run[1])
    assert_identical(load_state(tmp_path / "iter_0000002")[1], run[2])
    with pytest.raises(CheckpointError, match=r"no checkpoint of iteration 7\. It has: 3, 2, 1"):
        load_checkpoint(tmp_path, iteration=7)


def test_no_checkpoint_is_not_an_error(tmp_path):
    assert load_checkpoint(tmp_path) is None
    assert load_checkpoint(tmp_path / "not yet") is None


DAMAGE = {
    "rank_00000.bin fails its checksum": lambda path: flip(path / "rank_00000.bin", 5000),
    "rank_00000.bin has 100 bytes": lambda path: os.truncate(path / "rank_00000.bin", 100),
    "rank_00000.bin is missing": lambda path: (path / "rank_00000.bin").unlink(),
    "gradslab.json is missing": lambda path: (path / "gradslab.json").unlink(),
    "gradslab.json is cut short": lambda path: os.truncate(path / "gradslab.json", 100),
    "its folder is missing": shutil.rmtree,
    "do not make up one whole tensor": lambda path: reseal(
        path / "gradslab.json", lambda document: document["tensors"]["model/rare"].update(shape=[10**15])
    ),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_skipped(tmp_path, run, reason):
    DAMAGE[reason](tmp_path / "iter_0000003")
    with pytest.warns(CheckpointWarning, match=f"iter_0000003 is damaged: .*{reason}"):
        loaded, state = load_state(tmp_path)
    assert loaded.iteration == 2 and reason in loaded.notices[0]
    assert_identical(state, run[2])
    with pytest.raises(CheckpointError, match=reason if "folder" not in reason else "no checkpoint of"):
        load_checkpoint(tmp_path, iteration=3)


def test_any_flipped_bit_in_the_manifest_is_noticed(tmp_path, run):
    manifest, draw = tmp_path / "iter_0000003" / "gradslab.json", random.Random(0)
    original, expected = manifest.read_bytes(), json.loads(manifest.read_bytes())
    for _ in range(150):
        flip(manifest, draw.randrange(len(original)), draw.randrange(8))
        try:
            load_checkpoint(tmp_path, iteration=3)
        except CheckpointError as error:
            assert "is damaged" in str(error)
        else:  # Such as 1e-08 turned into 1E-08.
            assert json.loads(manifest.read_bytes()) == expected
        manifest.write_bytes(original)


def test_with_no_whole_checkpoint_the_run_stops(tmp_path, run):
    for step in run:
        flip(tmp_path / f"iter_{step:07d}" / "rank_00000.bin", 0)
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=r"No whole checkpoint.*0003.*0002.*0001"):
        load_state(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("text", "iteration"),
    [(b"2\r\n", 2), (b"\xef\xbb\xbf 2", 2), ("2\n".encode("utf-16"), 2), (b"", 3), (b"\0\xff", 3), (None, 3)],
)
def test_the_tracker_as_people_leave_it(tmp_path, run, text, iteration):
    (tmp_path / TRACKER).unlink()
    if text is not None:
        (tmp_path / TRACKER).write_bytes(text)
    loaded, state = load_state(tmp_path)
    assert loaded.iteration == iteration and TRACKER in loaded.notices[0]
    assert_identical(state, run[iteration])


def test_a_release_gives_weights_only(tmp_path, run):
    (tmp_path / "iter_0000002").rename(tmp_path / "release")
    (tmp_path / TRACKER).write_text("release\n")
    loaded, state = load_state(tmp_path)
    assert loaded.release and loaded.iteration == 0
    assert torch.equal(state["hidden.weight"], run[2]["hidden.weight"]) and "gain:step" not in state


def test_a_newer_format_stops_the_load_instead_of_being_skipped(tmp_path, run):
    reseal(tmp_path / "iter_0000003" / "gradslab.json", lambda document: document.update(version=99))
    with pytest.raises(CheckpointError, match=r"format version 99.*Upgrade gradslab"):
        load_checkpoint(tmp_path)


def test_keep_last_spares_what_is_not_its_to_remove(tmp_path, run):
    model, optimizer = build()
    (tmp_path / "iter_0000001" / "notes.txt").write_text("mine")
    save_checkpoint(tmp_path, model, optimizer, iteration=50)
    save_checkpoint(tmp_path, model, optimizer, iteration=4)
    os.truncate(tmp_path / "iter_0000004" / "rank_00000.bin", 1)
    save_checkpoint(tmp_path, model, optimizer, iteration=5, keep_last=2)
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("iter_*")) == [1, 3, 4, 5, 50]
    assert load_checkpoint(tmp_path).iteration == 5


class Crash(BaseException):
    """Nothing catches it, as nothing would catch a SIGKILL."""


@pytest.mark.parametrize("iteration", [3, 4])
def test_a_crash_at_any_disk_operation_loses_nothing(tmp_path, run, monkeypatch, iteration):
    model, optimizer = build(seed=5)
    train(model, optimizer, 0, 1)
    new, left, outcomes = state_of(model, optimizer), [0], []

    def crashing(operation):
        def call(*args, **kwargs):
            left[0] -= 1
            if left[0] < 0:
                raise Crash
            return operation(*args, **kwargs)

        return call

    for point in range(100):
        copy = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-{point}"))
        left[0] = point
        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "replace", "unlink", "rmdir", "mkdir"):
                patch.setattr(os, name, crashing(getattr(os, name)))
            try:
                save_checkpoint(copy, model, optimizer, iteration=iteration, keep_last=1)
                break
            except Crash:
                pass
        state = load_state(copy)[1]
        outcomes.append(torch.equal(state["gain"], new["gain"]))
        assert_identical(state, new if outcomes[-1] else run[3])
        save_checkpoint(copy, model, optimizer, iteration=9, keep_last=1)
        assert sorted(os.listdir(copy)) == ["iter_0000009", TRACKER]
    assert outcomes == sorted(outcomes) and outcomes.count(False) > 4 and outcomes.count(True) > 4


def test_everything_is_on_disk_before_it_is_published(tmp_path, monkeypatch):
    events, fsync, rename, replace = [], os.fsync, os.rename, os.replace

    def sync(descriptor):
        events.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(os, "rename", lambda old, new: (rename(old, new), events.append(Path(new).name)))
    monkeypatch.setattr(os, "replace", lambda old, new: (replace(old, new), events.append(Path(new).name)))
    path = save_checkpoint(tmp_path, *build(), iteration=1).path
    published, tracked = events.index(path.name), events.index(TRACKER)
    assert {each.stat().st_ino for each in (path, *path.iterdir(), tmp_path / TRACKER)} <= set(
        events[:published]
    )
    assert tmp_path.stat().st_ino in events[published:tracked] and tmp_path.stat().st_ino in events[tracked:]


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=160k", "tmpfs", str(tmp_path)]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield tmp_path
    subprocess.run(["umount", str(tmp_path)], check=True)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_full_disk_leaves_the_earlier_checkpoints_intact(small_disk, asynchronous):
    model, optimizer = build()
    train(model, optimizer, 0, 1)
    save_checkpoint(small_disk, model, optimizer, iteration=1)
    before, free, failures = contents(small_disk), shutil.disk_usage(small_disk).free, 0
    for room in range(0, free, 4096):  # So that the data, receipt, manifest and tracker each meet the end.
        (small_disk / "ballast").write_bytes(bytes(free - room))
        try:
            save_checkpoint(
                small_disk, model, optimizer, iteration=2, keep_last=1, asynchronous=asynchronous
            ).wait()
            break
        except CheckpointError as error:
            assert "No space left on device" in str(error) and "earlier checkpoints are intact" in str(error)
            failures += 1
        (small_disk / "ballast").unlink()
        assert contents(small_disk) == before
    assert failures > 10 and load_checkpoint(small_disk).iteration == 2


@pytest.mark.parametrize(
    "file",
    [
        "iter_0001000/mp_rank_00/model_optim_rng.pt",
        "release/mp_rank_00_000/x.pt",
        "iter_0000010/__0_0.distcp",
    ],
)
def test_megatrons_own_checkpoints_are_explained_and_never_touched(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("precious")
    (tmp_path / TRACKER).write_text("1000")
    before = contents(tmp_path)
    for attempt in (
        lambda: check_save_directory(tmp_path),
        lambda: save_checkpoint(tmp_path, *build(), iteration=1000, keep_last=1),
        lambda: load_checkpoint(tmp_path),
        lambda: load_checkpoint(tmp_path / Path(file).parts[0]),
    ):
        with pytest.raises(UsageError, match="Megatron's own"):
            attempt()
    assert contents(tmp_path) == before


def test_loading_unpickles_nothing(tmp_path, run, monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("a pickle was loaded")

    (tmp_path / "iter_0000003" / ".metadata").write_bytes(pickle.dumps(io.BytesIO()))
    for owner, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(owner, name, refuse)
    assert_identical(load_state(tmp_path)[1], run[3])


def test_extra_values_come_back_as_they_went(tmp_path):
    values = {
        "text": "δ \ud800 </script>",
        "numbers": [2**80, -0.0, float("inf"), 0.1, np.float32(0.5), True, None],
        "$": {1: (2, 3), (4, 5): b"\0"},
        "milestones": Counter({30: 1}),
        "dtype": torch.bfloat16,
    }
    tensors = [torch.tensor(3), torch.rand(40, 50).bfloat16().T, torch.empty(0, 2), torch.arange(9)[::9] > 0]
    save_checkpoint(tmp_path, nn.Linear(1, 1), iteration=0, extra=values, rank_extra=tensors)
    loaded = load_checkpoint(tmp_path)
    assert loaded.extra == values and isinstance(loaded.extra["milestones"], Counter)
    assert_identical(dict(enumerate(loaded.rank_extra)), dict(enumerate(tensors)))
    assert (loaded.world_size, loaded.has_optimizer, loaded.release) == (1, False, False)


def test_all_generators_resume(tmp_path):
    def draw():
        return torch.rand(1).item(), random.gauss(0, 1), np.random.randn()

    model = nn.Linear(1, 1)
    draw()
    save_checkpoint(tmp_path, model, iteration=0)
    expected = draw()
    load_checkpoint(tmp_path, model, load_rng=False)
    assert not set(draw()) & set(expected)
    load_checkpoint(tmp_path, model)
    assert draw() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"iteration": -1}, "iteration must be"),
        ({"iteration": 1.5}, "iteration must be"),
        ({"iteration": 1, "keep_last": 0}, "keep_last must be"),
        ({"iteration": 1, "extra": {"flags": [Path()]}}, r"extra\['flags'\]\[0\] is a PosixPath"),
        ({"iteration": 1, "optimizer": torch.optim.SGD([nn.Parameter(torch.ones(1))])}, "not in the model"),
    ],
)
def test_bad_arguments_leave_nothing_behind(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        save_checkpoint(tmp_path, nn.Linear(1, 1), **options)
    assert os.listdir(tmp_path) == []


def test_a_file_or_a_checkpoint_is_no_folder_to_save_in(tmp_path, run):
    with pytest.raises(UsageError, match="a file is in the way"):
        check_save_directory(tmp_path / TRACKER)
    with pytest.raises(UsageError, match="is itself one checkpoint"):
        check_save_directory(tmp_path / "iter_0000001")
    with pytest.raises(UsageError, match="is a file"):
        load_checkpoint(tmp_path / TRACKER)


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, run):
    model, optimizer = build(seed=9)
    before, trained = state_of(model, optimizer), [each for each in model.parameters() if each.requires_grad]
    for other, message in (
        (torch.optim.SGD(trained), "state of AdamW, not SGD"),
        (torch.optim.AdamW(trained), "no group like group 0"),
        (torch.optim.AdamW(model.parameters()), "trains frozen"),
    ):
        with pytest.raises(UsageError, match=message):
            load_checkpoint(tmp_path, model, other)
    assert_identical(state_of(model, optimizer), before)
    model.back, model.new = nn.Linear(101, 8, bias=False), nn.Linear(1, 1, bias=False)
    with pytest.raises(
        UsageError, match=r"lacks new.weight; the model lacks back.bias; back.weight is \[7, 101\]"
    ):
        load_checkpoint(tmp_path, model)


def test_untied_weights_are_not_silently_tied(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    save_checkpoint(tmp_path, model, iteration=0)
    model[1].weight = model[0].weight
    with pytest.raises(UsageError, match=r"1\.weight is tied to 0\.weight"):
        load_checkpoint(tmp_path, model)


@pytest.mark.parametrize("kind", ["SGD", "NAdam", "Adafactor", "Adagrad", "RMSprop", "ASGD"])
def test_other_stock_optimizers_resume_exactly(tmp_path, kind):
    def start(seed):
        model = build(seed=seed, model={"dropout": 0.2})[0]
        options = {"momentum": 0.9} if kind == "SGD" else {}
        return model, getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options)

    unbroken, resumed = start(0), start(1)
    train(*unbroken, 0, 2)
    save_checkpoint(tmp_path, *unbroken, iteration=2)
    expected = train(*unbroken, 2, 5)
    load_checkpoint(tmp_path, *resumed)
    assert train(*resumed, 2, 5) == expected
    assert_identical(state_of(*resumed), state_of(*unbroken))


def test_compiled_and_plain_models_share_checkpoints(tmp_path, run):
    model, optimizer = build(seed=9)
    model.hidden = torch.compile(model.hidden, backend="eager")
    load_checkpoint(tmp_path, torch.compile(model, backend="eager"), optimizer)
    save_checkpoint(tmp_path, torch.compile(model, backend="eager"), optimizer, iteration=4)
    assert_identical(load_state(tmp_path)[1], run[3])
