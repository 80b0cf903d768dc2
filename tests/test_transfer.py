"""A model is given another vocabulary. Stock transformers is the judge of what comes out."""

import json
import random
import unicodedata

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hub_models import load_stock, reference, save
from hypothesis import given
from hypothesis import strategies as st

from rtd_jax.config.settings import DataConfig, RunTokenizerConfig, TokenizerConfig
from rtd_jax.data import transfer
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.data.tokenizer_training import ROLES, SPECIALS, train_on, train_tokenizer
from rtd_jax.data.transfer_choice import choose_for_vectors, choose_transfer
from rtd_jax.hub.downloads import fetch
from rtd_jax.inference.export import export
from rtd_jax.inference.loading import load_model
from rtd_jax.models.vocabulary import with_tokenizer
from rtd_jax.runs.prepare import load_tokenizer

KINDS = ["wordpiece", "bpe", "unigram"]
FIELD = ["The statement names hemochromatosis, and then the thalassemia object."] * 10
FIELD += ["One word is rare: xeroderma."]
ENGLISH = "It's the  statement's 12 objects,\n\tisn't it? ❤️ (Unstated.)"
# Words, and what stands between them.
SCRIPTS = {
    "hindi": ("किताबें विद्यालय लड़कियाँ पढ़ती हिन्दी पुस्तकालय", " "),
    "tamil": ("புத்தகம் பள்ளிக்கூடம் மாணவர்கள் படிக்கிறார்கள் தமிழ் நூலகம்", " "),
    "arabic": ("كِتَاب مَدْرَسَة الطلاب يقرأون العربية مَكْتَبَة", " "),
    "persian": ("کتاب\u200cها می\u200cخوانند دانش\u200cآموز مدرسه فارسی کتابخانه", " "),
    "decomposed": (unicodedata.normalize("NFD", "élèves préféré bibliothèque thường ẹ̀kọ́ été"), " "),
    "thai": ("หนังสือ โรงเรียน นักเรียน อ่าน ภาษาไทย ห้องสมุด", ""),
    "chinese": ("图书馆 学校 学生们 阅读 汉语 教科书", ""),
    "japanese": ("図書館 がっこう 学生たち 読みます テキスト ください", ""),
}


@pytest.fixture(scope="module")
def trained(text_file):
    def train(kind, size=600):
        return train_tokenizer([str(text_file)], TokenizerConfig(kind, size), DataConfig())[0]

    return {kind: train(kind) for kind in KINDS}


@pytest.fixture(scope="module", params=KINDS)
def model(request, trained, tmp_path_factory):
    tokenizer, folder = trained[request.param], tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": tokenizer.vocabulary.size, "pad_token_id": 0}
    reference("RobertaForMaskedLM", **sizes).save_pretrained(folder)
    tokenizer.save(folder, token_types=False)
    return load_model(folder)


def trimmed_to(tokenizer, texts):
    ids = np.concatenate(tokenizer.encode(texts))
    return transfer.trim(tokenizer, np.bincount(ids, minlength=tokenizer.vocabulary.size) > 0)


@pytest.fixture(scope="module")
def trimmed(model):
    return trimmed_to(model.tokenizer, FIELD)


def pieces(tokenizer, text):
    return [tokenizer.token(id) for id in tokenizer.encode([text])[0]]


def stock(folder):
    return transformers.AutoTokenizer.from_pretrained(folder), load_stock(folder)


def hidden_states(folder, text):
    tokenizer, network = stock(folder)
    with torch.no_grad():
        return network.roberta(**tokenizer(text, return_tensors="pt")).last_hidden_state


def test_a_trimmed_model_has_the_originals_hidden_states_on_the_text_it_kept(
    model, trimmed, tmp_path
):
    assert trimmed.vocabulary.size < 0.6 * model.tokenizer.vocabulary.size
    export(with_tokenizer(model, trimmed), tmp_path)
    for text in FIELD[-2:]:
        assert torch.equal(hidden_states(tmp_path, text), hidden_states(model.name, text))


