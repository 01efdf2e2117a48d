import math

import numpy as np
import pytest
import torch

from gradslab.data import make_batch
from gradslab.trainer.loop.replica import parameter_groups
from gradslab.trainer.model import gpt as model_module
from gradslab.trainer.model.attention import Documents
from gradslab.trainer.model.layers import KeyValueCache
from gradslab.trainer.model.loss import Targets
from gradslab.trainer.model.precision import needs_widening
from gradslab.trainer.model.rope import rope_rotation, rotate
from gradslab.trainer.model.sampling import Sampling, choose, continuation
from tests.trainer.harness import CPU, NO_DROPOUT, TINY, fresh_model, resolved

ARCHITECTURES = [
    "",
    "--family llama --num-key-value-heads 2 --use-rope-scaling",
    "--family llama --num-key-value-heads 2 --qk-layernorm --add-qkv-bias --window-size 3,0"
    " --window-attn-skip-freq 2",
    "--position-embedding-type rope --rotary-percent 0.5 --rotary-interleaved --squared-relu --qk-layernorm"
    " --disable-bias-linear --add-dense-bias --sliding-window 4 --use-z-loss",
    "--position-embedding-type rope --rotary-percent 0.5 --kv-channels 12 --apply-layernorm-1p --swiglu",
]
TOKENS = torch.randint(256, (2, 16), generator=torch.Generator().manual_seed(0))


def gradients(model):
    torch.manual_seed(0)
    model(TOKENS, targets=Targets(TOKENS.flip(1))).backward()
    return torch.cat([parameter.grad.flatten().float() for parameter in model.parameters()])


@pytest.mark.parametrize("line", ARCHITECTURES)
def test_the_planned_parameter_count_is_the_real_one(line):
    model = fresh_model(line)
    assert model.config.parameters == sum(parameter.numel() for parameter in model.parameters())


def test_megatrons_initialisation():
    weights = fresh_model(
        "--hidden-size 128 --init-method-std 0.1 --untie-embeddings-and-output-weights"
    ).state_dict()
    for name in ("embedding", "positions", "output", "blocks.1.attention.qkv", "blocks.0.mlp.up"):
        assert weights[f"{name}.weight"].std() == pytest.approx(0.1, rel=0.05)
    for name in ("blocks.1.attention.out", "blocks.0.mlp.down"):
        assert weights[f"{name}.weight"].std() == pytest.approx(0.1 / math.sqrt(2 * 2), rel=0.05)
    assert all(not weight.any() for name, weight in weights.items() if name.endswith("bias"))
    assert all((weight == 1).all() for name, weight in weights.items() if name.endswith("norm.weight"))


@pytest.mark.parametrize("line", ARCHITECTURES)
def test_the_cache_gives_the_logits_of_a_whole_pass(line):
    model = fresh_model(line, "--init-method-std 0.2").eval()
    caches = [KeyValueCache(16) for _ in model.blocks]
    with torch.no_grad():
        stepwise = [model(piece, caches=caches) for piece in TOKENS.split([5, 1, 1, 3, 6], 1)]
        torch.testing.assert_close(torch.cat(stepwise, 1), model(TOKENS)[:, [4, 5, 6, 9, 15]])


def test_generation_goes_on_past_the_context_and_never_into_the_padding():
    model = fresh_model().eval()
    tokens = list(continuation(model, list(range(40)), 100, 257, Sampling(temperature=5)))
    assert len(tokens) == 100 and max(tokens) < 257 < model.config.padded_vocab_size


@pytest.mark.parametrize(
    ("sampling", "possible"),
    [
        (Sampling(0), {2}),
        (Sampling(1, top_k=3), {2, 0, 3}),
        (Sampling(1, top_p=0.6), {2, 0}),
        (Sampling(1), {0, 1, 2, 3}),
    ],
)
def test_sampling_limits(sampling, possible):
    logits, generator = torch.tensor([0.3, 0.1, 0.4, 0.2]).log(), torch.Generator().manual_seed(0)
    assert {choose(logits, sampling, generator) for _ in range(100)} == possible


@pytest.mark.parametrize("line", ARCHITECTURES)
def test_with_resets_a_document_is_read_as_if_alone(line):
    model = fresh_model(line, "--init-method-std 0.2").eval()
    packed = make_batch(np.array([[5, 6, 256, *range(7, 15)]]), 256, None, False, True)
    with torch.no_grad():
        logits = model(packed.tokens, packed.position_ids, Documents.of(packed.position_ids))
        torch.testing.assert_close(logits[:, 3:], model(torch.arange(7, 14)[None]))


