"""The sizes above which input is refused, so that a broken file cannot fill the memory."""

from rtd_jax.data.reading.log import Origin
from rtd_jax.errors import UserError

MAX_RECORD = 2**27  # characters; SQuAD's training set, which is one JSON value, has under a third
MAX_NESTING = 100
MAX_WHITESPACE = 2**22  # characters in a row


def too_long(origin: Origin) -> UserError:
    return UserError(
        f"{origin}: this record is longer than the limit of {MAX_RECORD:,} characters. "
        "Look for a quote or bracket that is never closed, or split the record."
    )


def too_deep(origin: Origin) -> UserError:
    return UserError(
        f"{origin}: this record is nested deeper than the limit of {MAX_NESTING} levels. "
        "Flatten it."
    )
