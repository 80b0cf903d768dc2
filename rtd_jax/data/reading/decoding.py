"""Turns a file's bytes into text with `\\n` line endings, whatever it was saved in."""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator

from rtd_jax.config import ReadConfig
from rtd_jax.data.reading import limits
from rtd_jax.data.reading.compression import byte_blocks, first_bytes
from rtd_jax.data.reading.files import File
from rtd_jax.data.reading.log import Origin, ReadLog, option
from rtd_jax.errors import UserError

_MARKS = {  # UTF-32's mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19\x1c-\x1f]")
# Windows-1252 accepts almost any bytes. These are the traces of other encodings read as it:
# UTF-8's accents and quotes, words with no ASCII letter, and symbols or capitals inside a word.
_NOT_WESTERN = re.compile(r"Ã[¡-¿]|â€|[À-ÿ]{5}|[A-Za-z][ŠŽŸŒƒ†‡ˆ‰‚„¹³±¶¼¾¿][a-z]|[¡-ÿ]{8}")


def nfc(text: str) -> str:
    """The text with its accents composed."""
    return unicodedata.normalize("NFC", text)


def is_binary(head: bytes, config: ReadConfig) -> bool:
    text = head.decode(_declared_encoding(head, config) or "utf-8", errors="replace")
    controls = len(_CONTROL.findall(text))
    return "\0" in text or controls > 2 + len(text) // 50 or text.startswith(("%PDF-", "{\\rtf"))


def text_blocks(file: File, config: ReadConfig, log: ReadLog) -> Iterator[str]:
    """The text, in blocks that are never empty and may end anywhere."""
    decoder = _Decoder(file, _declared_encoding(first_bytes(file), config), log)
    for block in byte_blocks(file):
        if text := decoder.decode(block):
            yield text
    if text := decoder.decode(b"", final=True):
        yield text


def first_text(file: File, config: ReadConfig, length: int) -> str:
    """The first `length` characters, for choosing how to read the rest."""
    head = ""
    for block in text_blocks(file, config, ReadLog()):
        head += block
        if len(head) >= length:
            break
    return head[:length]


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


def _declared_encoding(head: bytes, config: ReadConfig) -> str | None:
    """The encoding that a byte-order mark, the user or UTF-16's zero bytes settle, if any does."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if config.encoding is not None:
        try:
            b"\0\0\0\0".decode(config.encoding, errors="replace")
        except (LookupError, ValueError):
            raise UserError(
                f"There is no text encoding {config.encoding!r}. Give one that Python knows, "
                f"as in {option('encoding', 'cp1252')}."
            ) from None
        name = codecs.lookup(config.encoding).name
        return f"{name}-le" if name in ("utf-16", "utf-32") else name
    even, odd = head[::2].count(0), head[1::2].count(0)
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    if max(even, odd) > 10 * min(even, odd):
        text = head.decode(encoding, errors="ignore")
        if re.search(r"[ \r\n]", text) and not _CONTROL.search(text):
            return encoding
    return None


class _Decoder:
    """Decodes one file. With no encoding given, its first byte beyond ASCII settles the choice."""

    def __init__(self, file: File, encoding: str | None, log: ReadLog) -> None:
        self._file, self._log = file, log
        self._undecided = encoding is None
        self._guessed_western = False
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._line = 1
        self._starts_line = True
        self._use(encoding or "utf-8")

    def _use(self, encoding: str) -> None:
        self._encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._log.use(self._file.name, encoding=encoding)

    def decode(self, block: bytes, final: bool = False) -> str:
        text = self._newlines.decode(self._characters(block, final), final)
        if "\0" in text:
            raise self._refusal(text[: text.index("\0")], "a zero byte, which no text has")
        if self._guessed_western:
            self._check_western(text)
        if "\ufeff" in text:  # files that were joined each bring their mark
            text = text.replace("\n\ufeff", "\n")
            text = text.removeprefix("\ufeff") if self._starts_line else text
        if text:
            self._starts_line = text.endswith("\n")
            self._line += text.count("\n")
            self._undecided = self._undecided and text.isascii()
        return text

    def _characters(self, block: bytes, final: bool) -> str:
        try:
            return self._decoder.decode(block, final)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(self._encoding, errors="replace")
            # A few pairs, such as ß and a closing quote, are valid UTF-8 by chance.
            if self._undecided and len(before) - len(before.encode("ascii", "ignore")) <= 1:
                self._undecided, self._guessed_western = False, True
                self._use("cp1252")
                return self._characters(error.object, final)
            expected = "UTF-8 or Windows-1252" if self._guessed_western else self._encoding
            cause = f"the byte 0x{error.object[error.start]:02X}, which is not valid {expected}"
            raise self._refusal(self._newlines.decode(before, True), cause) from None

    def _check_western(self, text: str) -> None:
        if trace := _NOT_WESTERN.search(text):
            cause = f"bytes that are not UTF-8, and give {trace[0]!r} in Windows-1252"
            raise self._refusal(text[: trace.start()], cause)
        if word := re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text):
            self._log.warn(
                "encoding",
                f"{self._file.name} is not UTF-8, so it was read as Windows-1252, which gives "
                f"{word[0]!r}. If that is wrong, use {option('encoding', 'NAME')}.",
            )

    def _refusal(self, before: str, cause: str) -> UserError:
        origin = Origin(self._file.name, self._line + before.count("\n"))
        return UserError(
            f"{origin} has {cause}. If the file is in another encoding, name it with "
            f"{option('encoding', 'NAME')}. If it is damaged or mixes encodings, mend that line."
        )
