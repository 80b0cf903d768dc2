"""A scored text, with the tokens that look replaced in colour."""

from itertools import groupby

import numpy as np
from rich.text import Text

from rtd_jax.report.terminal import plain, shade

_NAMED = 5  # suspects that are also named in words, for output that has no colour


def show_score(
    text: str, offsets: np.ndarray, probabilities: np.ndarray, score: float | None
) -> Text:
    """`offsets`, [N, 2], and `probabilities`, [N], have a row for each token."""
    # Byte-level tokens can share a character. It takes the colour of the most suspect.
    suspicion = np.zeros(len(text))
    for (start, end), probability in zip(offsets, probabilities, strict=True):
        suspicion[start:end] = np.maximum(suspicion[start:end], probability)

    shown = Text()
    for probability, run in groupby(zip(text, suspicion, strict=True), key=lambda pair: pair[1]):
        shown.append(plain("".join(character for character, _ in run)), shade(probability))

    verdict = "no tokens to score" if score is None else f"score {score:.3f}"
    suspects = [
        f"{plain(text[slice(*offsets[index])].strip())} ({probabilities[index]:.2f})"
        for index in np.argsort(-probabilities, kind="stable")[:_NAMED]
        if probabilities[index] > 0.5
    ]
    if suspects:
        verdict += f"; most likely replaced: {', '.join(suspects)}"
    return shown.append(f"\n  {verdict}", "dim")
