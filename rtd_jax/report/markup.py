"""HTML in which every string is text, unless `tag` made it."""

import html

from rtd_jax.report.terminal import plain


class Html(str):
    """Markup. Joining or formatting it gives a plain string again, which would be escaped."""


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """An element. `name` may carry classes, as in "p.note", and `_` in a keyword stands for `-`."""
    name, *classes = name.split(".")
    if classes:
        attributes = {"class": " ".join(classes)} | attributes
    spelt = "".join(
        f' {key.replace("_", "-")}="{_escaped(str(value))}"' for key, value in attributes.items()
    )
    inside = "".join(child if isinstance(child, Html) else _escaped(child) for child in children)
    return Html(f"<{name}{spelt}>{inside}</{name}>")


def run_colour(index: int) -> str:
    """A style that colours all within it. Steps of the golden angle keep many runs apart."""
    return f"--hue:{(258 + 137.5 * index) % 360:.0f}"


def run_label(name: str, index: int) -> Html:
    return tag("b.name", tag("bdi", name), style=run_colour(index))


def _escaped(text: str) -> str:
    return html.escape(plain(text))
