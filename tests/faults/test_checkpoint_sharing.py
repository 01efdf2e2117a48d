"""A folder that others use too: the user, a second job, a reader. And paths and values that are odd."""

import errno
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradslab import CheckpointError, CheckpointWarning, UsageError, load_checkpoint, save_checkpoint
from gradslab.checkpoint import check_save_directory, choose, folder, lock, lock_save_directory, manifest
from gradslab.checkpoint.job import SaveJob
from gradslab.checkpoint.manifest import Manifest
from tests.ranks import Job, run_ranks

TRACKER = "latest_checkpointed_iteration.txt"


def save(directory, *iterations, value=None, **options):
    """The weights and `extra` are `value`, or the iteration."""
    for iteration in iterations:
        model, mark = nn.Linear(20, 20, bias=False), iteration if value is None else value
        nn.init.constant_(model.weight, mark)
        save_checkpoint(directory, model, iteration=iteration, extra=mark, **options)


def load(directory, **options):
    model = nn.Linear(20, 20, bias=False)
    loaded = load_checkpoint(directory, model, **options)
    assert model.weight.unique().tolist() == [loaded.extra]
    return loaded.extra


def iterations(directory):
    return sorted(int(path.name[5:]) for path in directory.glob("iter_???????"))


def rot(path):
    """One bit, and no trace in the file's size or time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[9] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def prune_around_damage(directory):
    first = dist.get_rank() == 0
    for damaged in range(2):
        save(run := directory / str(damaged), 1, 2, 3, keep_last=3)
        if first:
            rot(run / "iter_0000003" / f"rank_0000{damaged}.bin")
            rot(run / "iter_0000002" / f"rank_0000{1 - damaged}.bin")
        save(run, 4, keep_last=2, asynchronous=bool(damaged))
        assert load(run, iteration=1) == 1
        save(run, 5, keep_last=2)
        assert iterations(run) == [4, 5]
    with lock_save_directory(directory):
        assert (directory / lock.LOCK).exists()
        save(directory, 1)


def test_pruning_keeps_the_newest_that_is_really_whole(tmp_path):
    run_ranks(2, prune_around_damage, tmp_path)


def save_beside_an_unawaited_save(directory):
    rank, groups = dist.get_rank(), [dist.new_group([each]) for each in range(2)]
    write = SaveJob.write
    if rank == 1:  # It starts to write once rank 0 has saved alone, and so is the one to publish.
        SaveJob.write = lambda job: (job.size == 1 or dist.barrier(), write(job))
    handle = save_checkpoint(directory, nn.Identity(), iteration=1, asynchronous=True)
    if rank == 0:
        save(directory, 2, process_group=groups[0])
        dist.barrier()
    else:
        save(directory, 3, process_group=groups[1])
    dist.barrier()
    handle.wait()
    assert iterations(directory) == [1, 2, 3]


def test_an_asynchronous_save_outlives_another_groups_and_unlocks_by_itself(tmp_path):
    run_ranks(2, save_beside_an_unawaited_save, tmp_path)


def test_keep_every_spares_multiples_and_does_not_count_them(tmp_path):
    save(tmp_path, *range(1, 8), keep_last=2, keep_every=3)
    assert iterations(tmp_path) == [3, 5, 6, 7]
    save(tmp_path, 9, keep_last=1, keep_every=3)
    assert iterations(tmp_path) == [3, 6, 9]


def test_pruning_spares_what_links_point_to_and_all_that_is_the_users(tmp_path):
    save(run := tmp_path / "run", *range(1, 10))
    (run / "best").symlink_to("iter_0000001")
    (run / "exports").mkdir()
    (run / "exports" / "weights").symlink_to(run / "iter_0000002" / "rank_00000.bin")
    (tmp_path / "beside").symlink_to("run/iter_0000003")
    (run / "iter_0000004" / ".notes").write_text("mine")
    (run / "iter_0000005" / "rank_00007.bin").write_text("mine")
    shutil.copytree(run / "iter_0000006", run / "iter_6")
    (run / "iter_0000007").rename(run / "iter_0000017")
    (run / "iter_0000008" / ".DS_Store").write_text("nobody's")
    for name in ("iter_0000010", "iter_0000011"):
        (run / name).mkdir()
    (run / "iter_0000011" / "rank_00000.bin").write_text("another program's")
    (run / "loop").symlink_to("loop")
    save(run, 20, keep_last=1)
    assert iterations(run) == [1, 2, 3, 4, 5, 10, 11, 17, 20]
    assert (load(run / "best"), load(tmp_path / "beside"), load(run / "iter_6")) == (1, 3, 6)


def test_saving_an_iteration_again_leaves_the_users_files_where_they_are(tmp_path):
    save(tmp_path, 1)
    save(tmp_path / "archive", 3)
    for file in ("iter_0000001/.notes", "iter_0000001/hf/config.json", "iter_0000002/results.txt"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("mine")
    (tmp_path / "iter_0000003").symlink_to("archive/iter_0000003")
    (tmp_path / "iter_0000004").symlink_to("nowhere")
    save(tmp_path, 1, 2, 3, 4, value=9)
    for file in ("iter_0000001/.notes", "iter_0000001/hf/config.json", "iter_0000002/results.txt"):
        assert (tmp_path / file).read_text() == "mine"
    assert [load(tmp_path, iteration=each) for each in (1, 2, 3, 4)] == [9] * 4
    assert load(tmp_path / "archive") == 3 and not list(tmp_path.glob("iter_000000[12].*"))


@pytest.mark.parametrize("link", ["run", "run/iter_0000005", "run/release", f"run/{TRACKER}"])
def test_a_dangling_link_is_no_fresh_start(tmp_path, link):
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to("gone")
    with pytest.raises(CheckpointError, match=r"link to gone|unreadable"):
        load_checkpoint(tmp_path / "run")


def test_the_checkpoint_that_was_asked_for_or_an_error(tmp_path):
    save(tmp_path, 1, 2, 3, keep_last=2)
    assert load(tmp_path / "iter_0000002", iteration=2) == 2
    with pytest.raises(UsageError, match="holds iteration 3, and iteration 2 was asked for"):
        load(tmp_path / "iter_0000003", iteration=2)
    with pytest.raises(CheckpointError, match="may have been pruned"):
        load(tmp_path / "iter_0000001")
    assert load_checkpoint(tmp_path / "rounds" / "iter_2") is None
    (tmp_path / "iter_0000001").mkdir()
    with pytest.raises(CheckpointError, match=r"gradslab\.json is missing"):
        load(tmp_path / "iter_0000001")


def hold_and_fork(directory):
    lock_save_directory(directory)
    save(directory, 1)
    if not (child := os.fork()):
        time.sleep(60)
        os._exit(0)
    print(child)
    time.sleep(60)


def test_a_second_job_is_refused_until_the_first_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "WAIT_S", 0)
    with Job(1, hold_and_fork, tmp_path, start_group=False, env={"TORCHELASTIC_RUN_ID": "a"}) as job:
        deadline, holder = time.monotonic() + 50, job.processes[0]
        while not job.stdout(0).strip():
            assert time.monotonic() < deadline, job.output()
            time.sleep(0.01)
        child = int(job.stdout(0))
        try:
            for attempt in (lambda: lock_save_directory(tmp_path), lambda: save(tmp_path, 2, keep_last=1)):
                with pytest.raises(CheckpointError, match=rf"Another job \(process {holder.pid} on "):
                    attempt()
            assert load(tmp_path) == 1
            # A restarted job outwaits its former self.
            sleep = time.sleep
            monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a")
            monkeypatch.setattr(time, "sleep", lambda seconds: (holder.kill(), sleep(seconds)))
            save(tmp_path, 2, keep_last=1)
        finally:
            os.kill(child, signal.SIGKILL)  # Raises unless it has outlived its parent.
    assert sorted(os.listdir(tmp_path)) == ["iter_0000002", TRACKER]


def test_a_file_system_without_locks_still_saves(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "lockf", refuse)
    with pytest.warns(CheckpointWarning, match="cannot be locked"):
        save(tmp_path, 1)
    assert load(tmp_path) == 1


def test_a_killed_jobs_last_rank_cannot_publish_what_is_being_cleared(tmp_path, monkeypatch):
    save(tmp_path, 1)
    publish = folder.publish

    def publish_late(staging, iteration):
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "rmtree", lambda path, **_: (path / "rank_00000.bin").unlink())
            folder.begin(tmp_path, iteration)
        publish(staging, iteration)

    monkeypatch.setattr(folder, "publish", publish_late)
    with pytest.raises(CheckpointError, match="earlier checkpoints are intact"):
        save(tmp_path, 2, keep_last=1)
    assert load(tmp_path) == 1


@pytest.mark.parametrize("iteration", [1, 2])
@pytest.mark.parametrize(
    ("owner", "name", "expected"),
    [
        (choose, "_survey", 7),
        (manifest, "_read_manifest", 7),
        (Manifest, "hold_open", 1),
        (Manifest, "verify", 1),
    ],
)
def test_a_reader_gets_one_whole_checkpoint(tmp_path, monkeypatch, iteration, owner, name, expected):
    """A live job replaces or prunes the checkpoint just after each stage of the load."""
    save(tmp_path, 1)
    stage = getattr(owner, name)

    def then_save(*arguments):
        result = stage(*arguments)
        monkeypatch.undo()
        save(tmp_path, iteration, value=7, keep_last=1)
        return result

    monkeypatch.setattr(owner, name, then_save)
    assert load(tmp_path) == expected and load(tmp_path) == 7


def test_a_file_that_could_not_be_held_open_is_not_mixed_up(tmp_path, monkeypatch):
    save(tmp_path, 1)
    verify = Manifest.verify
    monkeypatch.setattr(manifest, "_MOST_OPEN_FILES", 0)
    monkeypatch.setattr(
        Manifest, "verify", lambda *arguments: (verify(*arguments), save(tmp_path, 1, value=7))
    )
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        load(tmp_path)


def test_odd_paths_are_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("gone")
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "fifo")
    before = sorted(os.listdir(tmp_path))
    for path, message in (
        (tmp_path / "loop", "symbolic links"),
        (tmp_path / "dangling" / "run", "link to gone"),
        (tmp_path / "file" / "run", "a file is in the way"),
        (tmp_path / "fifo", "a file"),
        (tmp_path / ("x" * 300), "too long"),
        (tmp_path / ("x/" * 1500), "too deeply"),
        (tmp_path / "a\0b", "NUL"),
        ("~nosuchuser/run", "unknown user"),
        (b"run", "must be a path"),
    ):
        for attempt in (load_checkpoint, check_save_directory, lock_save_directory, lambda at: save(at, 1)):
            with pytest.raises((UsageError, CheckpointError), match=message):
                attempt(path)
    assert sorted(os.listdir(tmp_path)) == before


def use_a_read_only_folder(directory):
    save(directory, 1)
    load(directory)
    directory.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Permissions do not bind root.
    with pytest.raises(CheckpointError, match=r"Permission denied\. Choose a writable folder"):
        save(directory, 2)
    loaded = load(directory)
    os.seteuid(user)
    return loaded


def test_a_read_only_folder_loads_and_refuses_a_save():
    with tempfile.TemporaryDirectory() as directory:
        assert run_ranks(1, use_a_read_only_folder, Path(directory), start_group=False) == [1]


@pytest.mark.parametrize("name", ["iter_0000002/gradslab.json", "iter_0000002/rank_00000.bin", TRACKER])
@pytest.mark.parametrize("kind", ["fifo", "huge"])
@pytest.mark.filterwarnings("ignore:Skipped a checkpoint")
def test_a_fifo_or_an_absurd_size_is_damage(tmp_path, name, kind):
    save(tmp_path, 1, 2)
    if kind == "fifo":
        (tmp_path / name).unlink()
        os.mkfifo(tmp_path / name)
    else:
        os.truncate(tmp_path / name, 1 << 40)
    assert load(tmp_path) == (2 if name == TRACKER else 1)
    save(tmp_path, 3, keep_last=2)
    assert load(tmp_path) == 3
    shutil.rmtree(tmp_path)


class HashableList(list):
    __hash__ = object.__hash__


def nested(depth):
    return (nested(depth - 1),) if depth else 1


def test_what_would_never_load_is_not_saved(tmp_path):
    endless = []
    endless.append(endless)
    for options, message in (
        ({"extra": nested(400)}, "levels deep"),
        ({"rank_extra": endless}, "holds itself"),
        ({"extra": {10**5000: 1}}, "A key of extra is a number of 16,610 bits"),
        ({"extra": {(HashableList(),): 1}}, "holds a list"),
        ({"extra": torch.qint8}, "is a dtype"),
        ({"iteration": 10**5000}, "iteration must be"),
        ({"keep_every": 0}, "keep_every must be"),
    ):
        with pytest.raises(UsageError, match=message):
            save_checkpoint(tmp_path, nn.Identity(), **{"iteration": 1, **options})
    assert os.listdir(tmp_path) == []
    save_checkpoint(tmp_path, nn.Identity(), iteration=2**63 - 1, extra=nested(100), rank_extra=nested(100))
    assert load_checkpoint(tmp_path).extra == nested(100)
    for iteration in (10**5000, -1, "1", True):
        with pytest.raises(UsageError, match="iteration must be"):
            load_checkpoint(tmp_path, iteration=iteration)
