"""The demo: a few minutes of pre-training on text that is already on the machine."""

import logging
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rtd_jax.checkpoints.metrics import MetricsLine, read_metrics
from rtd_jax.data.python_prose import paragraphs
from rtd_jax.inference.loading import load_model
from rtd_jax.inference.trace import trace
from rtd_jax.report.trace import Trace
from rtd_jax.runs.pretrain import pretrain
from rtd_jax.storage.folder import Folder, Location

log = logging.getLogger(__name__)

_SENTENCE = "If the file does not exist, the function will raise an exception and return nothing."


class Demo(NamedTuple):
    figures: dict[str, Any]
    metrics: list[MetricsLine]
    trace: Trace


def demo(workdir: Location, recipe: str = "demo") -> Demo:
    log.info("Collecting the prose in Python's standard library.")
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "python-prose.txt")
        text.write_text("\n\n".join(paragraphs()), encoding="utf-8")
        figures = pretrain(recipe, data=text, workdir=workdir)
    return Demo(figures, read_metrics(Folder(workdir)), trace(load_model(workdir), _SENTENCE))
