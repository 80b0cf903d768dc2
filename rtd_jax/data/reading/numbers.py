"""Reads a column of numbers, written with decimal points or with decimal commas."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

from rtd_jax.data.reading.log import Origin
from rtd_jax.errors import UserError

logger = logging.getLogger(__name__)

_MARKS = {"point": (".", ","), "comma": (",", ".")}  # before the decimals; between thousands
_NUMBER = {
    decimal: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}([{thousands}'’\s]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for decimal, (mark, thousands) in _MARKS.items()
}
_SETTLE = "Say which the file uses with --set data.decimal=point or --set data.decimal=comma."


def parse_numbers(cells: Sequence[tuple[Origin, Any]], decimal: str) -> list[float]:
    """The whole column settles its decimal mark, unless `decimal` is "point" or "comma"."""
    marks = list(_MARKS) if decimal == "auto" else [decimal]
    readings = {mark: [_parse(cell, mark) for _, cell in cells] for mark in marks}
    whole = {
        mark: [number for number in numbers if number is not None]
        for mark, numbers in readings.items()
        if None not in numbers
    }
    if not whole:
        raise _refusal(cells, readings)
    if len(whole) == 2:
        for (origin, cell), point, comma in zip(cells, *whole.values(), strict=True):
            if point == comma:
                continue
            doubt = (
                f"{origin}: {cell!r} is {point:g} with decimal points and {comma:g} with commas."
            )
            if any("," in str(other) for _, other in cells):
                raise UserError(f"{doubt} {_SETTLE}")
            # Scores with three decimals are too common to refuse.
            logger.warning("%s It was read as %g. %s", doubt, point, _SETTLE)
            break
    return next(iter(whole.values()))


def _parse(cell: Any, decimal: str) -> float | None:
    if isinstance(cell, str):
        cell = cell.strip().replace("−", "-")
        if not _NUMBER[decimal].fullmatch(cell):
            return None
        mark, thousands = _MARKS[decimal]
        cell = re.sub(rf"[{thousands}'’\s]", "", cell).replace(mark, ".")
    try:
        number = float(cell)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(cell, bool) else None


def _refusal(
    cells: Sequence[tuple[Origin, Any]], readings: dict[str, list[float | None]]
) -> UserError:
    for origin, cell in cells:
        if all(_parse(cell, mark) is None for mark in _MARKS):
            return UserError(
                f"{origin}: {repr(cell)[:40]} is not a number. Write one, or remove the row."
            )
    misfits = ", and ".join(
        f"{origin} has {cell!r}, which is not a number with a decimal {mark}"
        for mark, numbers in readings.items()
        for origin, cell in [cells[numbers.index(None)]]
    )
    return UserError(f"{misfits}. Use one mark throughout, the one that data.decimal names.")
