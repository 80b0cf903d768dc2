"""A few held-out sentences as the discriminator judged them, kept in a workdir for its report."""

import logging
from itertools import pairwise

import numpy as np

from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError, reading_stored
from rtd_jax.report.run_view import Token, finite
from rtd_jax.storage.folder import Folder

log = logging.getLogger(__name__)

FORMAT = 1
_NAME = "sentences.json"
_MOST_TOKENS = 64


def keep_sentences(
    folder: Folder,
    tokenizer: Tokenizer,
    originals: np.ndarray,
    segments: np.ndarray,
    shown: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Keeps the start of each row's longest piece. All arrays are [B, T]."""
    probabilities = (1 + np.tanh(logits.astype(float) / 2)) / 2  # a sigmoid that cannot overflow
    sentences = []
    for row, pieces in enumerate(segments):
        longest = 1 + np.bincount(pieces, minlength=2)[1:].argmax()
        text = np.flatnonzero(pieces == longest)[1:-1][:_MOST_TOKENS]
        arrays = (array[row, text] for array in (originals, shown, probabilities))
        if tokens := spell(tokenizer, *arrays):
            sentences.append([token._asdict() for token in tokens])
    try:
        folder.write_json(_NAME, {"rtd_jax_sentences": FORMAT, "sentences": sentences})
    except Exception as error:  # each object store has its own kinds, and none is worth a run
        log.warning(f"Could not write {folder}/{_NAME}: {error}")


def read_sentences(folder: Folder) -> list[list[Token]]:
    if not folder.has(_NAME):
        return []
    fields = folder.read_json(_NAME)
    with reading_stored(f"{folder}/{_NAME}"):
        if fields["rtd_jax_sentences"] > FORMAT:
            raise UserError(f"{folder}/{_NAME} was written by a newer rtd_jax. Upgrade to read it.")
        return [[_token(**token) for token in sentence] for sentence in fields["sentences"]]


def spell(
    tokenizer: Tokenizer, originals: np.ndarray, shown: np.ndarray, probabilities: np.ndarray
) -> list[Token]:
    """Tokens as text. Those that share a character are joined, with the highest probability."""
    decode = tokenizer.decode

    def apart(ids: np.ndarray, start: int, cut: int) -> bool:
        return decode(ids[start:cut]) + decode(ids[cut : cut + 1]) == decode(ids[start : cut + 1])

    cuts = [0]
    for cut in range(1, len(shown) + 1):
        if apart(shown, cuts[-1], cut) and apart(originals, cuts[-1], cut):
            cuts.append(cut)
    return [
        Token(
            decode(shown[span]),
            finite(round(float(probabilities[span].max()), 3)),
            decode(originals[span]) if np.any(shown[span] != originals[span]) else None,
        )
        for span in (slice(*ends) for ends in pairwise(cuts))
    ]


def _token(text: object, probability: object, original: object) -> Token:
    return Token(str(text), finite(probability), None if original is None else str(original))
