"""The demo: a few minutes of pre-training on text that is already on the machine."""

import logging
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rtd_jax.data.python_prose import paragraphs
from rtd_jax.recipes import get_config
from rtd_jax.storage import Folder, Location
from rtd_jax.training.metrics import Line, read_metrics
from rtd_jax.views.trace import Trace
from rtd_jax.workflows.loading import load_model
from rtd_jax.workflows.pretraining import pretrain
from rtd_jax.workflows.tracing import trace

log = logging.getLogger(__name__)

_SENTENCE = "If the file does not exist, the function will raise an exception and return nothing."


class Demo(NamedTuple):
    figures: dict[str, Any]
    metrics: list[Line]
    trace: Trace


def demo(workdir: Location, recipe: str = "demo") -> Demo:
    log.info("Collecting the prose in Python's standard library.")
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "python-prose.txt")
        text.write_text("\n\n".join(paragraphs()), encoding="utf-8")
        figures = pretrain(get_config(recipe), data=text, workdir=workdir)
    return Demo(figures, read_metrics(Folder(workdir)), trace(load_model(workdir), _SENTENCE))
