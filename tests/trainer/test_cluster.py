"""Ranks that mpirun or srun has started."""

import contextlib
import io
import os

import pytest

from gradslab import UsageError
from gradslab.trainer.cluster import rank_variables
from tests.ranks import run_ranks
from tests.trainer.harness import NO_DROPOUT, column, metrics, pretrain, train


def open_mpi(rank, size, local_rank, local_size):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


def slurm(rank, size, local_rank, host=0, tasks=None):
    values = {"PROCID": rank, "STEP_NUM_TASKS": size, "LOCALID": local_rank, "NODEID": host}
    values |= {"STEP_TASKS_PER_NODE": tasks or size, "STEP_NODELIST": "r[1-2]gpu[07-09,12],spare"}
    return {f"SLURM_{name}": str(value) for name, value in (values | {"JOB_ID": 7, "STEP_ID": 1}).items()}


NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (open_mpi(1, 2, 1, 2), "1 2 1 2 127.0.0.1 29500"),
        (MPICH, "1 2 1 2 127.0.0.1 29500"),
        (open_mpi(9, 16, 1, 8) | slurm(1, 2, 0, 1, "1(x2)") | {"MASTER_ADDR": "a"}, "9 16 1 8 a 29500"),
        (slurm(25, 28, 1, 3, "8(x3),4"), "25 28 1 4 r1gpu07 20708"),
        (slurm(9, 16, 1, 1, "8(x2)") | {"RANK": "9", "MASTER_PORT": "5"}, "9 16 1 8 r1gpu07 5"),
    ],
)
def test_the_launchers_variables_become_torchruns(environment, expected):
    completed = environment | rank_variables(environment)
    assert [completed[name] for name in NAMES] == expected.split()


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"},
        slurm(0, 1, 0),
        slurm(1, 2, 0, 1, "1(x2)") | {"TORCHELASTIC_RUN_ID": "x"},
        slurm(1, 2, 0, 1, "1(x2)") | {"RANK": "11", "WORLD_SIZE": "16"},
    ],
    ids=["batch script", "one task", "torchrun under srun", "the script's own ranks"],
)
def test_other_processes_are_left_alone(environment):
    assert rank_variables(environment) == {}


@pytest.mark.parametrize(
    ("environment", "says"),
    [
        (open_mpi(9, 16, 1, 8), "Set MASTER_ADDR"),
        (slurm(1, 2, 1) | {"WORLD_SIZE": "16"}, "Slurm has started 2"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, "incomplete"),
    ],
)
def test_what_is_missing_is_named(environment, says):
    with pytest.raises(UsageError, match=says):
        rank_variables(environment)


def test_the_shell_of_an_interactive_step_is_one_process(monkeypatch):
    environment = slurm(0, 8, 0) | {"SLURM_PTY_PORT": "40405"}
    for at_terminal, ranks in ((True, None), (False, "8")):
        monkeypatch.setattr(os, "isatty", {0: at_terminal}.get)
        assert rank_variables(environment).get("WORLD_SIZE") == ranks


def test_a_second_launcher_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ | slurm(0, 2, 0, 0, "1(x2)"))
    assert pretrain("--nproc-per-node 8") == 2
    assert "each process is one rank" in capsys.readouterr().err


def as_task(launcher, line):
    rank = int(os.environ["RANK"])
    for name in NAMES[:-1]:
        del os.environ[name]
    os.environ.update(open_mpi(rank, 2, rank, 2) if launcher == "mpirun" else slurm(rank, 2, rank))
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        return pretrain(line.format(rank=rank)), errors.getvalue()


def test_the_tasks_of_a_sweep_are_not_trained_as_one_job():
    statuses, errors = zip(
        *run_ranks(2, as_task, "srun", "--hidden-dropout 0.{rank}", start_group=False), strict=True
    )
    assert statuses == (2, 2) and "differ in --hidden-dropout" in errors[1]


@pytest.mark.parametrize("launcher", ["mpirun", "srun"])
def test_two_tasks_train_as_one_job(launcher, tmp_path):
    line = f"{NO_DROPOUT} --train-iters 3 --eval-iters 0 --use-mpi --run-dir {tmp_path}"
    tasks = run_ranks(2, as_task, launcher, f"{line}/two --wandb-exp-name {{rank}}", start_group=False)
    assert [status for status, _ in tasks] == [0, 0]
    train(f"{line}/one")
    assert metrics(tmp_path / "two", "run")[0]["ranks"] == 2
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-5)
