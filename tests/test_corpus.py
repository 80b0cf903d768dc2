import hashlib
import json
import shutil
import struct
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from word_corpus import UNK, make_corpus, stored_documents, word_tokenizer, write_documents

import rtd_jax
from rtd_jax.config.settings import DataConfig
from rtd_jax.data import preparing
from rtd_jax.data.corpus import VERSION, Corpus, is_corpus
from rtd_jax.data.packing import Rows
from rtd_jax.data.preparing import prepare
from rtd_jax.errors import UserError
from rtd_jax.storage.folder import Folder

FIXTURE = Path(__file__).parent / "fixtures" / "corpus-v1"


def random_documents(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(5, 1000, rng.integers(3, 30)).tolist() for _ in range(count)]


def prepare_text(folder, content, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "text.txt").write_bytes(content.encode())
    out = Folder(folder / "corpus")
    data = DataConfig(heldout_share=0, **settings)
    prepare([str(folder / "text.txt")], out, word_tokenizer(), data)
    return Corpus.open(out)


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_corpus_of_each_format_version_opens(version):
    corpus = Corpus.open(Folder(FIXTURE.with_name(f"corpus-v{version}")))
    assert stored_documents(corpus.train) == [[15, 14], [8], [9, 10, 11, 12, 13]]
    assert stored_documents(corpus.heldout) == [[5, 6, 7]]
    assert (corpus.train.tokens, corpus.heldout.tokens) == (8, 3)
    assert corpus.tokenizer.encode(["12 7"])[0].tolist() == [12, 7]


def test_documents_survive_batches_and_shards_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "SHARD_VALUES", 500)
    monkeypatch.setattr(preparing, "BATCH_CHARACTERS", 300)
    documents, told = random_documents(200), []
    source, out = write_documents(tmp_path / "a.jsonl", documents), Folder(tmp_path / "out")
    summary = prepare([source], out, word_tokenizer(), DataConfig(heldout_share=0), told.append)
    corpus = Corpus.open(out)
    assert len(corpus.train.shards) > 5
    assert stored_documents(corpus.train) == documents
    assert summary == corpus.summary
    assert (summary["documents"], summary["tokens"]) == (200, sum(map(len, documents)))
    assert len(told) > 10 and told == sorted(told) and told[-1] == summary["tokens"]


def test_the_fingerprint_is_the_documented_hash_of_ids_and_boundaries(tmp_path, monkeypatch):
    documents = random_documents(40)
    digests = (hashlib.sha256(struct.pack(f"<{len(d)}i", *d)).digest() for d in documents)
    expected = hashlib.sha256(b"".join(digests)).hexdigest()[:32]
    whole = make_corpus(tmp_path / "a", documents)
    assert whole.fingerprint == whole.train.fingerprint == expected
    monkeypatch.setattr(preparing, "SHARD_VALUES", 200)
    split = make_corpus(tmp_path / "b", documents, size=119_547, heldout_share=0.5)
    assert split.fingerprint == expected != split.train.fingerprint


def test_ids_above_16_bits_survive_storage_and_packing(tmp_path):
    ids = [32_767, 32_768, 65_534, 65_535, 65_536, 119_546]
    corpus = make_corpus(tmp_path, [ids, [5]], size=119_547)
    batch = Rows(corpus.train, 11, corpus.tokenizer.vocabulary).take(np.array([0]))
    assert batch.tokens.tolist() == [[0, *ids, 2, 0, 5, 2]]


@pytest.mark.parametrize("size", [65_534, 65_535])
def test_the_largest_id_is_never_taken_for_a_sentinel(tmp_path, size):
    documents = [[size - 1, 40_000], [size - 1]]
    assert stored_documents(make_corpus(tmp_path, documents, size=size).train) == documents


def test_a_line_of_10_000_tokens_loses_none(tmp_path):
    ids = np.random.default_rng(0).integers(5, 1000, 10_000).tolist()
    line = " ".join(map(str, ids))
    corpus = prepare_text(tmp_path, f"{line}\n\n5 6\n\n{line[:20_000].rpartition(' ')[0]}")
    first, second, third = stored_documents(corpus.train)
    assert (first, second, third) == (ids, [5, 6], ids[: line[:20_000].count(" ")])


