import hashlib
import resource

import numpy as np
import pytest

from gradslab.data import cache, samples, sources, splits
from gradslab.errors import UsageError
from tests.data.support import (
    CASES,
    GOLDEN,
    PROSE,
    build,
    cases,
    everything,
    preprocess,
    write_corpus,
    write_jsonl,
)
from tests.ranks import run_ranks


def build_case(name, **changes):
    case = CASES[name]
    train, valid, test = map(tuple, case["train_valid_test_data_path"] or [(), (), ()])
    return build(
        *case["data_path"] or (),
        train_data_path=train,
        valid_data_path=valid,
        test_data_path=test,
        requested=case["num_samples"],
        **{key: case[key] for key in ("split", "seq_length", "seed", "vocab_size")} | changes,
    )


@pytest.fixture
def cache_everything(monkeypatch):
    monkeypatch.setattr(cache, "WORTH_CACHING", 0)
    monkeypatch.setattr(sources, "IN_MEMORY_BYTES", 0)


@pytest.mark.parametrize("name", cases("samples"))
def test_every_sample_is_megatrons(name, monkeypatch):
    monkeypatch.chdir(GOLDEN)
    for threshold in (cache.WORTH_CACHING, 0, 0):  # built, stored, loaded
        monkeypatch.setattr(cache, "WORTH_CACHING", threshold)
        found = [
            each and {"length": len(each), "sha256_all": hashlib.sha256(everything(each)).hexdigest()}
            for each in build_case(name)
        ]
        assert found == CASES[name]["sets"]


def test_older_versions_round_splits_and_blends_their_own_way(monkeypatch):
    shares = splits.parse_split("949,50,1")
    assert splits.boundaries(shares, 1010, "head") == [0, 958, 1009, 1010]
    assert splits.boundaries(shares, 1010, "23.06") == [0, 959, 1009, 1010]
    monkeypatch.chdir(GOLDEN)
    head, old, ascend = (
        build_case("blend_two", rules=rules)[0] for rules in ("head", "23.06", "ascendspeed")
    )
    assert (len(head), len(old)) == (502, 152 + 353)
    assert len(ascend) == sum(map(len, ascend.members)) > len(old)
    assert np.array_equal(everything(ascend)[:502], everything(head))


@pytest.mark.parametrize("split", ["90,10", "90/10/0", "0.9, 0.1", "9 1"])
def test_spellings_of_a_split(split):
    assert splits.parse_split(split) == (0.9, 0.1, 0)


