import json
import random
import unicodedata
from itertools import chain

import pytest
import sentencepiece
import tokenizers
from tokenizers import models, pre_tokenizers, processors
from transformers import AutoTokenizer

from rtd_jax.config.settings import DataConfig, TokenizerConfig
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.data.tokenizer_training import draw_sample, train_tokenizer
from rtd_jax.errors import UserError

KINDS = ["wordpiece", "bpe", "unigram"]
WORDS = "möchte mochte Möchte Şirket sirket ılık ilik कि की क ไม้ ไม่ ไม 中文 中国 the cat".split()  # noqa: SIM905
TEXTS = ["The cat möchte, Şirket ılık.", "中文 की\tไม้  😀 x", " two\n\nlines ", ""]
BERT_WORDS = "[PAD] the The [UNK] [CLS] cat ##s [SEP] [MASK] mochte möchte Möchte 中 ##文 文"


def train(folder, text, kind="wordpiece", vocab_size=400, lowercase=False):
    (folder / "text.txt").write_text(text, encoding="utf-8")
    config = TokenizerConfig(kind, vocab_size, lowercase)
    return train_tokenizer([str(folder / "text.txt")], config, DataConfig())


def sample_text():
    rng = random.Random(0)
    return "\n\n".join(" ".join(rng.choices([*WORDS, "[MASK]", "[SEP]"], k=20)) for _ in range(40))


def ids_of(tokenizer, texts):
    return [ids.tolist() for ids in tokenizer.encode(texts)]


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def write_bert_vocabulary(folder):
    (folder / "vocab.txt").write_text("\n".join(BERT_WORDS.split()) + "\n", encoding="utf-8")


def assert_matches_transformers(tokenizer, folder, texts=TEXTS):
    reference = AutoTokenizer.from_pretrained(folder)
    expected = reference(texts, add_special_tokens=False, return_offsets_mapping=True)
    assert ids_of(tokenizer, texts) == expected.input_ids
    for index, encoded in enumerate(tokenizer.encode_with_offsets(texts)):
        assert list(map(tuple, encoded.offsets.tolist())) == expected.offset_mapping[index]
    for given in (texts[:1], texts[:2]):
        expected = reference(*given, return_token_type_ids=True)
        tokens, types = tokenizer.add_special_tokens(*tokenizer.encode(given))
        assert (tokens.tolist(), types.tolist()) == (expected.input_ids, expected.token_type_ids)
    for role in ("pad", "cls", "sep", "mask"):
        assert getattr(tokenizer.vocabulary, f"{role}_id") == getattr(reference, f"{role}_token_id")
    assert tokenizer.vocabulary.size == len(reference)


def assert_survives_saving(tokenizer, folder, texts=TEXTS):
    tokenizer.save(folder)
    write(folder, config={"model_type": "electra"})
    assert_matches_transformers(tokenizer, folder, texts)
    loaded = Tokenizer.load(folder)
    assert (loaded.fingerprint, loaded.vocabulary) == (tokenizer.fingerprint, tokenizer.vocabulary)


@pytest.fixture(scope="module", params=KINDS)
def trained(request, tmp_path_factory):
    return train(tmp_path_factory.mktemp("text"), sample_text(), request.param)[0]


def test_a_trained_tokenizer_is_the_same_in_transformers(trained, tmp_path):
    assert_survives_saving(trained, tmp_path)


def test_case_accents_and_vowel_signs_stay_distinct(trained):
    encoded = ids_of(trained, WORDS)
    assert len(set(map(tuple, encoded))) == len(WORDS)
    assert all(trained.unk_id not in ids for ids in encoded)
    assert ids_of(trained, [unicodedata.normalize("NFD", word) for word in WORDS]) == encoded


def test_a_word_is_encoded_alone_as_it_is_in_a_sentence(trained):
    assert list(chain(*ids_of(trained, WORDS))) == ids_of(trained, [" ".join(WORDS)])[0]


