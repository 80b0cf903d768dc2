"""Scores a tagger on split words, on raw text, and on raw text through transformers' pipeline.

    python benchmarks/entities.py MODEL FILE

FILE has a word and its BIO tag on each line. The raw text is its words joined as people type them,
with no space before a comma, inside brackets or around a hyphen.
"""

import argparse
import tempfile
from pathlib import Path

from seqeval.metrics.sequence_labeling import get_entities
from transformers import pipeline

import rtd_jax

NO_SPACE_BEFORE, NO_SPACE_AFTER = set(".,;:!?%)]-/"), set("([-/")


def rejoined(sentence: str) -> tuple[str, set[tuple[str, int, int]]]:
    """The text, and each entity's type, start and end in it."""
    rows, text, spans = [line.split() for line in sentence.split("\n")], "", []
    for word, *_ in rows:
        text += " " * bool(text and word not in NO_SPACE_BEFORE and text[-1] not in NO_SPACE_AFTER)
        spans.append((len(text), len(text) + len(word)))
        text += word
    tags = [row[-1] for row in rows]
    return text, {(kind, spans[a][0], spans[b][1]) for kind, a, b in get_entities(tags)}


def f1(expected: list[set], found: list[set]) -> float:
    hits = sum(len(a & b) for a, b in zip(expected, found, strict=True))
    return 2 * hits / sum(map(len, expected + found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    sentences = arguments.file.read_text(encoding="utf-8").strip().split("\n\n")
    texts, truth = map(list, zip(*map(rejoined, sentences), strict=True))
    model = rtd_jax.load(arguments.model)
    ours = [
        {(x["type"], x["start"], x["end"]) for x in y["entities"]} for y in model.predict(texts)
    ]
    with tempfile.TemporaryDirectory() as out:
        model.export(out)
        tagged = pipeline("token-classification", out, aggregation_strategy="first")(texts)
    theirs = [{(x["entity_group"], x["start"], x["end"]) for x in y} for y in tagged]
    print(
        f"F1 on split words {model.evaluate(arguments.file)['f1']:.4f}, on raw text "
        f"{f1(truth, ours):.4f}, by the pipeline {f1(truth, theirs):.4f}, and between those two "
        f"{f1(ours, theirs):.4f}."
    )


if __name__ == "__main__":
    main()