@given(st.text() | st.text("etaoinshrdlu .,_"))
def test_a_trimmed_tokenizer_spells_whatever_the_original_could(model, trimmed, text):
    def spelt(tokenizer):
        return tokenizer.decode(tokenizer.encode([text])[0])

    assert spelt(trimmed) == spelt(model.tokenizer)


def test_frequent_words_become_one_token_that_starts_at_the_mean_of_its_pieces(model, tmp_path):
    extended = transfer.extend(model.tokenizer, FIELD, most=100)
    export(with_tokenizer(model, extended), tmp_path)
    (old, before), (new, after) = stock(model.name), stock(tmp_path)
    tables = [each.get_input_embeddings().weight.detach() for each in (before, after)]

    def ids(tokenizer, text):
        return tokenizer(text, add_special_tokens=False).input_ids

    for word in ("hemochromatosis", "thalassemia"):
        [token], parts = ids(new, word), ids(old, word)
        assert len(parts) > 2
        assert token in ids(new, FIELD[0])
        torch.testing.assert_close(tables[1][token], tables[0][parts].mean(0))
    assert len(ids(new, "xeroderma")) > 2
    assert torch.equal(tables[1][: len(old)], tables[0])
    assert transfer.extend(model.tokenizer, FIELD, most=1).vocabulary.size == len(old) + 1


@pytest.mark.parametrize("kind", KINDS)
def test_each_token_of_another_tokenizer_is_spelt_by_the_old_ones(model, trained, kind):
    old, new = model.tokenizer, transfer.extend(trained[kind], FIELD, most=100)
    spelt = transfer.spellings(old, new)
    text = "An unstatemented hemochromatosis, objecting"
    through_new = [piece for id in new.encode([text])[0] for piece in spelt[id]]
    assert old.decode(through_new).split() == old.decode(old.encode([text])[0]).split()
    assert spelt[new.vocabulary.mask_id] == [old.vocabulary.mask_id]


def test_robertas_positions_follow_a_new_padding_id(trained, tmp_path):

    model = load_model(save(reference("RobertaForMaskedLM"), tmp_path / "old"))
    new = trained["wordpiece"]
    assert new.vocabulary.pad_id != model.tokenizer.vocabulary.pad_id
    export(with_tokenizer(model, new), tmp_path / "new")
    assert pieces(new, "the , a .") == pieces(model.tokenizer, "the , a .")
    assert torch.equal(*(hidden_states(tmp_path / x, "the , a .") for x in ("old", "new")))


def test_bert_tinys_own_tokenizer_is_trimmed_and_extended(text_file):
    original = load_tokenizer(str(fetch("google/bert_uncased_L-2_H-128_A-2", weights=False)))
    text = text_file.read_text(encoding="utf-8")
    trimmed = trimmed_to(original, [text])
    assert trimmed.vocabulary.size < 5000
    assert pieces(trimmed, text) == pieces(original, text)
    assert "[UNK]" not in pieces(trimmed, "Zürich’s quokkas, 中国")
    assert len(pieces(original, "hemochromatosis")) == 5
    assert pieces(transfer.extend(original, FIELD, 10), "Hemochromatosis") == ["hemochromatosis"]


def sentences(script, count, seed=0, length=8):
    words, space = SCRIPTS[script]
    lots = random.Random(seed)
    return [space.join(lots.choices(words.split(), k=length)) + "." for _ in range(count)]


def like_roberta(texts, add_prefix_space=False):
    backend = tokenizers.ByteLevelBPETokenizer(add_prefix_space=add_prefix_space)
    backend.train_from_iterator(texts, 400, special_tokens=SPECIALS, show_progress=False)
    backend.post_processor = tokenizers.processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2))
    return Tokenizer(tokenizers.Tokenizer.from_str(backend.to_str()), ROLES, "roberta")


def like_bert(tokens, lowercase=False):
    vocabulary = {token: id for id, token in enumerate(dict.fromkeys([*SPECIALS, *tokens]))}
    backend = tokenizers.BertWordPieceTokenizer(vocabulary, lowercase=lowercase)
    return Tokenizer(tokenizers.Tokenizer.from_str(backend.to_str()), ROLES, "bert")


