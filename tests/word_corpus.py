"""Corpora whose text spells out its token ids, so that a test knows them without the tokenizer."""

import functools
import json

import numpy as np
import tokenizers

from rtd_jax.config.settings import DataConfig
from rtd_jax.data.corpus import Corpus
from rtd_jax.data.preparing import prepare
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.storage.folder import Folder

CLS, PAD, SEP, UNK, MASK = range(5)
ROLES = {
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}


@functools.cache
def word_tokenizer(size=1000):
    """The word "17" has the id 17."""
    words = [*ROLES.values(), *map(str, range(5, size))]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend, ROLES, f"{size} numbers")


def write_documents(path, documents):
    lines = (json.dumps({"text": " ".join(map(str, ids))}) + "\n" for ids in documents)
    path.write_text("".join(lines))
    return str(path)


def make_corpus(folder, documents, out=None, size=1000, heldout_share=0.0, **settings):
    folder.mkdir(exist_ok=True)
    source = write_documents(folder / "text.jsonl", documents)
    out = Folder(out or folder / "corpus")
    data = DataConfig(heldout_share=heldout_share, **settings)
    prepare([source], out, word_tokenizer(size), data)
    return Corpus.open(out)


def stored_documents(stream):
    """The documents of a split, by the stored format's description."""
    end = np.iinfo(stream.dtype).max - 1
    values = stream.windows(np.array([0]), len(stream))[0]
    parts = np.split(values, np.flatnonzero(values == end) + 2)[:-1]
    assert all(part[-2:].tolist() == [end, end + 1] for part in parts)
    return [part[:-2].tolist() for part in parts]