def test_a_giant_document_is_not_kept_in_memory_or_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "LONG_DOCUMENT", 1000)
    passages = [("5 6 7 8 " * 250, False)] * 500 + [("9", True), ("5", True)]
    passages = [preparing.Passage(*passage) for passage in passages]
    monkeypatch.setattr(preparing, "read_documents", lambda *_: iter(passages))
    monkeypatch.setattr(preparing, "BATCH_CHARACTERS", 4000)
    out, tokenizer, peaks = Folder(tmp_path), word_tokenizer(), []
    tracemalloc.start()
    try:
        data = DataConfig(heldout_share=0.999999)
        prepare([], out, tokenizer, data, lambda _: peaks.append(tracemalloc.get_traced_memory()))
    finally:
        tracemalloc.stop()
    assert peaks[-2][0] - peaks[10][0] < 200_000  # its ids take 2 MB
    corpus = Corpus.open(out)
    assert stored_documents(corpus.train) == [[5, 6, 7, 8] * 125_000 + [9]]
    assert stored_documents(corpus.heldout) == [[5]]


def test_untidy_blank_lines_give_the_clean_documents(tmp_path):
    clean = prepare_text(tmp_path / "a", "5 6\n7\n\n8\n\n9\n")
    untidy = prepare_text(tmp_path / "b", "\r\n\r\n5 6\r\n7\r\n \t\r\n8\r\n\r\n\r\n\r\n9\r\n\r\n ")
    assert stored_documents(untidy.train) == [[5, 6, 7], [8], [9]]
    assert untidy.fingerprint == clean.fingerprint


def test_a_document_without_tokens_is_counted_and_not_stored(tmp_path, caplog):
    corpus = prepare_text(tmp_path, "5\n\n\u200e\n\n6")
    assert stored_documents(corpus.train) == [[5], [6]]
    assert corpus.summary["documents_without_tokens"] == 1
    assert "Left out 1 document" in caplog.text


def test_special_tokens_in_text_stay_text_and_a_high_unknown_rate_is_reported(tmp_path, caplog):
    corpus = prepare_text(tmp_path, "5 </s> <mask> 6")
    assert stored_documents(corpus.train) == [[5, UNK, UNK, 6]]
    assert corpus.summary["unknown_rate"] == 0.5
    assert "50.0% of the tokens are unknown" in caplog.text


def test_text_that_is_mostly_unknown_is_refused_and_leaves_nothing(tmp_path):
    with pytest.raises(UserError, match=r"75\.0% of the tokens are unknown"):
        prepare_text(tmp_path, "5 other words here")
    assert not list(tmp_path.glob("*/*"))


def test_copies_of_a_document_fall_on_one_side_of_the_split(tmp_path):
    documents = random_documents(1000)
    corpus = make_corpus(tmp_path, documents + documents[::-1], heldout_share=0.2)
    train, heldout = stored_documents(corpus.train), stored_documents(corpus.heldout)
    assert set(map(tuple, train)).isdisjoint(map(tuple, heldout))
    assert sorted(train + heldout) == sorted(documents * 2)
    assert 320 < len(heldout) == corpus.summary["heldout_documents"] < 480


def test_training_text_is_never_empty(tmp_path):
    corpus = make_corpus(tmp_path, [[5, 6], [7]], heldout_share=0.999999)
    assert stored_documents(corpus.train) == [[5, 6], [7]]
    assert corpus.heldout.tokens == corpus.summary["heldout_tokens"] == 0


def test_duplicates_are_dropped_and_counted_when_asked(tmp_path, caplog):
    caplog.set_level("INFO", "rtd_jax")
    long = list(range(5, 1000)) * 6
    corpus = make_corpus(tmp_path, [[5, 6], long, [5], [5, 6], long, [6]], deduplicate=True)
    assert stored_documents(corpus.train) == [[5, 6], long, [5], [6]]
    assert corpus.summary["duplicates_dropped"] == 2
    assert "Dropped 2 duplicate document(s)." in caplog.messages


def test_reading_is_reported_once_though_a_tokenizer_is_trained_first(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"text": "The ferry waits."}\n{"text": ""}\n')
    rtd_jax.prepare(tmp_path / "a.jsonl", tmp_path / "corpus")
    assert caplog.text.count("Skipped 1 (record without text)") == 1


def test_no_text_is_an_error_that_leaves_nothing(tmp_path):
    with pytest.raises(UserError, match="no text"):
        prepare_text(tmp_path, " \n\n")
    assert Folder(tmp_path / "corpus").files() == []


def test_a_corpus_may_be_written_inside_its_source_folder(tmp_path):
    (tmp_path / "a.txt").write_text("5 6")
    summary = prepare([str(tmp_path)], Folder(tmp_path / "out"), word_tokenizer(), DataConfig())
    assert summary["tokens"] == 2


@pytest.mark.parametrize(
    "names", [["notes.txt"], ["tokenizer.json"], ["UNFINISHED", "notes.txt"], ["corpus.json"]]
)
def test_prepare_leaves_other_files_alone(tmp_path, names):
    out = Folder(tmp_path / "corpus")
    for name in names:
        out.write(name, "mine")
    with pytest.raises(UserError, match="not empty"):
        make_corpus(tmp_path, [[5]])
    assert out.files() == names


