"""The nine GLUE tasks: the layout of their files, and their submission format."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from rtd_jax.tasks.examples import Example, Prediction


class Glue(NamedTuple):
    title: str
    texts: tuple[str, ...]  # the columns of the original files
    label: str = "label"
    labels: tuple[str, ...] = ("0", "1")  # none for a regression
    other_labels: tuple[str, ...] = ("0", "1")  # as TFDS names them, or Hugging Face numbers them


_SENTENCES = ("sentence1", "sentence2")
_ENTAILMENT = ("entailment", "not_entailment")
COLA_COLUMNS = ("source", "label", "mark", "sentence")  # its labelled files have no header
# Where the ELECTRA paper's settings for a task differ from its usual ones.
GLUE_SETTINGS: dict[str, dict[str, Any]] = {
    "mrpc": {"data.swap_pairs": True},
    "stsb": {"data.swap_pairs": True, "train.epochs": 10},
    "rte": {"train.epochs": 10},
}

GLUE = {
    "cola": Glue("CoLA", ("sentence",), other_labels=("unacceptable", "acceptable")),
    "sst2": Glue("SST-2", ("sentence",), other_labels=("negative", "positive")),
    "mrpc": Glue(
        "MRPC",
        ("#1 String", "#2 String"),
        "Quality",
        other_labels=("not_equivalent", "equivalent"),
    ),
    "stsb": Glue("STS-B", _SENTENCES, "score", (), ()),
    "qqp": Glue(
        "QQP",
        ("question1", "question2"),
        "is_duplicate",
        other_labels=("not_duplicate", "duplicate"),
    ),
    "mnli": Glue(
        "MNLI",
        _SENTENCES,
        "gold_label",
        ("entailment", "neutral", "contradiction"),
        ("0", "1", "2"),
    ),
    "qnli": Glue("QNLI", ("question", "sentence"), labels=_ENTAILMENT),
    "rte": Glue("RTE", _SENTENCES, labels=_ENTAILMENT),
    "wnli": Glue("WNLI", _SENTENCES, other_labels=("not_entailment", "entailment")),
}


def submission_name(task: str, source: str) -> str:
    """The name under which GLUE's server expects the predictions for this test file."""
    name = PurePosixPath(source.lower()).name
    if task != "mnli":
        return f"{GLUE[task].title}.tsv"
    if "diagnostic" in name or name.partition(":")[0] == "ax":
        return "AX.tsv"
    return "MNLI-mm.tsv" if "mismatched" in name else "MNLI-m.tsv"


def submission(examples: Sequence[Example], predictions: Sequence[Prediction]) -> str:
    """Only numbers and GLUE's own labels are written, so no cell can be taken for a formula."""
    ids = [example.id or "" for example in examples]
    # TFDS shuffles examples, and keeps their places as ids.
    indices = map(int, ids) if all(id.isdecimal() for id in ids) else range(len(ids))
    cells = (
        each["label"] if "label" in each else f"{min(max(each['value'], 0), 5):.3f}"
        for each in predictions
    )
    rows = [("index", "prediction"), *sorted(zip(indices, cells, strict=True))]
    return "".join(f"{index}\t{cell}\n" for index, cell in rows)
