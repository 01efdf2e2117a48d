import io

import pytest

from tests.data.support import PROSE


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home-cache"))


@pytest.fixture(scope="session")
def tokenizer_configs(tmp_path_factory):
    """One small tokenizer of each kind, trained here."""
    import sentencepiece
    import tokenizers

    from gradslab.data import TokenizerConfig

    folder = tmp_path_factory.mktemp("tokenizers")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([PROSE], 700, special_tokens=["<|endoftext|>", "<s>"], show_progress=False)
    bpe.save_model(str(folder))
    bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 1)])
    bpe.enable_truncation(8)
    bpe.save(str(folder / "framed.json"))
    llama_like = {
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    recipes = {
        "bpe": {"model_type": "bpe", **llama_like},
        "unigram": {"model_type": "unigram", "pad_id": 3},
        "symbols": {"model_type": "bpe", "user_defined_symbols": ["<sep>", "(x)"], **llama_like},
    }
    for name, recipe in recipes.items():
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.splitlines()),
            model_writer=model,
            vocab_size=600,
            minloglevel=2,
            **recipe,
        )
        (folder / f"{name}.model").write_bytes(model.getvalue())
    return {
        "bytes": TokenizerConfig(),
        "gpt2": TokenizerConfig(vocab_file=str(folder / "vocab.json"), merge_file=str(folder / "merges.txt")),
        "framed": TokenizerConfig(model=str(folder / "framed.json")),
        "llama": TokenizerConfig("Llama2Tokenizer", model=str(folder / "bpe.model")),
        "unigram": TokenizerConfig(model=str(folder / "unigram.model")),
        "symbols": TokenizerConfig(model=str(folder / "symbols.model")),
    }