def test_a_special_token_is_text_for_us_and_a_mask_for_transformers(trained, tmp_path):
    (ids,) = ids_of(trained, ["the [MASK] [SEP] cat"])
    assert set(ids).isdisjoint(trained.vocabulary.special_ids)
    trained.save(tmp_path, max_length=64, token_types=False)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    the, cat = ids_of(trained, ["the", "cat"])
    tokens, _ = trained.add_special_tokens([*the, trained.vocabulary.mask_id, *cat])
    expected = {"input_ids": tokens.tolist(), "attention_mask": [1] * len(tokens)}
    assert dict(reference("the [MASK] cat")) == expected
    assert reference.model_max_length == 64


@pytest.mark.parametrize("kind", KINDS)
def test_lowercasing_keeps_accents_and_vowel_signs(tmp_path, kind):
    tokenizer, _ = train(tmp_path, sample_text(), kind, lowercase=True)
    upper, *others = ids_of(tokenizer, ["MÖCHTE", "möchte", "mochte", "ไม้", "ไม่", "कि", "क"])
    assert upper == others[0]
    assert len(set(map(tuple, others))) == len(others)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_unspaced_run_is_known_except_for_its_strange_character(tmp_path, kind):
    run = "".join(random.Random(0).choices(["ภาษา", "ไทย", "ไม่", "มี", "ช่อง", "ว่าง"], k=300))
    tokenizer, report = train(tmp_path, run, kind)
    assert report["unknown_rate"] == 0
    (encoded,) = tokenizer.encode_with_offsets([f"{run[1:300]}Ω{run[300:600]}"])
    unknown = encoded.offsets[encoded.ids == tokenizer.unk_id].tolist()
    assert unknown == ([] if kind == "bpe" else [[299, 300]])


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_an_alphabet_too_large_keeps_its_frequent_characters_and_warns(tmp_path, kind, caplog):
    characters = [chr(0x4E00 + index) for index in range(1000)]
    text = "".join(random.Random(0).sample(characters + characters[-100:] * 9, 1900))
    tokenizer, report = train(tmp_path, text, kind, vocab_size=300)
    assert report["vocab_size"] == tokenizer.vocabulary.size <= 300
    assert all(tokenizer.unk_id not in ids for ids in ids_of(tokenizer, characters[-100:]))
    assert f"{report['unknown_rate']:.1%} of the tokens are unknown" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", ["a", "^ ] \\ - && [", "#a ##a a## ▁"])
def test_a_tiny_text_gives_a_tokenizer_that_knows_ascii(tmp_path, kind, text):
    tokenizer, _ = train(tmp_path, text, kind, vocab_size=30_522)
    assert tokenizer.unk_id not in ids_of(tokenizer, [f"{text} Quiz 42!"])[0]


def test_the_report_counts_tokens_for_each_word(tmp_path):
    _, report = train(tmp_path, "one two, three four.\n\n" * 5)
    assert (report["tokens_per_word"], report["unknown_rate"]) == (6 / 4, 0)
    assert train(tmp_path, "中文中国")[1]["tokens_per_word"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_training_twice_gives_one_tokenizer(tmp_path, kind):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(400)]
    text = " ".join([*words, *WORDS * 9])
    first, second = (train(tmp_path, text, kind)[0] for _ in range(2))
    assert first.fingerprint == second.fingerprint
    assert first.fingerprint != train(tmp_path, text, kind, lowercase=True)[0].fingerprint


def test_the_sample_is_bounded_and_spread_over_the_text():
    sample = draw_sample((f"{index:05}" for index in range(50_000)), 10_000)
    assert len(set(sample)) == 2000
    assert all(340 < sum(text[0] == digit for text in sample) < 460 for digit in "01234")


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [(" \n", 400, "no text"), ("\u200e", 400, "no visible"), ("a", 8, "21 or more")],
)
def test_training_says_what_it_lacks(tmp_path, text, size, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, text, vocab_size=size)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_lower_case": False},
        {"do_lower_case": True, "strip_accents": False},
        {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False},
        {"model_input_names": ["input_ids", "token_type_ids"], "bos_token": "[CLS]"},
        {
            "added_tokens_decoder": {"15": {"content": "ılık", "special": True}},
            "split_special_tokens": True,
        },
        {"added_tokens_decoder": {"15": {"content": "ılık", "special": False}}},
    ],
)
@pytest.mark.parametrize("with_tokenizer_json", [False, True])
def test_a_bert_folder_follows_its_settings(tmp_path, settings, with_tokenizer_json):
    write_bert_vocabulary(tmp_path)
    write(tmp_path, config={"model_type": "bert"}, tokenizer_config=settings)
    if with_tokenizer_json:
        model = models.WordPiece.from_file(str(tmp_path / "vocab.txt"), unk_token="[UNK]")
        tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))
    texts = ["The cats Möchte möchte ılık", "中文"]
    assert_matches_transformers(Tokenizer.load(tmp_path), tmp_path, texts)
    assert_survives_saving(Tokenizer.load(tmp_path), tmp_path / "saved", texts)


