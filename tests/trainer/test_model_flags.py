"""What the model's flags build, which of them are noted or refused, and that a run acts on them."""

import math

import pytest
import tokenizers

from gradslab import UsageError
from gradslab.trainer.config.architecture import RopeScaling
from tests.ranks import run_ranks
from tests.trainer.harness import NO_DROPOUT, TINY, column, pretrain, resolved, train
from tests.trainer.test_device import QUIET, count_each

ROPE = "--position-embedding-type rope"
GATED = f"{ROPE} --swiglu --normalization RMSNorm --disable-bias-linear --group-query-attention"
UNTIED = "--untie-embeddings-and-output-weights"


def shape(layers, hidden, ffn, heads, groups, rows):
    return (
        f"--num-layers {layers} --hidden-size {hidden} --ffn-hidden-size {ffn} --num-attention-heads {heads}"
        f" --num-query-groups {groups} --padded-vocab-size {rows}"
    )


@pytest.mark.parametrize(
    ("line", "published"),
    [
        pytest.param(f"{shape(24, 896, 4864, 14, 2, 151936)} --add-qkv-bias", 494_032_768, id="Qwen2.5-0.5B"),
        pytest.param(
            f"{shape(28, 1024, 3072, 16, 8, 151936)} --qk-layernorm --kv-channels 128",
            596_049_920,
            id="Qwen3-0.6B",
        ),
        pytest.param(f"{shape(32, 4096, 14336, 32, 8, 32000)} {UNTIED}", 7_241_732_096, id="Mistral-7B"),
        pytest.param(shape(16, 2048, 8192, 32, 8, 128256), 1_235_814_400, id="Llama-3.2-1B"),
    ],
)
def test_parameter_counts_are_the_published_ones(line, published):
    assert resolved(GATED, line).model.parameters == published


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        (
            f"{ROPE} --rope-scaling-type llama3 --rope-scaling-factor 32.0 --low-freq-factor 2.0"
            " --high-freq-factor 3.0 --original-max-position-embeddings 4096.0",
            "rope_scaling",
            RopeScaling(32, 2, 3, 4096),
        ),
        (f"{ROPE} --rotary-position-embeddings-theta 500", "rotary_base", 500),
        (f"{ROPE} --use-glm-rope", "rotary_interleaved", True),
        ("--position-embedding-type none", "position_table", False),
        ("--family llama --squared-relu", "ffn_hidden_size", 512),
        ("--dialect megatron-23.06 --no-bias-gelu-fusion --openai-gelu", "activation", "gelu_tanh"),
        ("--use-z-loss", "z_loss", 1e-4),
        ("--z-loss-strength 0.01", "z_loss", 0.01),
        ("--extra-vocab-size 293", "padded_vocab_size", 550),
        ("--sliding-window 8 --window-attn-skip-freq 3", "windows", [9, 9, None, 9]),
        ("--window-size '(8, 0)' --window-attn-skip-freq ([0]*1+[1])*2", "windows", [None, 9, None, 9]),
        ("--window-size 8,0 --window-attn-skip-freq 1", "window", None),
        ("--spec local --softmax-type vanilla --pre-tockens 65536 --next-tockens 0", "window", None),
    ],
)
def test_what_a_flag_builds(line, field, value):
    notices = []
    assert getattr(resolved(line, notices=notices).model, field) == value
    assert not notices


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        (ROPE, "--rope-scaling-factor 4"),
        (ROPE, "--low-freq-factor 2"),
        ("", "--rotary-base 500"),
        ("", "--rotary-percent 0.5"),
        ("", "--rotary-interleaved"),
        ("", "--use-rope-scaling"),
        ("", "--rotary-seq-len-interpolation-factor 2"),
        ("", "--window-attn-skip-freq 2"),
        ("--tokenizer-type ByteTokenizer", "--vocab-size 300"),
        ("--padded-vocab-size 300", "--make-vocab-size-divisible-by 64"),
        ("--padded-vocab-size 300", "--extra-vocab-size 7"),
        ("--use-rotary-position-embeddings", "--position-embedding-type learned_absolute"),
        ("--num-key-value-heads 2 --group-query-attention", "--num-query-groups 4"),
        ("--disable-bias-linear", "--openai-gelu"),
        (ROPE, "--reset-position-ids"),
    ],
)
def test_a_flag_that_changes_nothing_is_noted(line, idle):
    notices = []
    config, plain = resolved(line, idle, notices=notices), resolved(line, notices=notices)
    assert len(notices) == 1 and f"{idle.split()[0]} has no effect" in notices[0]
    assert (config.model.describe_layers(), config.model.parameters, config.batch) == (
        plain.model.describe_layers(),
        plain.model.parameters,
        plain.batch,
    )


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--spec mindspeed_llm.tasks.models.spec.gemma2_spec layer_spec", "describe the model with flags"),
        ("--gelu-tanh", "--swiglu or --squared-relu"),
        ("--rope-scaling-type yarn", "llama3"),
        ("--position-embedding-type alibi", "learned_absolute, rope, none"),
        ("--swiglu --squared-relu", "exclude each other"),
        ("--use-rope-scaling --rope-scaling-type llama3", "exclude each other"),
        ("--use-rope-scaling --low-freq-factor 4", "must be below --high-freq-factor"),
        ("--window-size 0,0 --sliding-window 4", "exclude each other"),
        ("--window-size 4", "as in 4095,0"),
        ("--window-size 4,4", "as in 4095,0"),
        ("--window-size 4,0 --window-attn-skip-freq [1,0]", "lists 2 layers, and the model has 4"),
        ("--pre-tockens 8", "--sliding-window"),
        ("--padded-vocab-size 100", "--padded-vocab-size gives 100 rows, below the tokenizer's 257"),
        *(
            (f"--window-attn-skip-freq {pattern}", "a whole number above 0, or a list")
            for pattern in (
                "0",
                "[2]",
                "[1",
                "[1]*[1]",
                "[1]+1",
                "[1]*10**12",
                "[1]*999999999999",
                "len([1])",
            )
        ),
    ],
)
def test_what_cannot_be_built_is_refused_with_the_edit(line, says):
    with pytest.raises(UsageError, match=says):
        resolved(line)


