"""Transformers is the independent implementation that the model is checked against."""

import json
import os

import pytest
import torch
import transformers

from gradslab import UsageError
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
    ],
)
def test_export_and_import_keep_the_logits(line, model_type, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    train(f"{line} --init-method-std 0.2 --max-position-embeddings 64 --train-iters 2 --save {run}")
    assert command(f"export --load {run} --out {out}") == 0
    assert json.loads((out / "config.json").read_text())["model_type"] == model_type
    tokens = transformers.AutoTokenizer.from_pretrained(out)(TEXT, return_tensors="pt").input_ids
    assert tokens[0].tolist() == list(TEXT.encode())
    assert largest_difference(saved_model(run), out, tokens) < 1e-4
    assert largest_difference(imported(out), out, tokens) < 1e-4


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
