"""Transformers is the independent implementation that the model is checked against."""

import json
import os

import pytest
import torch
import transformers

from gradslab import UsageError
from gradslab.data import TokenizerConfig, build_tokenizer
from gradslab.trainer.conversion import export
from gradslab.trainer.conversion.importing import load_weights, read_config
from gradslab.trainer.model.gpt import build_model
from tests.trainer.harness import CPU, column, command, resolved, saved_model, train

TEXT = "Ring all-reduce passes each chunk on, 环形."


@torch.no_grad()
def largest_difference(ours, folder, tokens):
    theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()(tokens).logits
    )
    assert theirs.std() > 0.1
    return (ours.eval()(tokens)[..., : theirs.shape[-1]] - theirs).abs().max().item()


def imported(source):
    model = build_model(read_config(str(source)), resolved().compute, CPU)
    load_weights(model, str(source))
    return model


@pytest.mark.parametrize(
    ("line", "model_type"),
    [
        ("", "gpt2"),
        ("--disable-bias-linear --untie-embeddings-and-output-weights --apply-layernorm-1p", "gpt2"),
        ("--num-key-value-heads 2 --ffn-hidden-size 40 --norm-epsilon 0.01", "gpt2"),
        (
            "--family llama --num-key-value-heads 2 --kv-channels 16 --rotary-base 500000 --use-rope-scaling",
            "llama",
        ),
        ("--family llama --add-bias-linear --no-untie-embeddings-and-output-weights --bf16", "llama"),
        ("--squared-relu", "gpt2"),
        ("--family llama --add-dense-bias --rotary-seq-len-interpolation-factor 4", "llama"),
        ("--family llama --add-qkv-bias --rotary-interleaved --sliding-window 5", "qwen2"),
        ("--family llama --qk-layernorm --add-qkv-bias --rotary-interleaved --apply-layernorm-1p", "qwen3"),
        ("--family llama --window-size 5,0", "mistral"),
        ("--family llama --window-size 5,0 --window-attn-skip-freq 2", "ministral"),
    ],
)
def test_export_and_import_keep_the_logits(line, model_type, tmp_path, capsys):
    run, out = tmp_path / "run", tmp_path / "out"
    train(f"{line} --init-method-std 0.2 --max-position-embeddings 64 --train-iters 2 --save {run}")
    assert command(f"export --load {run} --out {out}") == 0
    assert json.loads((out / "config.json").read_text())["model_type"] == model_type
    tokens = transformers.AutoTokenizer.from_pretrained(out)(TEXT, return_tensors="pt").input_ids
    decomposed = "e\u0301"
    altered = transformers.AutoTokenizer.from_pretrained(out).encode(decomposed) != list(decomposed.encode())
    assert ("Load the tokenizer with PreTrainedTokenizerFast" in capsys.readouterr().err) == altered
    assert tokens[0].tolist() == list(TEXT.encode())
    assert largest_difference(saved_model(run), out, tokens) < 1e-4
    assert largest_difference(imported(out), out, tokens) < 1e-4


