"""Public launch scripts, and the flags that today's Megatron and MindSpeed-LLM scripts rely on."""

import io
import json
import os
import re

import pytest
import torch

from gradslab import UsageError
from gradslab.data import build_tokenizer
from gradslab.trainer.loop.feed import Feed, requested_samples
from gradslab.trainer.loop.replica import Replica
from gradslab.trainer.record import Progress
from tests.trainer.harness import (
    CPU,
    FIXTURES,
    NO_DROPOUT,
    ROOT,
    TINY,
    column,
    command,
    pretrain,
    resolved,
    train,
)

SCRIPTS = dict(re.findall(r"^\[(.+)]\n#.*\n((?:.+\n)+)", (FIXTURES / "launch_flags.txt").read_text(), re.M))
REFUSED = {
    "megatron_deepspeed_llama2": ["--deepspeed", "--deepspeed_config"],
    "nvidia_llama3_8b_fp8": [
        *("--fp8-format", "--fp8-param-gather", "--fp8-amax-compute-algo", "--fp8-amax-history-len")
    ],
    "swissai_llama3_8b": ["--use-precision-aware-optimizer", "--main-grads-dtype", "--trigger-path"],
    "swissai_apertus_8b": [
        *("--optimizer:", "--goldfish-loss", "--goldfish-k", "--goldfish-h", "--trigger-path", "--xielu")
    ],
}
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "tie_word_embeddings": True,
}
PROSE = [f"Line {number} says that {number * number} is a square." for number in range(200)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Small tokenizers of each kind. `hf` has one whose end id is also its pad id, as Qwen's is."""
    import sentencepiece
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("scripts")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(PROSE, 300, special_tokens=["<s>", "<|endoftext|>"], show_progress=False)
    bpe.save_model(str(folder))
    bpe.save(str(folder / "bpe.json"))
    ends = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    for name in ("hf", "qwen3"):
        fast = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "bpe.json"), **ends)
        fast.save_pretrained(folder / name)
    (folder / "qwen3/config.json").write_text(json.dumps(QWEN3))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE), model_writer=model, vocab_size=60, minloglevel=2
    )
    (folder / "pieces.model").write_bytes(model.getvalue())
    (folder / "raw.jsonl").write_text("".join(json.dumps({"body": line}) + "\n" for line in PROSE))
    return folder


def script(name, files):
    paths = {
        "VOCAB": "vocab.json",
        "MERGES": "merges.txt",
        "SENTENCEPIECE": "pieces.model",
        "HF_TOKENIZER": "hf",
        "LOAD": {"mindspeed_qwen3_0.6b": "qwen3", "pai_qwen25_0.5b": "hf"}.get(name, "SAVE"),
    }
    line = re.sub(r"<(\w+)>", lambda found: str(files / paths.get(found[1], found[1])), SCRIPTS[name])
    return f"{line} --data-parallel-only --device cpu"


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_is_accepted_unless_it_needs_what_is_refused_on_purpose(name, files, capsys):
    assert len(SCRIPTS) == 16
    status = command("pretrain --dry-run", script(name, files))
    printed = capsys.readouterr()
    if name in REFUSED:
        assert status == 2
        assert sorted(line.split()[0] for line in printed.err.splitlines()[1:]) == sorted(REFUSED[name])
    else:
        assert status == 0 and " parameters: " in printed.out, printed.err


@pytest.mark.parametrize(
    ("name", "ids", "rows", "published"),
    [
        ("megatron_deepspeed_gpt_345m", 50257, 50304, 354_823_168),
        ("llmjp_v3_150m", 99487, 99584, 101_874_688 + 50_344_448),
        ("mindspeed_llama2_7b_pack", 32000, 32000, 6_738_415_616),
        ("mindspeed_llama32_1b", 128256, 128256, 1_235_814_400),
        ("mindspeed_qwen25_0.5b", 151936, 151936, 494_032_768),
        ("mindspeed_qwen3_0.6b", 151936, 151936, 596_049_920),
        ("modellink_mistral_7b", 32000, 32000, 7_241_732_096),
        ("rocm_llama3_8b", 128256, 129024, 8_030_261_248),
        ("nvidia_functional_15b_release", 256000, 256000, 15_628_775_424),
        ("nvidia_gpt3_175b", 50257, 51200, 174_604_259_328),
    ],
)
def test_a_script_builds_the_published_model(name, ids, rows, published, files):
    """The published counts are of models with `ids` embedding rows, which Megatron may pad."""
    model = resolved(script(name, files), f"--tokenizer-type NullTokenizer --vocab-size {ids}").model
    padding = (rows - ids) * model.hidden_size * (1 if model.tied else 2)
    assert (model.padded_vocab_size, model.parameters - padding) == (rows, published)


