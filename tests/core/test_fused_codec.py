"""int8's kernels against the plain torch form."""

import math
import os
import random
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from gradslab.comm import choose, fused
from gradslab.comm.codecs import BLOCK, CODECS
from tests.core.support import device, rank, ranks
from tests.core.test_collectives import assert_identical_everywhere, build, values
from tests.ranks import run_ranks

REFERENCE, CPU = CODECS["int8"], torch.device("cpu")


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def check_against_the_reference(codec=None, cases=60):
    """A device may round a scale the other way, and then a value too. It still decodes to the same bits."""
    codec = codec or fused.fastest_codec("int8", torch.device(device()))
    assert isinstance(codec, fused.FusedInt8) == (device() in ("cpu", "cuda"))
    for seed in range(cases):
        draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        numel = draw.choice([1, 3, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK, 1001])
        size, rows = draw.choice([1e-42, 1e-30, 1, 1e30]), draw.choice([(), (1,), (3,)])
        wide = (torch.randn(2, *rows, numel + 5, generator=generator) * size).to(device())
        given, residual = wide[0, ..., 1:-4], wide[1, ..., 3:-2].div_(200)
        given[..., draw.randrange(numel)] = draw.choice([0, 3e38, math.nan, -math.inf, size])
        before, expected = wide.clone(), residual.clone(memory_format=torch.contiguous_format)
        message, plain = codec.encode(given, residual), REFERENCE.encode(given, expected)
        arrived, planned = REFERENCE.decode(message, numel), REFERENCE.decode(plain, numel)
        finite = planned.isfinite()
        assert torch.equal(arrived.isfinite(), finite) and not residual[~finite].any(), seed
        if device() == "cpu":
            assert_same(arrived[finite], planned[finite])
        torch.testing.assert_close(
            (arrived + residual)[finite], (planned + expected)[finite], rtol=1e-6, atol=size * 1e-6 + 1e-44
        )
        before[1, ..., 3:-2] = residual
        assert_same(wide, before)
        messages = torch.stack([message, REFERENCE.encode(residual, None)])[: draw.randint(1, 2)]
        options = draw.choice([1.0, 1 / 3]), draw.random() < 0.5
        codec.decode_sum(messages, given, *options)
        REFERENCE.decode_sum(messages, before[0, ..., 1:-4], *options)
        assert_same(wide, before)
    largest = torch.tensor([1.0, -1, 0], device=device()) * torch.finfo(torch.float32).max
    codec.encode(largest, residual := torch.zeros_like(largest))
    assert residual.isfinite().all()


def test_the_cpu_kernels():
    check_against_the_reference()


def interpret_triton():
    codec = fused.FusedInt8(import_module("gradslab.comm.fused.cuda"))
    fused.check(codec, CPU)
    check_against_the_reference(codec)


def compile_triton():
    import triton
    from triton.backends.compiler import GPUTarget

    cuda = import_module("gradslab.comm.fused.cuda")
    types = dict.fromkeys(("values", "residual", "scales", "out"), "*fp32") | {
        "narrow": "*i8",
        "factor": "fp32",
    }
    for kernel, constants in ((cuda.encode_kernel, {}), (cuda.decode_sum_kernel, {"ADD": True})):
        signature = {
            name: "constexpr" if name.isupper() else types.get(name, "i32") for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, constants | {"BLOCK": BLOCK})
        ptx = triton.compile(source, GPUTarget("cuda", 90, 32), cuda._OPTIONS).asm["ptx"]
        assert "mul.rn.f32" in ptx and "fma.rn" not in ptx


@pytest.mark.skipif(not find_spec("triton"), reason="needs triton")
@pytest.mark.parametrize("check", [interpret_triton, compile_triton])
def test_the_triton_kernels_without_a_gpu(check, tmp_path):
    env = {"TRITON_INTERPRET": str(int(check is interpret_triton)), "TRITON_CACHE_DIR": str(tmp_path)}
    command = f"from {__name__} import *; {check.__name__}()"
    subprocess.run([sys.executable, "-c", command], env=os.environ | env, check=True, timeout=200)


def test_kernels_that_are_wrong_are_not_used(monkeypatch):
    cpu = import_module("gradslab.comm.fused.cpu")
    forgetful = SimpleNamespace(encode=lambda v, r, m: cpu.encode(v, r.clone(), m), decode_sum=cpu.decode_sum)
    monkeypatch.setattr(fused, "import_module", lambda name: forgetful)
    with pytest.warns(UserWarning, match="unfused.*residuals are wrong"):
        assert fused.fastest_codec.__wrapped__("int8", CPU) is REFERENCE


def check_mixed_ranks():
    if rank() == 1:
        choose.fastest_codec = lambda name, device: CODECS[name]
    ring, residual = build("ring", "int8"), torch.zeros(3001)
    assert (ring._ring.codec is REFERENCE) == (rank() == 1)
    for _ in range(3):
        ring.all_reduce(tensor := values(rank(), 3001), 1 / ranks(), residual).wait()
        assert (tensor - sum(values(r, 3001) for r in range(ranks())) / ranks()).abs().max() < 0.05
        assert_identical_everywhere(tensor)


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_with_and_without_the_kernels_get_the_same_bits(size):
    run_ranks(size, check_mixed_ranks)
