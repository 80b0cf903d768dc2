"""The report: one HTML page on one run or several, with no script and nothing to fetch."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from statistics import median
from typing import Any

from rtd_jax.report.charts import FIGURES, charts
from rtd_jax.report.markup import Html, run_label, tag
from rtd_jax.report.mistakes import mistakes
from rtd_jax.report.run_view import RunView, Token, finite
from rtd_jax.report.terminal import decimals

# How a report is known for one of ours, so it must stay the same from version to version.
OPENING = "<!DOCTYPE html><!-- rtd_jax report -->"
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_HEADLINES = 4  # held-out figures in a run's summary, the first that it has among FIGURES


def page(runs: Sequence[RunView], cautions: Sequence[str] = ()) -> str:
    """`cautions` are warnings about the runs taken together."""
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    style = Html(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"{title} · rtd_jax"), tag("style", style))
    body = tag(
        "body",
        tag("header", tag("h1", title), tag("p.note", "rtd_jax report")),
        tag("section.card", *(_summary(run, index) for index, run in enumerate(runs))),
        _warnings(runs, cautions),
        charts(runs),
        _sentences(runs),
        mistakes(runs),
        _settings(runs),
    )
    return f"{OPENING}\n{tag('html', head, body, lang='en')}\n"


def _summary(run: RunView, index: int) -> Html:
    heldout = [line for line in run.lines if line.get("split") == "heldout"]
    latest = next(
        (x for x in heldout if x["step"] == run.best_step), heldout[-1] if heldout else {}
    )
    notes = {
        "discriminator_loss": f"constant guess {_spelt(latest.get('constant_guess_loss'))}",
        "random_swap_auc": "chance 0.5",
        "discriminator_auc": "chance 0.5",
    }
    tiles = [
        _tile(FIGURES[name].title, _spelt(latest[name]), notes.get(name, ""))
        for name in [name for name in FIGURES if name in latest][:_HEADLINES]
    ]
    if speeds := [speed for _, speed in run.curve("train", "tokens_per_second") if speed]:
        tiles.append(_tile("Tokens a second", f"{median(speeds):,.0f}", "median in training"))

    state = tag("span.state", "finished") if run.finished else tag("span.state.open", "unfinished")
    when = f"held out at step {latest['step']:,}" if latest else "not evaluated yet"
    when += ", the best" * (run.best_step is not None)
    about = tag("p.note", " · ".join([*run.facts, when]))
    heading = tag("header", run_label(run.name, index), state, about)
    return tag("div.summary", heading, tag("dl", *tiles))


def _tile(title: str, value: str, note: str) -> Html:
    return tag("div", tag("dt", title), tag("dd.value", value), tag("dd.note", note))


def _warnings(runs: Sequence[RunView], cautions: Sequence[str]) -> str:
    items = [tag("li", caution) for caution in cautions]
    for index, run in enumerate(runs):
        owner = [run_label(run.name, index), " "] if len(runs) > 1 else []
        items += [tag("li", *owner, warning) for warning in run.warnings]
    return tag("section.warnings", tag("h2", "Warnings"), tag("ul", *items)) if items else ""


def _sentences(runs: Sequence[RunView]) -> str:
    cards = [
        tag(
            "div.card.sentences",
            run_label(run.name, index) if len(runs) > 1 else "",
            *(tag("p", *map(_token, sentence), dir="auto") for sentence in run.sentences),
        )
        for index, run in enumerate(runs)
        if run.sentences
    ]
    key = tag(
        "p.note",
        tag("span", "looks original ", tag("i.ramp"), " looks replaced"),
        tag("span", _replaced(tag("span.token", "truly replaced"), "original")),
    )
    heading = tag("header", tag("h2", "Held-out text at the latest evaluation"), key)
    return tag("section", heading, *cards) if cards else ""


def _token(token: Token) -> Html:
    text = token.text.removeprefix(" ") or " "
    shade = f"--p:{token.probability or 0:.2f}"
    shown = tag("span.token", text, style=shade, title=f"P(replaced) {_spelt(token.probability)}")
    marked = shown if token.original is None else _replaced(shown, token.original.strip())
    return tag("span", token.text.removesuffix(text), marked)


def _replaced(shown: Html, original: str) -> Html:
    return tag("ruby", tag("ins", shown), tag("rt", original))


def _settings(runs: Sequence[RunView]) -> Html:
    names: list[str] = [run_label(run.name, index) for index, run in enumerate(runs)]
    columns = [run.settings for run in runs]
    keys = list(dict.fromkeys(key for column in columns for key in column))
    everything = tag("details", tag("summary", "All settings"), _table(names, columns, keys))
    title = "Settings that differ"
    if len(runs) == 1:
        title, keys = f"{title} from the defaults", [key for key in keys if key in runs[0].defaults]
        names, columns = [*names, "default"], [*columns, runs[0].defaults]
    differing = [key for key in keys if len({_setting(column, key) for column in columns}) > 1]
    table = _table(names, columns, differing) if differing else tag("p.note", "None.")
    return tag("section", tag("h2", title), tag("div.card.settings", table, everything))


def _table(names: Sequence[str], columns: Sequence[Mapping[str, Any]], keys: list[str]) -> Html:
    head = tag("tr", *(tag("th", name) for name in ("Setting", *names)))
    rows = [
        tag("tr", tag("td", key), *(tag("td", _setting(column, key)) for column in columns))
        for key in keys
    ]
    return tag("table", tag("thead", head), tag("tbody", *rows))


def _setting(settings: Mapping[str, Any], key: str) -> str:
    if key not in settings:
        return "–"
    value = settings[key]
    if isinstance(value, str) and value.strip():
        return value
    return json.dumps(value, ensure_ascii=False)


def _spelt(value: Any) -> str:
    if (number := finite(value)) is None:
        return "–"
    return decimals(number, 3) if abs(number) < 1000 else f"{number:.4g}"
