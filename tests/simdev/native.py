"""Builds the C++ half once for each version of torch and of the sources, and loads it."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradslab-simdev"


def build():
    root = Path(torch.__file__).resolve().parent
    sources = b"".join(path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]))
    target = CACHE / f"{hashlib.sha256(sources + f'{root} {torch.__version__}'.encode()).hexdigest()[:16]}.so"
    if target.exists():
        return target
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(target.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            partial = target.with_suffix(".partial")
            command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", SOURCES / "device.cpp", "-o", partial]
            command += ["-isystem", root / "include", "-isystem", root / "include/torch/csrc/api/include"]
            command += [f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}", "-lc10", "-ltorch_cpu"]
            subprocess.run(command, check=True)
            partial.replace(target)
    return target


@functools.cache
def library():
    """The C functions of device.cpp. Loading it also defines `torch.ops.sim`."""
    loaded = ctypes.CDLL(str(build()))
    loaded.sim_end_capture.restype = ctypes.c_char_p
    return loaded


def host(tensor):
    """The same memory as a CPU tensor. Looking at it neither waits nor counts."""
    return torch.ops.sim.host(tensor.detach())
