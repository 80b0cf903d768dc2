"""Makes pairs of texts out of the pieces of packed rows, for the same-document loss."""

import numpy as np

from rtd_jax.data.batch import Batch, Vocabulary
from rtd_jax.data.pieces import IGNORED

_FEWEST_WORDS = 9  # a shorter piece stays one text


def paired(batch: Batch, donors: Batch, lots: np.ndarray, vocabulary: Vocabulary) -> Batch:
    """Turns each piece into `[CLS] A [SEP] B [SEP]`, with B in the second token type.

    The new separator takes the place of one token in the piece's middle half. Half the time, B is
    then overwritten with text from the same row of `donors`. A quarter of the time it echoes A from
    a random place on, which keeps a model good at finding a word of one text in the other.

    The target, at the class token, is 1 unless B is a donor's. `lots`, [B, T], are random numbers,
    of which a piece uses its first.
    """
    segments, index = batch.segments, np.arange(batch.segments.shape[1])
    opens = np.diff(segments, axis=1, prepend=-1) != 0
    closes = np.diff(segments, axis=1, append=-1) != 0
    first = np.maximum.accumulate(np.where(opens, index, 0), axis=1)
    last = np.minimum.accumulate(np.where(closes, index, len(index))[:, ::-1], axis=1)[:, ::-1]
    words, lots = last - first - 1, np.take_along_axis(lots, first, axis=1)
    is_pair = (segments > 0) & (words >= _FEWEST_WORDS)
    cut = first + 1 + words // 4 + lots // 4 % np.maximum(words // 2, 1)
    in_second = is_pair & (index > cut)

    is_text = (donors.segments > 0) & ~np.isin(donors.tokens, vocabulary.special_ids)
    spare = is_text.sum(axis=1, keepdims=True)
    texts = np.take_along_axis(donors.tokens, np.argsort(~is_text, axis=1, kind="stable"), axis=1)
    foreign = np.take_along_axis(texts, (index - cut - 1) % np.maximum(spare, 1), axis=1)
    again = first + 1 + (index + lots // 2**20) % np.maximum(cut - first - 1, 1)
    echo = np.take_along_axis(batch.tokens, np.minimum(again, len(index) - 1), axis=1)

    is_foreign = (lots % 2 == 1) & (spare > 0)
    second = np.select([is_foreign, lots % 4 == 2], [foreign, echo], batch.tokens)
    tokens = np.where(in_second & ~closes, second, batch.tokens)
    tokens[is_pair & (index == cut)] = vocabulary.sep_id
    targets = np.where(is_pair & opens, ~is_foreign, np.int32(IGNORED))
    return Batch(tokens, segments, in_second.astype(np.int32), targets)