SHAPE = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 1e6,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
TUNE = "pretrain --device cpu --seq-length 16 --micro-batch-size 2 --train-iters 2 --eval-iters 0 --lr 1e-3"
TOKENS = torch.randint(257, (2, 48), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def random_folder(folder, model_type, **settings):
    """Gains and biases are random too, since Transformers starts them where they change nothing."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if name.endswith("norm.weight") else 0, 0.2)
    model.save_pretrained(folder)
    build_tokenizer(TokenizerConfig()).save_pretrained(folder)
    return folder


def json_of(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("model_type", "settings", "windows"),
    [
        ("qwen2", {"tie_word_embeddings": True, "sliding_window": 7, "max_window_layers": 0}, [None] * 3),
        ("qwen2", {**WINDOW, "max_window_layers": 1}, [None, 7, 7]),
        ("qwen3", {"head_dim": 16}, [None] * 3),
        ("qwen3", {**WINDOW, **ALTERNATING, "head_dim": 16, "attention_bias": True}, [7, None, 7]),
        ("mistral", {"sliding_window": 7}, [7] * 3),
        ("mistral", {"sliding_window": None, "head_dim": 16}, [None] * 3),
        ("ministral", {"sliding_window": 7, **ALTERNATING, "head_dim": 8}, [7, None, 7]),
    ],
)
def test_each_family_keeps_its_logits_through_import_and_export(model_type, settings, windows, tmp_path):
    source, run, out = (
        random_folder(tmp_path / "source", model_type, **settings),
        tmp_path / "run",
        tmp_path / "out",
    )
    model = imported(source)
    assert model.config.windows == windows
    before = largest_difference(model, source, TOKENS)
    assert command(f"{TUNE} --init-from-hf {source} --save {run}") == 0
    assert command(f"export --load {run} --out {out}") == 0
    after = largest_difference(saved_model(run), out, TOKENS)
    print(f"{model_type}: logits differ by {before:.1e} after import, and by {after:.1e} after export")
    assert before < 1e-4 and after < 1e-4
    assert json_of(out / "config.json")["model_type"] == model_type
    assert read_config(str(out)) == model.config


def test_end_ids_the_pad_id_and_generation_settings_outlive_a_resume(tmp_path, capsys):
    ids = {"bos_token_id": 3, "eos_token_id": [1, 2], "pad_token_id": 0}
    source, run = random_folder(tmp_path / "source", "qwen3", head_dim=8, **ids), tmp_path / "run"
    generation = {"eos_token_id": [1, *range(128, 256)], "temperature": 0.6, "do_sample": True, "own": [None]}
    (source / "generation_config.json").write_text(json.dumps(generation))
    line = f"{TUNE} --train-iters 3 --exit-interval 1 --save {run} --load {run}"
    shape = (
        "--family llama --qk-layernorm --num-layers 3 --hidden-size 32 --ffn-hidden-size 48 --rotary-base 1e6"
        " --num-key-value-heads 2 --norm-epsilon 1e-6 --tokenizer-type NullTokenizer --vocab-size 272"
        " --make-vocab-size-divisible-by 1 --mock-data"
    )
    for model in (f"--init-from-hf {source} --mock-data", "--use-checkpoint-args --mock-data"):
        assert command(line, model) == 0
    assert command(f"export --load {run} --out {tmp_path}/out") == 0
    assert ids.items() <= json_of(tmp_path / "out/config.json").items()
    assert json_of(tmp_path / "out/generation_config.json") == generation
    capsys.readouterr()
    texts = []
    for flag in ("", "--ignore-eod"):
        assert command(f"generate --device cpu --load {run} --prompt a --tokens 60 {flag}") == 0
        texts.append(capsys.readouterr().out)
    assert texts[1].isascii() and texts[1].startswith(texts[0] + "\n")

    # The flags define the model now, with a tokenizer to which the folder's ids mean nothing.
    assert command(line, shape) == 0
    assert saved_model(run).config.hub.generation == generation
    assert command(f"export --load {run} --out {tmp_path}/other") == 0
    assert "The export has the tokenizer's ids" in capsys.readouterr().err
    assert json_of(tmp_path / "other/config.json")["eos_token_id"] == 271
    assert not (tmp_path / "other/generation_config.json").exists()


def test_a_scripts_model_flags_must_agree_with_the_folder(tmp_path):
    source = random_folder(tmp_path, "qwen3", head_dim=16, **WINDOW, **ALTERNATING)
    line, notices = f"--init-from-hf {source} --seq-length 16 --window-attn-skip-freq 2", []
    agreeing = (
        "--spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec --qk-layernorm --kv-channels 16"
        " --padded-vocab-size 272 --make-vocab-size-divisible-by 1 --disable-bias-linear"
        " --rotary-base 1000000 --swiglu"
        " --group-query-attention --num-query-groups 2 --max-position-embeddings 32 --window-size 6,0"
    )
    assert resolved(line, agreeing, "--use-z-loss", notices=notices).model.z_loss == 1e-4 and not notices
    assert resolved(line, "--sliding-window 7", notices=notices).model.window == 7
    assert "--sliding-window means 8 tokens" in notices[0]
    for flag in (
        "--sliding-window 9",
        "--window-attn-skip-freq 3 --window-size 6,0",
        "--add-qkv-bias",
        "--squared-relu",
        "--rotary-interleaved",
        "--rope-scaling-type llama3",
        "--padded-vocab-size 512",
    ):
        with pytest.raises(UsageError, match=f"does not match {flag.split()[0]}"):
            resolved(line, flag)


def test_files_that_contradict_themselves_are_refused(tmp_path):
    source = random_folder(tmp_path, "qwen2")
    config = source / "config.json"
    config.write_text(json.dumps(json_of(config) | {"tie_word_embeddings": True}))
    with pytest.raises(UsageError, match="its lm_head differs"):
        imported(source)
    (source / "generation_config.json").write_text("{")
    with pytest.raises(UsageError, match=r"generation_config\.json is not JSON"):
        read_config(str(source))


def test_gpt2s_embedding_dropout_is_its_own(tmp_path):
    rates = {"embd_pdrop": 0.5, "resid_pdrop": 0.0, "attn_pdrop": 0.0}
    source = random_folder(tmp_path, "gpt2", **rates)
    ours, theirs = imported(source), transformers.AutoModelForCausalLM.from_pretrained(source).train()
    torch.manual_seed(0)
    expected = theirs(TOKENS).logits
    torch.manual_seed(0)
    torch.testing.assert_close(ours.train()(TOKENS), expected)
    assert rates.items() <= export.exported_config(ours.config).items()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(f"--train-iters 10 --save {folder}")
    return folder


def test_training_starts_from_an_imported_model_and_then_resumes(run, tmp_path, capsys):
    out, tuned = tmp_path / "out", tmp_path / "tuned"
    assert command(f"export --load {run} --out {out}") == 0
    line = f"--init-from-hf {out} --save {tuned} --load {tuned} --exit-interval 4"
    train(line, line, ranks=2)
    assert column(tuned, "start_iteration", "run") == [0, 4]
    assert column(tuned)[0] < column(run)[0] - 1
    assert command(f"pretrain --init-from-hf {out} --hidden-size 64 --swiglu --seq-length 16") == 2
    assert "does not match --hidden-size (it has 32), --swiglu" in capsys.readouterr().err


def test_a_model_with_no_counterpart_is_refused(tmp_path, capsys):
    train(f"--position-embedding-type rope --swiglu --train-iters 1 --save {tmp_path}/run")
    assert command(f"export --load {tmp_path}/run --out {tmp_path}/out") == 2
    assert (
        "GPT-2 needs a GELU MLP, learned positions and no rope, and Llama needs RMSNorm."
        in capsys.readouterr().err
    )
    assert not (tmp_path / "out").exists()


def test_a_wrong_conversion_leaves_nothing_behind(run, tmp_path, monkeypatch, capsys):
    real = export.exported_config
    monkeypatch.setattr(
        export, "exported_config", lambda model: real(model) | {"activation_function": "relu"}
    )
    assert command(f"export --load {run} --out {tmp_path}/out") == 1
    assert "Nothing was exported" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_export_writes_over_nothing(run, capsys):
    assert command(f"export --load {run} --out {run}") == 2
    assert "already exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ({"model_type": "bert"}, "only gpt2, llama, qwen2"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (
            {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "rope_scaling is 'dynamic'",
        ),
        (
            {"model_type": "qwen3", "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
            "rope_scaling is 'yarn'",
        ),
        ({"model_type": "qwen2", "hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"model_type": "qwen2", "is_causal": False}, "is_causal=False"),
        ({"model_type": "mistral", "partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"model_type": "mistral", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "llama", "mlp_bias": True}, "mlp_bias without attention_bias"),
        ({"model_type": "llama", "per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        (
            {"model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["chunked_attention"]},
            "layer_types",
        ),
        (
            {"model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["sliding_attention"]},
            "sliding_window is None",
        ),
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "Cannot load"),
    ],
)
def test_an_unsupported_model_is_refused(config, says, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text("raise SystemExit('the code ran')")
    with pytest.raises(UsageError, match=says):
        read_config(str(tmp_path))


def test_pickled_weights_are_not_read(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16)
    config.save_pretrained(tmp_path)
    torch.save(transformers.GPT2LMHeadModel(config).state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match="safetensors"):
        imported(tmp_path)


on_request = pytest.mark.skipif("GRADSLAB_ALL_MODELS" not in os.environ, reason="set GRADSLAB_ALL_MODELS=1")


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=on_request)]
)
def test_a_real_model_keeps_its_logits_through_import_training_and_export(name, tmp_path):
    try:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
        model = imported(name)
    except (OSError, UsageError) as error:
        if isinstance(error, UsageError) and not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"{name} cannot be had: {error}")
    before = largest_difference(model, name, tokens)
    line = "--seq-length 32 --micro-batch-size 1 --train-iters 3 --lr 1e-5 --eval-iters 0 --no-save-optim"
    assert command(f"pretrain --device cpu --init-from-hf {name} {line} --save {tmp_path}/run") == 0
    assert command(f"export --load {tmp_path}/run --out {tmp_path}/out") == 0
    trained = saved_model(tmp_path / "run")
    after = largest_difference(trained, tmp_path / "out", tokens)
    print(f"{name}: logits differ by {before:.1e} after import, and by {after:.1e} after training and export")
    assert before < 1e-3 and after < 1e-3
    assert not torch.equal(trained.final_norm.weight, model.final_norm.weight)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT).input_ids == tokens[0].tolist()