def test_one_text_file_holds_out_its_last_tenth(tmp_path):
    (tmp_path / "book.txt").write_text(" ".join(map(str, range(9999))))
    notices = []
    train, valid, test = build(
        tmp_path / "book.txt", split="90,10,0", requested=(3000, 10, 10), vocab_size=10_000, notices=notices
    )
    assert set(everything(train).ravel()) == set(range(9000))
    assert 9000 == everything(valid).min() < 9990 < everything(valid).max()
    assert test is None
    assert "cut by tokens" in notices[0]
    first_epoch = train.batch(range(2 * 9000 // 8 - 1))[:, :-1]
    assert np.bincount(first_epoch.ravel()).max() == 2


def test_a_cut_by_tokens_falls_inside_documents(tmp_path):
    sets = build(write_corpus(tmp_path / "few", [130, 770, 100]), split="80,5,15", requested=(900, 90, 90))
    for each, (start, stop) in zip(sets, [(0, 800), (800, 850), (850, 1000)], strict=True):
        assert set(everything(each).ravel()) == set(range(start, stop))


def test_a_split_that_rounds_to_nothing():
    with pytest.raises(UsageError, match=r"leaves nothing for the test set .* set it to 0"):
        build(GOLDEN / "u16a", split="949,50,1")
    assert build(GOLDEN / "u16a", split="949,50,1", requested=(5, 5, 0))[2] is None
    for settings in ({"split": "949,50,1", "rules": "23.06"}, {"split": None}):
        notices = []
        train, valid, test = build(GOLDEN / "u16a", notices=notices, **settings)
        assert train and valid and test is None
        assert "no test set" in notices[-1]


def test_no_path_gives_pythons_manual():
    notices = []
    train, valid, _ = build(vocab_size=None, seq_length=2048, notices=notices)
    assert "pydoc_data" in notices[0]
    assert len(train) > 100 and len(valid) >= 2
    assert b" the " in bytes(train[0].tolist())


def test_mock_data_counts_up_to_each_document_end():
    ids = build(mock=True, vocab_size=5000, seq_length=4096)[0][0]
    assert 4999 in ids
    for before, after in zip(ids[:-1], ids[1:], strict=True):  # noqa: RUF007
        assert after in (4999, 1 if before == 4999 else before + 1)


def test_json_lines_train_as_their_preprocessed_form(tmp_path):
    source = write_jsonl(tmp_path / "docs.jsonl", PROSE.split("\n\n"))
    prefix = preprocess(source, "--append-eod").name
    direct, indexed = (build(path, split="8,1,1", vocab_size=None) for path in (source, prefix))
    for ours, theirs in zip(direct, indexed, strict=True):
        assert np.array_equal(everything(ours), everything(theirs))
        assert ours.fingerprint == theirs.fingerprint


def test_ways_to_name_a_dataset(tmp_path):
    prefix = write_corpus(tmp_path / "my_text_document", [20] * 10)
    (tmp_path / "my_text_document" / "cache").mkdir(parents=True)  # as Megatron leaves behind
    expected = everything(build(prefix, split="1")[0])
    for paths in (
        [prefix + ".bin"],
        [prefix + ".idx"],
        [prefix + ".bin", prefix + ".idx"],
        [f"1.0 {prefix}"],
    ):
        assert np.array_equal(build(*paths, split="1")[0].batch(range(10)), expected[:10])
    with pytest.raises(UsageError, match=r"Did you mean .*my_text_document\?"):
        build(tmp_path / "my")
    with pytest.raises(UsageError, match=r"give its prefix: .*my_text_document"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("paths", "settings", "message"),
    [
        (["u16a"], {"split": "90,ten"}, "is not understood"),
        (["u16a"], {"split": "0,0,0"}, "is not understood"),
        (["u16a"], {"split": "1,1,1,1"}, "is not understood"),
        (["u16a"], {"split": "5,-1"}, "is not understood"),
        (["u16a"], {"vocab_size": 257}, "token id 50256, outside the tokenizer's vocabulary of 257"),
        (["u16a"], {"mock": True}, "only one source"),
        (["u16a"], {"valid_data_path": ("u16b",)}, "only one source"),
        (["u16a"], {"seed": -1}, "--seed"),
        (["u16a"], {"requested": (10**14, 0, 0)}, "Lower --train-iters"),
        (["0.5", "u16a", "u16b"], {}, "weights for some paths only"),
        (["0", "u16a", "1", "u16b"], {}, "above zero"),
        (["cases.json"], {}, 'the field "text" is missing'),
        ([], {}, "cannot read prose"),
    ],
)
def test_mistakes_are_named(paths, settings, message, monkeypatch):
    monkeypatch.chdir(GOLDEN)
    with pytest.raises(UsageError, match=message):
        build(*paths, **settings)


def test_an_id_that_the_probes_miss_is_caught_when_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sources.IndexedDataset, "probes", lambda self: iter(()))
    train = build(write_corpus(tmp_path / "data", [50, 50]), split="1", vocab_size=60)[0]
    with pytest.raises(UsageError, match="data holds token id"):
        everything(train)


def test_an_unweighted_blend_says_that_it_runs_out():
    notices = []
    train = build(GOLDEN / "u16a", GOLDEN / "u16b", split="1", requested=(5000, 0, 0), notices=notices)[0]
    assert len(train) == 4847 // 8 + 2948 // 8
    assert "does not repeat" in notices[0]


def test_the_fingerprint_follows_order_and_contents(tmp_path):
    def fingerprint(name, first_id=0, count=10, **settings):
        prefix = write_corpus(tmp_path / name, [20] * 10, first_id)
        return build(prefix, **{"split": "1", "requested": (count, 0, 0), **settings})[0].fingerprint

    assert fingerprint("a") == fingerprint("moved") == fingerprint("a", count=11)
    changes = [{}, {"first_id": 1}, {"count": 100}, {"seed": 2}, {"seq_length": 9}, {"split": "9,1"}]
    assert len({fingerprint("a", **change) for change in changes}) == len(changes)


def test_the_cache_is_used_and_never_stale(tmp_path, cache_everything, monkeypatch):
    def samples_of(lengths, folder="cache"):
        prefix = write_corpus(tmp_path / "data", lengths)
        return everything(build(prefix, split="1", cache_path=str(tmp_path / folder))[0])

    first = samples_of([30, 10, 60])
    assert np.array_equal(samples_of([60, 10, 30]), samples_of([60, 10, 30], "fresh"))
    for path in (tmp_path / "cache").glob("*/ends.npy"):
        path.write_bytes(path.read_bytes()[:-4])
    assert np.array_equal(samples_of([30, 10, 60]), first)
    monkeypatch.delattr(samples, "build_order")
    assert np.array_equal(samples_of([30, 10, 60]), first)


def test_rewritten_text_is_tokenized_again(tmp_path, cache_everything):
    (tmp_path / "data").mkdir()
    for letter, tokenized in (("a", True), ("a", False), ("b", True)):
        (tmp_path / "data" / "book.txt").write_text(letter * 500)
        notices = []
        train = build(tmp_path / "data", split="1", vocab_size=None, notices=notices)[0]
        assert np.median(everything(train)) == ord(letter)
        assert any("Tokenizing" in notice for notice in notices) == tokenized
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["book.txt"]


def test_an_unwritable_cache_gives_one_notice(tmp_path, cache_everything):
    (tmp_path / "book.txt").write_text(PROSE)
    notices = []
    settings = {"split": "9,1", "vocab_size": None}
    train = build(
        tmp_path / "book.txt", cache_path=str(tmp_path / "book.txt" / "x"), notices=notices, **settings
    )[0]
    assert sum("--data-cache-path" in notice for notice in notices) == 1
    assert np.array_equal(everything(train), everything(build(tmp_path / "book.txt", **settings)[0]))


def build_on_a_rank(source, folder):
    import torch.distributed as dist

    cache.WORTH_CACHING = sources.IN_MEMORY_BYTES = 0
    dist.barrier()
    host = folder / f"host{dist.get_rank() // 2}"
    return everything(build("1", source, "2", source, split="1", vocab_size=None, cache_path=str(host))[0])


def test_ranks_that_race_for_a_cache_or_have_their_own_agree(tmp_path):
    source = write_jsonl(tmp_path / "docs.jsonl", PROSE.split("\n\n"))
    expected = everything(build("1", source, "2", source, split="1", vocab_size=None)[0])
    results = run_ranks(3, build_on_a_rank, source, tmp_path)
    assert [np.array_equal(result, expected) for result in results] == [True] * 3


def build_with_few_descriptors(items):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return everything(build(*items, split="1", requested=(50, 0, 0))[0])


def test_a_blend_of_more_files_than_the_soft_limit(tmp_path):
    prefixes = [write_corpus(tmp_path / f"part{number}", [20], 100 * number) for number in range(50)]
    [ids] = run_ranks(1, build_with_few_descriptors, [item for prefix in prefixes for item in ("1", prefix)])
    assert (ids[:50, 0] // 100).tolist() == list(range(50))