@pytest.mark.parametrize(
    ("name", "family", "changes"),
    [
        ("mindspeed_llama2_7b_pack", "llama", {}),
        ("modellink_mistral_7b", "mistral", {}),
        ("nvidia_functional_15b_release", "nemotron", {"num_key_value_heads": 8}),
    ],
)
def test_a_script_has_the_parameters_of_transformers_default_model(name, family, changes, files):
    """Those defaults are Llama 2 7B, Mistral 7B and Nemotron-4 15B."""
    import transformers

    config = transformers.AutoConfig.for_model(family, **changes)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    ours = resolved(script(name, files), f"--tokenizer-type NullTokenizer --vocab-size {config.vocab_size}")
    assert ours.model.parameters == theirs.num_parameters()


def test_pai_takes_the_tokenizer_from_load_and_adds_rows(files):
    config = resolved(script("pai_qwen25_0.5b", files))
    assert config.tokenizer.model == str(files / "hf")
    embedding = config.model.padded_vocab_size * 896
    assert config.model.parameters - embedding == 494_032_768 - 151936 * 896


def test_the_script_of_the_chinese_quick_start_is_accepted(files, capsys):
    page = (ROOT / "docs/zh-quickstart.md").read_text(encoding="utf-8")
    line = re.search(r"8 pretrain_gpt.py(.*?)```", page, re.S)[1].replace("\\\n", "")
    assert command("pretrain --dry-run --device cpu", line.replace("$HF", str(files / "qwen3"))) == 0
    assert "596,049,920 parameters" in capsys.readouterr().out


def test_a_script_of_mindspeed_is_told_its_dialect(files):
    for dialect, told in (("", True), ("--dialect mindspeed-llm", False)):
        notices = []
        resolved(script("mindspeed_llama32_1b", files), dialect, notices=notices)
        assert any("add --dialect mindspeed-llm" in notice for notice in notices) == told


def test_mindspeed_starts_from_a_hugging_face_folder_and_raw_data(files, tmp_path, capsys):
    data = f"--data-path {files}/raw.jsonl --json-keys body --tokenizer-model {files}/hf --family llama"
    data += " --make-vocab-size-divisible-by 1"  # an export has no padding, which takes part in the softmax
    train(f"{data} --save {tmp_path}/first --train-iters 2")
    assert command(f"export --load {tmp_path}/first --out {tmp_path}/model") == 0
    before = sorted((tmp_path / "model").iterdir())
    theirs = "--handler-name GeneralPretrainHandler --append-eod --exit-on-missing-checkpoint --no-load-optim"
    starts = {
        "plain": f"--finetune --load {tmp_path}/first",
        "asked": f"{theirs} --enable-hf2mg-convert --model-type-hf llama2 --load {tmp_path}/model",
        "unasked": f"{theirs} --dialect mindspeed-llm --load {tmp_path}/model",
    }
    train(*(f"{data} {start} --save {tmp_path / name}" for name, start in starts.items()))
    assert column(tmp_path / "asked") == column(tmp_path / "unasked") == column(tmp_path / "plain")
    assert sorted((tmp_path / "model").iterdir()) == before
    assert pretrain(data, starts["asked"], f"--save {tmp_path}/asked") == 2
    assert "holds a run" in capsys.readouterr().err


def test_an_imported_model_with_more_rows_than_ids_resumes_from_its_flags(files, tmp_path, capsys):
    """As Qwen's do, by the steps of the Chinese quick start."""
    rows = "--family llama --padded-vocab-size 384"
    train(f"{rows} --tokenizer-type NullTokenizer --vocab-size 384 --mock-data --save {tmp_path}/first")
    assert command(f"export --load {tmp_path}/first --out {tmp_path}/model") == 0
    data = f"{rows} --data-path {files}/raw.jsonl --json-keys body --tokenizer-model {files}/hf"
    start, resume = f"{data} --enable-hf2mg-convert --load {tmp_path}/model", f"{data} --load {tmp_path}/cut"
    train(f"{start} --save {tmp_path}/whole", f"{start} --save {tmp_path}/cut --exit-interval 2")
    assert pretrain(resume, f"--tokenizer-model {files}/pieces.model") == 2
    assert "vocab_size was 384 and is 60" in capsys.readouterr().err
    train(f"{resume} --save {tmp_path}/cut")
    assert column(tmp_path / "cut") == column(tmp_path / "whole")