def test_extra_rows_are_counted_from_the_vocabulary_without_its_added_tokens(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2}, []))
    backend.add_special_tokens(["<|endoftext|>", "<|pad|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    model = resolved(f"--tokenizer-model {tmp_path}/tokenizer.json --extra-vocab-size 7").model
    assert (model.vocab_size, model.padded_vocab_size) == (5, 10)


def test_reset_position_ids_follows_the_dialect(tmp_path, documents):
    def losses(name, line):
        train(f"--family llama {documents} --train-iters 2 --eval-iters 0 {line} --run-dir {tmp_path}/{name}")
        return column(tmp_path / name)

    plain, apart = losses("plain", ""), losses("apart", "--reset-attention-mask")
    assert plain != apart
    assert losses("megatron", "--reset-position-ids") == plain
    assert losses("mindspeed", "--reset-position-ids --dialect mindspeed-llm --append-eod") == apart


def test_a_mask_that_megatron_would_not_build_is_noted():
    for dialect, noted in (("megatron", True), ("mindspeed-llm", False)):
        notices = []
        line = f"--dialect {dialect} --reset-attention-mask --no-create-attention-mask-in-dataloader"
        assert resolved(line, notices=notices).batch.reset_attention_mask
        assert any("Megatron ignores --reset-attention-mask" in notice for notice in notices) == noted


def test_the_logged_loss_includes_the_z_loss_and_a_resumed_run_may_change_it(tmp_path, capsys):
    line = "--train-iters 2 --exit-interval 1 --init-method-std 1e-6"
    train(f"{line} --z-loss-strength 0.1 --save {tmp_path}")
    log_z = math.log(384)  # Every logit is 0.
    assert column(tmp_path) == [pytest.approx(log_z + 0.1 * log_z**2)]
    assert pretrain(f"{line} --sliding-window 4 --load {tmp_path}") == 0
    assert "window was None and is 5; z_loss was 0.1 and is 0.0" in "".join(capsys.readouterr())


def test_the_new_layers_do_not_wait_for_the_device(tmp_path, documents):
    ways = [
        f"--family llama --qk-layernorm --add-qkv-bias --sliding-window 4 --window-attn-skip-freq 2"
        f" {documents} --reset-attention-mask --eod-mask-loss --use-z-loss --recompute-granularity full",
        f"--bf16 {ROPE} --rotary-interleaved --rotary-seq-len-interpolation-factor 2 --squared-relu"
        " --qk-layernorm --window-size 4,0 --use-z-loss",
    ]
    lines = [f"{QUIET} {NO_DROPOUT} --num-layers 2 --train-iters 5 --eval-iters 0 {way}" for way in ways]
    on_device = [f"{TINY} {line} --run-dir {tmp_path}/sim{n}" for n, line in enumerate(lines)]
    [runs] = run_ranks(1, count_each, on_device, device="sim")
    train(*(f"{line} --run-dir {tmp_path}/cpu{n}" for n, line in enumerate(lines)))
    for n, (counted, error) in enumerate(zip(runs, (1e-4, 0.02), strict=True)):
        assert counted[4].operations and not counted[4].waits
        assert column(tmp_path / f"sim{n}") == pytest.approx(column(tmp_path / f"cpu{n}"), abs=error)