@pytest.mark.parametrize(
    ("line", "attention_calls"),
    [
        ("--checkpoint-activations", 6),
        ("--recompute-granularity full --recompute-num-layers 2", 6),
        ("--recompute-granularity full --recompute-method block --recompute-num-layers 2", 5),
        ("--recompute-activations", 6),
    ],
)
def test_recomputation_happens_and_changes_no_bit(line, attention_calls, monkeypatch):
    expected, calls = gradients(fresh_model("--num-layers 3")), []
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *a, **k: calls.append(1) or attend(*a, **k),
    )
    assert torch.equal(gradients(fresh_model("--num-layers 3", line)), expected)
    assert len(calls) == attention_calls


@pytest.mark.parametrize(
    "way", ["--recompute-granularity full --recompute-num-layers 2", "--recompute-activations"]
)
@pytest.mark.parametrize("line", ARCHITECTURES[2:4])
def test_recomputed_layers_keep_their_windows(line, way):
    line += " --num-layers 3"
    assert torch.equal(gradients(fresh_model(line, way)), gradients(fresh_model(line)))


@pytest.mark.parametrize(
    ("line", "reach"),
    [
        ("--num-layers 1 --window-size 3,0", 3),
        ("--num-layers 1 --sliding-window 3", 3),
        ("--num-layers 1 --window-size 0,0", 0),
        ("--num-layers 1 --window-size 14,0", 14),
        ("--num-layers 2 --window-size (3,0)", 6),
        ("--num-layers 2 --window-size 3,0 --window-attn-skip-freq 2", 15),
        ("--num-layers 1 --window-size (-1,0)", 15),
    ],
)
def test_upstreams_window_counts_the_tokens_before_the_query(line, reach):
    model = fresh_model(line, "--untie-embeddings-and-output-weights").eval()
    model(torch.arange(16)[None])[0, -1].square().sum().backward()
    assert model.embedding.weight.grad.any(1).nonzero().flatten().tolist() == list(range(15 - reach, 16))


def test_interleaved_rope_turns_neighbours_as_complex_numbers():
    line = "--family llama --rotary-interleaved --rotary-percent 0.5 --rotary-seq-len-interpolation-factor 2"
    x, places = torch.randn(1, 1, 5, 8), torch.arange(5)
    turned = rotate(x, rope_rotation(resolved(TINY, line).model, places, x.dtype), interleaved=True)
    angles = places[:, None] / 2 * torch.tensor([1, 0.01])
    expected = torch.complex(x[..., 0:4:2], x[..., 1:4:2]) * torch.exp(1j * angles)
    torch.testing.assert_close(turned, torch.cat([torch.view_as_real(expected).flatten(-2), x[..., 4:]], -1))


@pytest.mark.parametrize(("line", "reads_them"), [("", True), ("--family llama", False)])
def test_only_the_learned_table_reads_position_ids(line, reads_them):
    model = fresh_model(line).eval()
    assert torch.equal(model(TOKENS, torch.arange(16)[None] % 5), model(TOKENS)) != reads_them


@pytest.mark.parametrize(("flag", "tolerance"), [("--bf16", 2e-2), ("--fp16", 3e-3)])
@pytest.mark.parametrize("widen", [False, True])
@pytest.mark.parametrize("line", ARCHITECTURES[:4])
def test_16_bit_gradients_follow_fp32_widened_or_not(line, flag, tolerance, widen, monkeypatch):
    expected = gradients(fresh_model(line, NO_DROPOUT))
    monkeypatch.setattr(model_module, "needs_widening", lambda dtype, device: widen)
    assert (gradients(fresh_model(line, NO_DROPOUT, flag)) - expected).norm() < tolerance * expected.norm()


def test_a_capped_instruction_set_counts_as_no_native_support(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert needs_widening("bf16", CPU) and needs_widening("fp16", CPU)
    assert not needs_widening("fp32", CPU) and not needs_widening("bf16", torch.device("cuda"))


@pytest.mark.parametrize(("dialect", "gain_decay"), [("megatron", 0), ("ascendspeed-2023-08", 0.01)])
def test_who_is_decayed_and_who_has_its_own_rate(dialect, gain_decay):
    line = f"--family llama --add-bias-linear --dialect {dialect} --decoupled-lr 0.5"
    model = fresh_model(line)
    groups = parameter_groups(model, resolved(TINY, line))
    schedules = {id(member): schedule for group, schedule in groups for member in group["params"]}
    found = {
        name: (schedules[id(p)].lr, schedules[id(p)].weight_decay(0)) for name, p in model.named_parameters()
    }
    assert found["embedding.weight"] == found["output.weight"] == (0.5, 0.01)
    assert (found["blocks.0.mlp.up.weight"], found["blocks.0.mlp.up.bias"]) == ((0.01, 0.01), (0.01, 0))
    assert found["final_norm.weight"] == (0.01, gain_decay)
