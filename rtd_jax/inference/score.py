"""Reads texts of any length through windows, and says how plausible they are."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rtd_jax.config.settings import ReadConfig
from rtd_jax.data import reading
from rtd_jax.data.pieces import Piece
from rtd_jax.data.reading.decoding import nfc, places_in
from rtd_jax.errors import UserError
from rtd_jax.inference.forward import Forward
from rtd_jax.inference.groups import in_groups
from rtd_jax.models.stored import StoredModel
from rtd_jax.objectives.electric import noise_odds

T = TypeVar("T")

_LONGEST_WINDOW = 2048  # attention takes memory as its square
_TOKENS_AT_ONCE = 2**17


@dataclass(frozen=True)
class Score:
    text: str
    tokens: list[str]
    offsets: np.ndarray  # [N, 2] where each token starts and ends in the text
    logits: np.ndarray  # [N]; positive means replaced
    score: float | None
    unknown_tokens: int

    @property
    def replaced_probability(self) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -self.logits))

    def to_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "tokens": self.tokens,
            "offsets": self.offsets.tolist(),
            "replaced_probability": self.replaced_probability.tolist(),
            "score": self.score,
            "unknown_tokens": self.unknown_tokens,
        }


def score(stored: StoredModel, texts: Iterable[str], *, piped: bool = False) -> Iterator[Score]:
    """Scores each text. The texts are read as they are needed, so there may be any number.

    The model reads them in NFC, as in training. Offsets point into the texts as given.
    """
    spec, tokenizer = stored.network.spec, stored.tokenizer
    if spec.head != "rtd":
        raise UserError(
            f"{stored.name} cannot score text: it has no head that detects replaced tokens. Use "
            "an RTD discriminator, or train one from this model with: rtd pretrain --init"
        )
    forward = Forward(spec, stored.network.params, stored.dtype)
    for some in in_groups(map(checked_text, texts), piped=piped):
        encoded = tokenizer.encode_with_offsets(list(map(nfc, some)))
        parts: list[list[np.ndarray]] = [[] for _ in some]
        for index, logits in window_outputs(stored, forward, [text.ids for text in encoded]):
            parts[index].append(logits)
        for text, (ids, offsets), stretches in zip(some, encoded, parts, strict=True):
            outputs = np.concatenate(stretches, dtype=np.float64)[1:-1]
            yield _score(stored, text, ids, places_in(text)[offsets], outputs)


def _score(
    stored: StoredModel, text: str, ids: np.ndarray, offsets: np.ndarray, outputs: np.ndarray
) -> Score:
    """The mean log probability that a token is original, or Electric's pseudo-log-likelihood.

    Training never replaces the unknown token, so the model would find it the most plausible of
    all. It counts as a blind guess instead.
    """
    tokenizer, rate = stored.tokenizer, stored.metadata.electric_rate
    blind, unknown = np.log(tokenizer.vocabulary.size), ids == tokenizer.unk_id
    # Electric is held against uniform noise, since an export has no towers.
    logits = outputs - blind + noise_odds(rate) if rate else outputs
    surprise = np.where(unknown, blind, outputs if rate else np.logaddexp(0, logits))
    score = -float(surprise.sum() if rate else surprise.mean()) if len(ids) else None
    tokens = [tokenizer.token(id) for id in ids]
    return Score(text, tokens, offsets, logits, score, int(unknown.sum()))


def read_texts(source: str, config: ReadConfig) -> Iterator[str]:
    """The text of every line or record of a source."""
    log = reading.ReadLog()
    yield from reading.read_texts(source, config, log)
    log.report()


class Window(NamedTuple):
    seen: slice  # of the text's tokens
    kept: slice  # of the window's outputs, which begin with the class token's


def windows(tokens: int, room: int) -> list[Window]:
    """Windows that overlap by half. A token's output comes from the one that centres it best.

    The first window also gives the class token's output, and the last the separator's.
    """
    starts = [*range(0, tokens - room, max(1, room // 2)), max(0, tokens - room)]
    borders = [-1, *((left + right + room) // 2 for left, right in pairwise(starts)), tokens + 1]
    return [
        Window(slice(start, start + room), slice(low - start + 1, high - start + 1))
        for start, (low, high) in zip(starts, pairwise(borders), strict=True)
    ]


def window_outputs(
    stored: StoredModel, forward: Forward, texts: Sequence[np.ndarray]
) -> Iterator[tuple[int, np.ndarray]]:
    """The outputs for each text, a stretch at a time and in order, with the text's index."""
    length = _window_length(stored)
    jobs = (
        (index, Piece(*stored.tokenizer.add_special_tokens(ids[window.seen])), window.kept)
        for index, ids in enumerate(texts)
        for window in windows(len(ids), length - 2)
    )
    for some in chunks(jobs, max(1, _TOKENS_AT_ONCE // length)):
        outputs = forward([piece for _, piece, _ in some])
        for (index, _, kept), output in zip(some, outputs, strict=True):
            yield index, output[kept]


def _window_length(stored: StoredModel) -> int:
    """The length that the model was trained at, if known: it has never seen later positions."""
    return min(
        stored.metadata.sequence_length or _LONGEST_WINDOW, stored.network.spec.max_positions
    )


def chunks(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while chunk := list(islice(items, size)):
        yield chunk


def checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"A text must be a string, but one is {text!r:.80}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"The text {text!r:.80} is not valid Unicode. Give it as UTF-8.") from None
    return text
