"""What reading tells the user: where a record came from, what was chosen and what was skipped."""

import logging
import shlex
from collections import Counter, defaultdict
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)


class Origin(NamedTuple):
    """A place in a source, counted from 1. Line 0 stands for the whole file."""

    file: str
    line: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.line}" if self.line else self.file


def option(field: str, value: str) -> str:
    """Both spellings of a reading option, since readers do not know which command runs them."""
    value = shlex.quote(value)  # it may be the name of a user's column
    return f"--{field.replace('_', '-')} {value} (in training, --set data.{field}={value})"


class ReadLog:
    """The tally of one pass over some sources."""

    def __init__(self) -> None:
        self._choices: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._skipped: Counter[str] = Counter()
        self._first_skipped: dict[str, Origin] = {}
        self._warnings: dict[str, str] = {}

    def use(self, file: str, **choices: str) -> None:
        """Notes how a file is read, as in `encoding="utf-8"`."""
        self._choices[file].update(choices)

    def skip(self, reason: str, origin: Origin) -> None:
        """Counts something that is left out. The reason names it, as in "empty row"."""
        self._skipped[reason] += 1
        self._first_skipped.setdefault(reason, origin)

    def warn(self, topic: str, message: str) -> None:
        """Notes something that the user should know. The first message on a topic is kept."""
        self._warnings.setdefault(topic, message)

    def summary(self) -> dict[str, Any]:
        """The tally as plain JSON. Under `used`, each choice has its number of files."""
        used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for choices in self._choices.values():
            for setting, choice in choices.items():
                used[setting][choice] += 1
        return {
            "files": len(self._choices),
            "used": {setting: dict(files) for setting, files in used.items()},
            "skipped": {
                reason: {"count": count, "first": str(self._first_skipped[reason])}
                for reason, count in self._skipped.items()
            },
            "warnings": list(self._warnings.values()),
        }

    def report(self) -> None:
        summary = self.summary()
        if files := summary["files"]:
            choices = "; ".join(
                f"{setting.replace('_', ' ')}: {', '.join(used)}"
                for setting, used in summary["used"].items()
            )
            logger.info("Read %s (%s).", "1 file" if files == 1 else f"{files:,} files", choices)
        for reason, skipped in summary["skipped"].items():
            logger.warning(
                "Skipped %d (%s), first at %s.", skipped["count"], reason, skipped["first"]
            )
        for message in summary["warnings"]:
            logger.warning("%s", message)