def letters(text):
    return [form for letter in sorted(set(text) - {" "}) for form in (letter, f"##{letter}")]


def like_xlm_roberta(text):
    vocabulary = [(token, 0.0) for token in SPECIALS] + [(x, -5.0) for x in sorted(set(text + "▁"))]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([*vocabulary, ("▁the", -9.0)], 1))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    return Tokenizer(backend, ROLES, "xlm-roberta")


@pytest.fixture(scope="module", params=["bert", "roberta", "spaced roberta", "xlm-roberta"])
def released(request):
    """The rules of a released tokenizer. It can spell every script, but knows no word of any."""
    text = ENGLISH + "".join(words for words, _ in SCRIPTS.values())
    if request.param == "bert":
        return like_bert(letters(text))
    if request.param == "xlm-roberta":
        return like_xlm_roberta(text)
    return like_roberta([*FIELD, ENGLISH, ENGLISH], request.param == "spaced roberta")


@pytest.mark.parametrize("script", SCRIPTS)
def test_words_of_every_script_become_tokens(released, script, tmp_path):
    new = transfer.extend(released, sentences(script, 200), most=300)
    new.save(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    spelt, unseen = transfer.spellings(released, new), sentences(script, 10, seed=1)

    assert pieces(new, ENGLISH) == pieces(released, ENGLISH)
    assert Tokenizer.load(tmp_path).fingerprint == new.fingerprint
    texts = [" " + text for text in unseen]
    for text, before, after in zip(texts, released.encode(texts), new.encode(texts), strict=True):
        assert exported(text, add_special_tokens=False).input_ids == after.tolist()
        assert [piece for id in after for piece in spelt[id]] == before.tolist()
    # A token a word, and the sentence's two ends. BERT always parts kanji from kana.
    per_word = 1.5 if script == "japanese" else 1
    assert sum(map(len, new.encode(texts))) <= 10 * (8 * per_word + 2)


@pytest.mark.parametrize("script", ["hindi", "thai", "chinese"])
@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_unknown_characters_are_added_so_that_unseen_words_can_be_spelt(trained, kind, script):
    backwards = SCRIPTS[script][0][::-1]
    new = transfer.extend(trained[kind], sentences(script, 60), most=300)
    assert "[UNK]" in pieces(trained[kind], backwards)
    assert "[UNK]" not in pieces(new, backwards)


def test_rare_words_share_pieces_in_a_script_that_is_spelt_letter_by_letter():
    words = ["புத்தக" + ending for ending in "அஆஇஈஉஊஎஏஐஒஓ"]
    new = transfer.extend(like_bert(letters("".join(words))), words[:10], most=100)
    assert pieces(new, words[10]) == ["புத்தக", "##ஓ"]


def test_a_clause_too_long_for_wordpiece_is_spelt():
    old, clauses = like_bert(letters(SCRIPTS["thai"][0] + ".")), sentences("thai", 20, length=30)
    assert pieces(old, clauses[0]) == ["[UNK]", "."]
    spelt = pieces(transfer.extend(old, clauses, most=100), clauses[0])
    assert "".join(spelt).replace("##", "") == clauses[0]


def test_a_new_word_that_ends_inside_an_old_token_leaves_the_rest_spellable():
    old = like_bert(["a", "##b", "##bc"])
    assert pieces(old, "abc") == ["a", "##bc"]
    assert pieces(transfer.extend(old, ["ab"] * 10, most=5), "ab abc") == ["ab", "ab", "##c"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_word_must_reach_the_least_count(trained, kind):
    texts = ["thalassemia"] * 10 + ["xeroderma"] * 9
    new = transfer.extend(trained[kind], texts, most=100)
    assert len(pieces(new, "thalassemia")) == 1 < len(pieces(new, "xeroderma"))


def test_an_extended_roberta_takes_split_words_in_transformers(tmp_path):
    old, text = like_roberta([ENGLISH] * 2), "thalassemia names hemochromatosis"
    new = transfer.extend(old, [*FIELD * 3, "cafe\u0301"], most=100)
    new.save(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path, add_prefix_space=True)
    ids = exported(text.split(), is_split_into_words=True, add_special_tokens=False).input_ids
    assert len(ids) == 3 and ids == new.encode([" " + text])[0].tolist()


def made_up(count, alphabet, seed=0):
    """Sentences of words that are too many for a few new tokens to cover."""
    lots = random.Random(seed)
    syllables = ["".join(lots.choices(alphabet, k=3)) for _ in range(40)]
    words = ("".join(lots.choices(syllables, k=2)) for _ in range(10 * count))
    return [" ".join(next(words) for _ in range(10)) for _ in range(count)]


def test_replace_is_chosen_only_where_it_is_clearly_better():
    def choice(old, texts, new_words=8000):
        config = RunTokenizerConfig("wordpiece", 2000, old.config.lowercase, new_words=new_words)
        return choose_transfer(old, texts, config)[0]

    hindi, latin = sentences("hindi", 2000), made_up(2000, "abcdefgh")
    alphabet = letters(SCRIPTS["hindi"][0] + "abcdefgh.")
    cased, uncased = like_bert(alphabet), like_bert(alphabet, lowercase=True)
    assert choice(cased, hindi) == "extend"
    assert choice(uncased, hindi) == "replace"  # it drops vowel signs
    assert choice(uncased, hindi[:100]) == "extend"  # too little text
    stripped = uncased.backend.normalizer.normalize_str(SCRIPTS["hindi"][0]).split()
    assert choice(like_bert([*alphabet, *stripped], lowercase=True), hindi) == "extend"  # its own

    assert choice(cased, latin * 8, new_words=5) == "replace"  # far longer
    assert choice(cased, latin, new_words=5) == "extend"  # as much, but in little text
    native = train_on(latin, TokenizerConfig("wordpiece", 2000))
    assert choice(native, latin * 8, new_words=5) == "extend"
    mixed = latin + made_up(100, "αβγδεζηθ")
    assert choice(native, mixed, new_words=5) == "replace"  # unknown tokens remain
    assert choice(native, mixed) == "extend"


def test_a_sentence_encoder_gets_new_words_only_from_ample_text_in_its_language():
    def choice(old, texts, context_weight=2):
        return choose_for_vectors(old, texts, RunTokenizerConfig(context_weight=context_weight))[0]

    latin = made_up(2000, "abcdefgh")
    native = train_on(latin, TokenizerConfig("wordpiece", 2000))
    assert choice(native, latin * 8) == "extend"
    assert choice(native, latin) == choice(native, latin * 8, context_weight=0) == "keep"
    assert choice(native, latin[:20] * 800) == "keep"  # as long, but with few words
    assert choice(like_bert(letters("abcdefgh")), latin * 8) == "keep"


@pytest.mark.slow
def test_adapt_stores_its_choice_and_the_same_command_resumes(rtd, tmp_path):
    old = like_bert(letters(SCRIPTS["hindi"][0] + "."), lowercase=True)
    sizes = {"vocab_size": old.vocabulary.size, "pad_token_id": 0, "num_hidden_layers": 1}
    reference("BertModel", **sizes).save_pretrained(tmp_path / "model")
    old.save(tmp_path / "model")
    (tmp_path / "text.txt").write_text("\n\n".join(sentences("hindi", 2000)), "utf-8")

    def adapt(name, *settings):
        paths = {"init": "model", "data": "text.txt", "workdir": name}
        options = [f"--{key}={tmp_path / path}" for key, path in paths.items()]
        options += [f"--set={x}" for x in ("train.steps=0", "tokenizer.vocab_size=200", *settings)]
        status, _, messages = rtd("pretrain", "--config=adapt", *options)
        assert status == 0, messages
        config = json.loads((tmp_path / name / "config.json").read_text())["config"]
        return config["tokenizer"]["transfer"], messages

    change, messages = adapt("run")
    assert change == "replace" and "tokenizer.transfer=replace, since" in messages
    assert pieces(load_tokenizer(str(tmp_path / "run")), "हिन्दी") == ["हिन्दी"]
    assert adapt("run")[0] == "replace"
    assert adapt("other", "tokenizer.new_words=50")[0] == "extend"
