"""Parts a stream of inputs into groups, which are large enough to be fast and fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from queue import Empty, Queue
from threading import Thread
from typing import Any, TypeVar

from rtd_jax.errors import UserError

T = TypeVar("T")

_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 2**18
_PATIENCE = 0.1  # seconds
_PAUSE, _END = object(), object()


def in_groups(
    items: Iterable[T], characters: Callable[[Any], int] = len, *, piped: bool = False
) -> Iterator[list[T]]:
    """If the items are `piped`, a pause also ends a group: their writer may await the results.

    So does a fault in the input, which is then raised.
    """
    some: list[T] = []
    size = 0
    try:
        for item in _with_pauses(items) if piped else items:
            if item is not _PAUSE:
                some.append(item)
                size += characters(item)
            full = len(some) == _TEXTS_AT_ONCE or size >= _CHARACTERS_AT_ONCE
            if full or (some and item is _PAUSE):
                yield some
                some, size = [], 0
    except UserError:
        if some:
            yield some
        raise
    if some:
        yield some


def _with_pauses(items: Iterable[Any]) -> Iterator[Any]:
    """The items, with a mark after each that the next does not soon follow."""
    arrived: Queue[Any] = Queue(16)

    def read() -> None:
        try:
            for item in items:
                arrived.put(item)
            arrived.put(_END)
        except Exception as error:
            arrived.put(error)

    Thread(target=read, daemon=True).start()  # an open pipe must not keep the program from ending
    item = arrived.get()
    while item is not _END:
        if isinstance(item, Exception):
            raise item
        yield item
        try:
            item = arrived.get(timeout=_PATIENCE)
        except Empty:
            yield _PAUSE
            item = arrived.get()