def test_a_cased_vocabulary_is_never_lowercased_silently(tmp_path, caplog):
    write_bert_vocabulary(tmp_path)
    assert ids_of(Tokenizer.load(tmp_path / "vocab.txt"), ["The"]) == [[2]]
    write(tmp_path, config={"model_type": "bert"})
    assert ids_of(Tokenizer.load(tmp_path), ["The"]) == [[1]]
    assert "do_lower_case" in caplog.text


@pytest.mark.parametrize("prefix", [False, True])
def test_a_roberta_folder_of_vocabulary_and_merges(tmp_path, prefix):
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(TEXTS * 2, 300, special_tokens=specials, show_progress=False)
    bpe.save_model(str(tmp_path))
    write(tmp_path, config={"model_type": "roberta"}, tokenizer_config={"add_prefix_space": prefix})
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.vocabulary.special_ids == (0, 1, 2, 3, 4)
    assert_matches_transformers(tokenizer, tmp_path)
    assert_survives_saving(tokenizer, tmp_path / "saved")
    theirs, ours = (
        AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
        for folder in (tmp_path, tmp_path / "saved")
    )
    split = [each(["The", "cat"], is_split_into_words=True).input_ids for each in (theirs, ours)]
    assert split[0] == split[1] and ours.decode(split[1]) == "<s> The cat</s>"


@pytest.mark.parametrize("prefix", [False, True])
def test_an_xlm_roberta_folder_follows_its_settings(tmp_path, prefix):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁a", "a", "b", "<mask>"]
    backend = tokenizers.Tokenizer(models.Unigram([(token, -1.0) for token in tokens], 3))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    settings = {"add_prefix_space": prefix}
    write(tmp_path, config={"model_type": "xlm-roberta"}, tokenizer_config=settings)
    texts, theirs = ["a  b ", " ab\na"], AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs(texts, add_special_tokens=False).input_ids
    assert ids_of(Tokenizer.load(tmp_path), texts) == expected


def test_a_sentencepiece_model_falls_back_to_bytes(tmp_path):
    roles = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat"] * 9),
        model_prefix=str(tmp_path / "spm"),
        vocab_size=271,
        byte_fallback=True,
        pad_id=3,
        minloglevel=2,
        **{f"{role}_piece": piece for role, piece in roles.items()},
    )
    texts, tokenizer = ["the 😀 cat", "möchte 中文"], Tokenizer.load(tmp_path)
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model")).encode(texts)
    assert ids_of(tokenizer, texts) == expected
    assert tokenizer.decode(expected[0]) == " the 😀 cat"
    assert_survives_saving(tokenizer, tmp_path / "saved", texts)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_text_gets_the_same_ids_however_little_is_read_at_once(trained, side):
    texts = [sample_text() * 25, "", "a" + " " * 9000 + "b"]
    tokenizer, whole = trained.with_settings(truncation_side=side), ids_of(trained, texts)
    assert [ids.tolist() for ids in tokenizer.encode_in_parts(texts)] == whole
    enough = tokenizer.encode_enough(texts, 30)
    assert len(enough[0]) < len(whole[0]) / 20
    ends = [ids[-30:] if side == "left" else ids[:30] for ids in whole]
    assert [tokenizer.cut(ids, 30).tolist() for ids in enough] == ends