KILLED = """
import os, signal, sys
from word_corpus import *
from rtd_jax.data import preparing
preparing.SHARD_VALUES = preparing.BATCH_CHARACTERS = 300
kill = lambda tokens: tokens > 1000 and os.kill(os.getpid(), signal.SIGKILL)
prepare([sys.argv[1]], Folder(sys.argv[2]), word_tokenizer(), DataConfig(), kill)
"""


def test_a_killed_prepare_is_refused_as_a_source_and_cleared_by_the_next(tmp_path):
    source = write_documents(tmp_path / "old.jsonl", random_documents(200))
    out = tmp_path / "corpus"
    command = [sys.executable, "-c", KILLED, source, str(out)]
    assert subprocess.run(command, cwd=Path(__file__).parent, timeout=120).returncode == -9
    assert len(list(out.glob("tokens-*"))) > 1
    for use in (is_corpus, lambda path: Corpus.open(Folder(path))):
        with pytest.raises(UserError, match="unfinished"):
            use(out)
    assert stored_documents(make_corpus(tmp_path, [[5]]).train) == [[5]]
    assert len(list(out.iterdir())) == 4


def test_only_a_prepared_folder_is_a_corpus(tmp_path):
    (tmp_path / "corpus.json").write_text('["a folder of text"]')
    others = ["-", "tfds:c4:train[:1%]", f"{tmp_path}/*.txt", "~nobody-at-all", "x" * 5000]
    assert not any(map(is_corpus, [*others, tmp_path, tmp_path / "corpus.json"]))
    assert is_corpus(FIXTURE) and is_corpus(f"{FIXTURE}/")


@pytest.mark.parametrize("pattern", ["tokens-*", "corpus.json", "tokenizer.json"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"{}")])
def test_a_missing_or_cut_file_is_named(copied, pattern, harm):
    harm(victim := next(copied.glob(pattern)))
    assert is_corpus(copied)
    with pytest.raises(UserError, match=victim.name):
        Corpus.open(Folder(copied))


@pytest.mark.parametrize(
    ("change", "message"), [({"version": VERSION + 1}, "newer rtd_jax"), ({"train": {}}, "damaged")]
)
def test_a_manifest_that_cannot_be_followed_is_refused(copied, change, message):
    manifest = copied / "corpus.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(UserError, match=message):
        Corpus.open(Folder(copied))


def test_ids_beyond_the_vocabulary_are_refused(copied):
    corpus = Corpus.open(Folder(copied))
    with pytest.raises(UserError, match="ids that its tokenizer lacks"):
        Rows(corpus.train, 8, replace(corpus.tokenizer.vocabulary, size=1)).take(np.array([0]))


def test_remote_shards_are_fetched_once_and_never_stale(tmp_path, bucket, monkeypatch):
    url = f"{bucket}/corpus"

    def write_from_another_host(documents):
        with monkeypatch.context() as host:
            host.setenv("RTD_CACHE_DIR", str(tmp_path / "other"))
            Folder(url).clear()
            make_corpus(tmp_path, documents, out=url)

    assert not is_corpus(url) and not is_corpus(f"{bucket}/*.txt")
    write_from_another_host([[5, 6], [7]])
    assert is_corpus(url)
    assert stored_documents(Corpus.open(Folder(url)).train) == [[5, 6], [7]]
    next((tmp_path / "objects").glob("*tokens-*")).write_bytes(b"not fetched again")
    assert stored_documents(Corpus.open(Folder(url)).train) == [[5, 6], [7]]
    write_from_another_host([[8, 9], [10]])
    assert stored_documents(Corpus.open(Folder(url)).train) == [[8, 9], [10]]
    assert len(list(Folder(url).path.glob("tokens-*"))) == 1


def test_a_flipped_bit_in_a_remote_shard_is_found(tmp_path, bucket):
    make_corpus(tmp_path, [[5, 6]], out=f"{bucket}/corpus")
    shutil.rmtree(tmp_path / "cache")
    shard = next((tmp_path / "objects").glob("*tokens-*"))
    shard.write_bytes(b"\x07" + shard.read_bytes()[1:])
    for _ in range(2):  # the bad copy must not stay in the cache
        with pytest.raises(UserError, match="wrong checksum"):
            stored_documents(Corpus.open(Folder(f"{bucket}/corpus")).train)


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [(rtd_jax.prepare, "weights", (1, 2)), (rtd_jax.train_tokenizer, "heldout_share", 0.5)],
)
def test_a_setting_that_would_be_ignored_is_refused(function, name, value, text_file, tmp_path):
    with pytest.raises(UserError, match=f"{name} would have no effect"):
        function(text_file, tmp_path / "out", **{name: value})
