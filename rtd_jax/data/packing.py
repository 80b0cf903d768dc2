"""Cuts a stream of documents into full rows, with no index and no token dropped."""

import numpy as np

from rtd_jax.data.batch import Batch, Vocabulary
from rtd_jax.data.corpus import REMEDY, Stream, sentinels
from rtd_jax.errors import UserError


class Rows:
    """Row i is the stream's i-th window of `length - 2` values, between class and separator.

    The two sentinels between documents keep the place of a separator and a class token, so where
    a row starts is known without reading the rows before it.
    """

    def __init__(self, stream: Stream, length: int, vocabulary: Vocabulary) -> None:
        self.stream = stream
        self.length = length
        self.vocabulary = vocabulary

    def __len__(self) -> int:
        values = max(len(self.stream) - 2, 0)  # the last document's sentinels need no row
        return -(-values // (self.length - 2))

    def take(self, indices: np.ndarray) -> Batch:
        """These rows. An index past the last row gives a row of padding."""
        width, vocabulary = self.length - 2, self.vocabulary
        end, begin = sentinels(self.stream.dtype)
        windows = self.stream.windows(np.asarray(indices, np.int64) * width, width)
        if np.any((windows >= vocabulary.size) & (windows < end)):
            raise UserError(f"{self.stream.folder} holds ids that its tokenizer lacks. {REMEDY}")
        sizes = _trim(windows, is_token=windows < end)

        tokens = np.full((len(windows), self.length), vocabulary.cls_id, np.int32)
        inside = tokens[:, 1:-1]
        inside[:] = windows
        inside[windows == end] = vocabulary.sep_id
        inside[windows == begin] = vocabulary.cls_id
        tokens[np.arange(len(tokens)), sizes + 1] = vocabulary.sep_id

        opens_piece = np.zeros_like(tokens)
        opens_piece[:, 0] = 1
        opens_piece[:, 1:-1] = windows == begin
        segments = opens_piece.cumsum(axis=1, dtype=np.int32)

        is_padding = np.arange(self.length) >= np.where(sizes > 0, sizes + 2, 0)[:, None]
        tokens[is_padding] = vocabulary.pad_id
        segments[is_padding] = 0
        return Batch(tokens, segments, types=np.zeros_like(tokens))


def _trim(windows: np.ndarray, is_token: np.ndarray) -> np.ndarray:
    """Drops sentinels at the edges, where they would make empty pieces. Returns the sizes left."""
    first = is_token.argmax(axis=1)
    stop = windows.shape[1] - is_token[:, ::-1].argmax(axis=1)
    for skipped in (1, 2):
        rows = first == skipped
        windows[rows, :-skipped] = windows[rows, skipped:]
        windows[rows, -skipped:] = 0  # or a sentinel left behind would open a piece
    return np.where(is_token.any(axis=1), stop - first, 0)
