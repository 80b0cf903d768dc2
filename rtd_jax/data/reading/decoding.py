"""Turns a file's bytes into text with `\\n` line endings, whatever it was saved in."""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

import chardet
import numpy as np

from rtd_jax.config.settings import ReadConfig
from rtd_jax.data.reading import limits
from rtd_jax.data.reading.compression import byte_blocks, fill
from rtd_jax.data.reading.files import File
from rtd_jax.data.reading.log import Origin, ReadLog, option
from rtd_jax.errors import UserError

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_WINDOWS = ("cp1252", "cp1254")
# With more to choose from, chardet takes short French or Italian texts for Russian.
_ENCODINGS = ("utf-8", "utf-16-le", "utf-16-be", *_MARKED, *_WINDOWS)
_SAMPLE = 2**16  # bytes
_WITHOUT_CONTROLS = bytes.maketrans(b"\x1a\x1b\x1c\x1d\x1e\x1f", b" " * 6)  # which text may have
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19\x1c-\x1f]")
# Those two accept almost any bytes. These are the traces of other encodings read as them:
# UTF-8's accents and quotes, words with no ASCII letter, and symbols or capitals inside a word.
_MISREAD = re.compile(r"Ã[¡-¿]|â€|[À-ÿ]{5}|[A-Za-z][ŠŽŸŒƒ†‡ˆ‰‚„¹³±¶¼¾¿][a-z]|[¡-ÿ]{8}")


def nfc(text: str) -> str:
    """The text with its accents composed."""
    return unicodedata.normalize("NFC", text)


def places_in(given: str) -> np.ndarray:
    """For each place in `nfc(given)`, and for its end, the same place in `given`."""
    if unicodedata.is_normalized("NFC", given):
        return np.arange(len(given) + 1)
    places, start = [], 0
    for stop, following in enumerate([*given[1:], " "], 1):
        composed = nfc(given[start:stop])
        joins = nfc(composed + following) != composed + nfc(following)
        if not joins and not unicodedata.combining(following):
            places += [min(start + index, stop) for index in range(len(composed))]
            start = stop
    return np.array([*places, len(given)])


def is_binary(head: bytes, config: ReadConfig) -> bool:
    text = head.decode(encoding := _encoding(head, config), errors="replace")
    controls = len(_CONTROL.findall(text))
    if encoding.startswith("utf-16-") and not config.encoding:  # token ids look much like it
        return "\0" in text or controls > 0 or not re.search(r"[ \r\n]", text)
    return "\0" in text or controls > 2 + len(text) // 50 or text.startswith(("%PDF-", "{\\rtf"))


def text_blocks(file: File, config: ReadConfig, log: ReadLog) -> Iterator[str]:
    """The text, in blocks that are never empty and may end anywhere."""
    blocks, newlines = byte_blocks(file), io.IncrementalNewlineDecoder(None, translate=True)
    encoding, decoder, line, last = "ascii", codecs.getincrementaldecoder("ascii")(), 1, "\n"
    log.use(file.name, encoding="utf-8")
    for number, block in enumerate(chain(blocks, [b""])):
        # ASCII says nothing about the encoding, so the sample starts where the ASCII ends.
        telling = not block.isascii() or (number == 0 and (config.encoding or b"\0" in block))
        if encoding == "ascii" and telling:
            block = fill(block, blocks, len(block) + _SAMPLE)
            encoding = _encoding(block, config)
            decoder = codecs.getincrementaldecoder(encoding)()
            log.use(file.name, encoding=encoding)
        try:
            text = newlines.decode(decoder.decode(block, not block), not block)
        except UnicodeDecodeError as error:
            before = newlines.decode(error.object[: error.start].decode(encoding, "replace"), True)
            cause = f"the byte 0x{error.object[error.start]:02X}, which is not valid {encoding}"
            raise _refusal(file, line, before, cause) from None
        if "\0" in text:
            raise _refusal(file, line, text.partition("\0")[0], "a zero byte, which no text has")
        if encoding in _WINDOWS and not config.encoding:
            if trace := _MISREAD.search(text):
                cause = f"{trace[0]!r} in {encoding}, and the file is not valid UTF-8 either"
                raise _refusal(file, line, text[: trace.start()], cause)
            if word := re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text):
                log.warn(
                    "encoding",
                    f"{file.name} is not UTF-8, so it was read as {encoding}, which gives "
                    f"{word[0]!r}. If that is wrong, use {option('encoding', 'NAME')}.",
                )
        # Files that were joined each bring their byte-order mark.
        if text := (last + text).replace("\n\ufeff", "\n")[1:]:
            line, last = line + text.count("\n"), text[-1]
            yield text


def first_text(file: File, config: ReadConfig, length: int) -> str:
    """The first `length` characters, for choosing how to read the rest."""
    return fill("", text_blocks(file, config, ReadLog()), length)[:length]


def lines(file: File, config: ReadConfig, log: ReadLog) -> Iterator[str]:
    """Every line, without its ending."""
    unfinished: list[str] = []
    length = count = 0
    for block in text_blocks(file, config, log):
        *whole, rest = block.split("\n")
        if whole:
            whole[0] = "".join([*unfinished, whole[0]])
            unfinished, length, count = [], 0, count + len(whole)
            yield from whole
        unfinished.append(rest)
        length += len(rest)
        if length > limits.MAX_RECORD:
            raise limits.too_long(Origin(file.name, count + 1))
    if length:
        yield "".join(unfinished)


@lru_cache(maxsize=4)
def _detect(sample: bytes) -> str:
    """Text that is UTF-8 for the most part is held to it, so that a bad byte is named."""
    text = sample.decode(errors="replace")
    damaged = 0 < 2 * text.count("\ufffd") < len(text) - len(text.encode("ascii", "ignore"))
    choices = [each for each in _ENCODINGS if not (damaged and each in _WINDOWS)]
    found = chardet.detect(
        sample.translate(_WITHOUT_CONTROLS),
        include_encodings=choices,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    return found["encoding"] or "utf-8"


def _encoding(sample: bytes, config: ReadConfig) -> str:
    """That of a byte-order mark, or else the user's, or else chardet's choice."""
    if (found := _detect(sample)) in _MARKED or config.encoding is None:
        return found.removesuffix("-sig")
    try:
        b"\0\0\0\0".decode(config.encoding, errors="replace")
    except (LookupError, ValueError):
        raise UserError(
            f"There is no text encoding {config.encoding!r}. Give one that Python knows, "
            f"as in {option('encoding', 'cp1252')}."
        ) from None
    name = codecs.lookup(config.encoding).name
    return f"{name}-le" if name in ("utf-16", "utf-32") else name


def _refusal(file: File, line: int, before: str, cause: str) -> UserError:
    origin = Origin(file.name, line + before.count("\n"))
    return UserError(
        f"{origin} has {cause}. If the file is in another encoding, name it with "
        f"{option('encoding', 'NAME')}. If it is damaged or mixes encodings, mend it."
    )