ODD_TOKENS = ["a", "<", ">", "s", "<s", "<s>", "<pad>", "<eos>", "<?>", "<gap>", "<extra>"]
ODD_IDS = {token: index for index, token in enumerate(ODD_TOKENS)}
ODD_MODELS = {
    "unigram": lambda: models.Unigram([(token, -1.0) for token in ODD_TOKENS], unk_id=8),
    "words": lambda: models.WordLevel(ODD_IDS, "<?>"),
    "wordpiece": lambda: models.WordPiece(ODD_IDS, unk_token="<?>"),
    "bpe": lambda: models.BPE(ODD_IDS, [("<", "s"), ("<s", ">")], unk_token="<?>"),
}


def write_odd_tokenizer(folder, kind):
    backend = tokenizers.Tokenizer(ODD_MODELS[kind]())
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.BertProcessing(("<eos>", 7), ("<extra>", 10))
    backend.add_special_tokens(["<s>", "<beyond>"])
    backend.add_tokens(["plain"])
    backend.enable_truncation(4)
    backend.enable_padding(length=20)
    backend.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("kind", ODD_MODELS)
def test_roles_are_found_and_no_model_can_spell_a_control_token(tmp_path, kind):
    write_odd_tokenizer(tmp_path, kind)
    write(tmp_path, special_tokens_map={"mask_token": {"content": "<gap>"}})
    tokenizer = Tokenizer.load(tmp_path / "tokenizer.json", name="odd")
    vocabulary = tokenizer.vocabulary
    assert (vocabulary.cls_id, vocabulary.sep_id, vocabulary.mask_id) == (10, 7, 9)
    assert (vocabulary.pad_id, tokenizer.unk_id, tokenizer.name) == (6, 8, "odd")
    assert vocabulary.special_ids == (5, 6, 7, 8, 9, 10, 11)
    plain, literal = ids_of(tokenizer, ["a a a a a plain", "<extra> <eos> <gap> <pad>"])
    assert plain == [0, 0, 0, 0, 0, 12]
    assert set(literal) <= {0, 1, 2, 3, 4, 8}
    assert ids_of(tokenizer, ["<beyond> a <s>"]) == [[11, 0, 5]]  # added, with no role
    assert tokenizer.token(9) == "<gap>"
    assert_survives_saving(tokenizer, tmp_path / "saved", ["a s a a a plain", "s"])


def test_a_japanese_bert_is_not_given_the_rules_of_another(tmp_path):
    (tmp_path / "vocab.txt").write_text(BERT_WORDS.replace(" ", "\n"), encoding="utf-8")
    write(tmp_path, tokenizer_config={"tokenizer_class": "BertJapaneseTokenizer"})
    with pytest.raises(UserError, match="has a BertJapaneseTokenizer"):
        Tokenizer.load(tmp_path)


def test_a_missing_role_is_named(tmp_path):
    write_odd_tokenizer(tmp_path, "words")
    with pytest.raises(UserError, match="no mask_token"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("other.md", "holds no tokenizer"), ("tokenizer.json", "cannot be"), ("vocab.json", "cannot")],
)
def test_a_folder_without_a_sound_tokenizer_is_refused(tmp_path, name, message):
    (tmp_path / name).write_text("{")
    with pytest.raises(UserError, match=message):
        Tokenizer.load(tmp_path)