@pytest.mark.parametrize(
    ("line", "has_ends", "masks_ends"),
    [
        ("", True, False),
        ("--handler-name GeneralPretrainHandler", False, False),
        ("--dialect mindspeed-llm", False, False),
        ("--dialect mindspeed-llm --append-eod", True, True),
    ],
)
def test_the_ends_of_raw_documents_follow_the_script(line, has_ends, masks_ends, files):
    notices = []
    tokenizer = f"--tokenizer-type PretrainedFromHF --tokenizer-name-or-path {files}/hf"
    data = f"--data-path {files}/raw.jsonl --json-keys body --seq-length 64"
    config = resolved(TINY, tokenizer, data, line, notices=notices)
    feed = Feed(config, build_tokenizer(config.tokenizer), Progress(), 0, CPU, notices.append)
    batch = next(feed.micro_batches("train", 0)).tensors
    ends = torch.from_numpy(feed.sets["train"].batch([0, 1]))[:, 1:] == 1
    assert ends.any() == has_ends
    assert torch.equal(
        torch.zeros_like(ends) if batch.loss_mask is None else batch.loss_mask == 0, ends & masks_ends
    )
    assert any("--append-eod adds one" in notice for notice in notices) != has_ends


def test_blends_come_from_files_as_editors_save_them(tmp_path):
    (tmp_path / "blend").write_bytes(b"\xef\xbb\xbf0.7 a\r\n0.3 b\r\n")
    (tmp_path / "sets").write_text('{"train": "0.7 a 0.3 b", "valid": [1, "c"], "test": null}')
    data = resolved(f"--data-args-path {tmp_path}/blend --split \"'99,1,0'\"").data
    assert (data.data_path, data.split) == (("0.7", "a", "0.3", "b"), "99,1,0")
    data = resolved(f"--per-split-data-args-path {tmp_path}/sets").data
    assert data.paths_by_set == (("0.7", "a", "0.3", "b"), ("1", "c"), ())


@pytest.mark.parametrize(
    ("flag", "content", "says"),
    [
        ("--data-args-path", b" \n", "is empty"),
        ("--data-args-path", "a b".encode("utf-16"), "not UTF-8"),
        ("--data-path a --data-args-path", b"b", "exclude each other"),
        ("--per-split-data-args-path", b'{"train": "a"}', "should hold JSON"),
        ("--per-split-data-args-path", b"a b", "should hold JSON"),
    ],
)
def test_a_wrong_file_of_blends_is_explained(flag, content, says, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match=says):
        resolved(flag, tmp_path / "file")


def test_evaluation_has_its_own_start_and_sizes(tmp_path):
    base = f"{NO_DROPOUT} --eval-interval 2 --start-eval-at-iter 3"
    small = f"{base} --eval-global-batch-size 3 --eval-micro-batch-size 3 --eval-iters 4"
    train(f"{base} --run-dir {tmp_path}/usual", f"{small} --run-dir {tmp_path}/small")
    assert requested_samples(resolved(TINY, small).batch, head=True) == (72, 3 * 12, 12)
    assert column(tmp_path / "small", "iteration", "valid") == [4, 6, 6]
    usual = column(tmp_path / "usual", kind="valid")
    assert column(tmp_path / "small", kind="valid") == pytest.approx(usual, abs=1e-6)
    assert resolved("--eval-iters -1").batch.eval_iters == 0


def test_the_newest_checkpoint_and_the_multiples_are_retained(tmp_path):
    train(f"--save {tmp_path} --save-interval 1 --save-retain-interval 2 --train-iters 5 --eval-iters 0")
    assert sorted(int(folder.name[5:]) for folder in tmp_path.glob("iter_*")) == [2, 4, 5]


def test_the_running_replica_gets_determinism_and_the_interval_of_checks(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    seen, update = [], Replica.update

    def watched(replica, logged):
        seen.append(
            (
                torch.are_deterministic_algorithms_enabled(),
                replica.local.reducer.options.replica_check_interval,
            )
        )
        return update(replica, logged)

    monkeypatch.setattr(Replica, "update", watched)
    once = "--train-iters 1 --eval-iters 0"
    train(f"{once} --deterministic-mode --replica-check-interval 0", once)
    assert [(on, interval or 0) for on, interval in seen] == [(True, 0), (False, 256)]
