"""Memory does not grow with the input or with tokens × labels, and results do not await its end."""

import gc
import io
import json
import os
import sys
import threading
import tracemalloc
from contextlib import redirect_stdout

import jax
import numpy as np
import pytest
from hub_models import random_params, reference, save
from runs import PATIENCE
from small_steps import small_spec
from task_files import bare_task, write

import rtd_jax
from rtd_jax.cli import main
from rtd_jax.data.pieces import Piece, lay_out
from rtd_jax.data.reading import Origin
from rtd_jax.inference import groups
from rtd_jax.inference.forward import Forward
from rtd_jax.models.catalog import FAMILIES
from rtd_jax.models.modernbert import ModernBert
from rtd_jax.models.network import Network
from rtd_jax.tasks.examples import Example

LABELS = 2000
TEXT = "the chef cooked the meal . " * 3
KINDS = {
    "labels": "BertForSequenceClassification",
    "class": "BertForSequenceClassification",
    "tags": "BertForTokenClassification",
    "qa": "BertForQuestionAnswering",
    "rtd": "ElectraForPreTraining",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    many = {"num_labels": LABELS, "problem_type": "multi_label_classification"}
    for name, kind in KINDS.items():
        model = reference(kind, num_hidden_layers=1, **many if name == "labels" else {})
        if name == "labels":
            model.classifier.bias.data -= 4  # a text has few of them
        save(model, folder / name)
    return folder


@pytest.mark.parametrize(
    "spec",
    [small_spec(FAMILIES["electra"]), small_spec(ModernBert, pooling="mean")],
    ids=["first token", "mean"],
)
def test_the_results_for_pieces_are_those_at_their_first_tokens_with_the_same_dropout(spec):
    spec = spec.with_head("sequence_classification", ("a", "b", "c")).with_dropout(0.3, 0)
    params, random = random_params(spec), np.random.default_rng(0)
    pieces = [Piece(random.integers(0, 50, n), np.zeros(n, int)) for n in (3, 5, 4, 9)]
    batch = lay_out([pieces[:3], pieces[3:]], (2, 14))

    @jax.jit
    def both(key):
        network = Network(spec).bind({"params": params})
        return network(*batch[:3], key), network.of_pieces(batch, 3, key), network(*batch[:3])

    every, few, plain = map(np.asarray, both(jax.random.key(0)))
    rows, starts = [0, 0, 0, 1], [0, 3, 8, 0]
    np.testing.assert_allclose(few[rows, [0, 1, 2, 0]], every[rows, starts], atol=1e-5)
    found = Forward(spec, params, per_piece=True)(pieces)
    np.testing.assert_allclose(np.concatenate(found), plain[rows, starts], atol=1e-5)


def test_a_training_step_has_no_array_of_tokens_by_labels():
    head = bare_task("multilabel", 40, labels=[str(n) for n in range(LABELS)]).head
    cases = head.encode([Example(Origin("", 0), ("the film " * 15,), ("7",))] * 8)
    spec = head.on(small_spec(max_positions=64))
    batches = head.batches([cases], 8, 64)
    batch, objective = batches.batch(0, 0, batches.rows), head.objective(Network(spec), batches)
    assert batch.targets.size == 8 * LABELS

    def loss(params):
        return objective(params, batch, None, objective.count(batch, None), None).loss

    step = jax.jit(jax.grad(loss)).lower(random_params(spec)).compile()
    assert step.memory_analysis().temp_size_in_bytes < batch.tokens.size * LABELS * 4


class Gauge(io.TextIOBase):
    """Standard output, which notes what Python and NumPy still hold at the last result."""

    def __init__(self, results):
        self.to_come, self.held = results, 0

    def write(self, text):
        self.to_come -= text.count("\n")
        if not self.to_come:
            gc.collect()
            self.held = tracemalloc.get_traced_memory()[0]


def memory_of(command, file, lines, traced):
    """The bytes held at the last result, and at the peak."""
    gc.collect()
    if traced:
        tracemalloc.start()
    try:
        with redirect_stdout(Gauge(lines)) as gauge:
            assert main([*map(str, command), file, "--json"]) == 0
        return np.array([gauge.held, tracemalloc.get_traced_memory()[1]])
    finally:
        tracemalloc.stop()


def bytes_for_each(line, file, count, *command):
    """How much those two rise with each further line. A first run compiles."""
    found = []
    for lines, traced in [(count, False), (count, True), (2 * count, True)]:
        file.write_text(f"{line:300}\n" * lines)
        found.append(memory_of(command, str(file), lines, traced))
    return (found[2] - found[1]) / count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "model", "record"),
    [
        ("predict", "labels", None),
        ("predict", "class", {"text": TEXT}),
        ("predict", "tags", {"text": TEXT}),
        ("predict", "tags", {"tokens": TEXT.split()}),
        ("predict", "qa", {"question": "the chef", "context": TEXT}),
        ("score", "rtd", None),
    ],
)
def test_memory_is_flat_in_the_number_of_inputs(
    command, model, record, models, tmp_path, monkeypatch
):
    monkeypatch.setattr(groups, "_TEXTS_AT_ONCE", 16)
    monkeypatch.setattr("rtd_jax.data.reading.files.BLOCK", 4096)
    line, count = (json.dumps(record), 128) if record else (TEXT, 64)  # beyond a table's glimpse
    held, _ = bytes_for_each(line, tmp_path / "input", count, command, models / model, "--input")
    assert held < 150  # keeping each input, and nothing else, takes over 300


@pytest.mark.slow
def test_evaluating_keeps_little_more_than_a_logit_and_a_target_for_each_label(models, tmp_path):
    line = json.dumps({"text": TEXT, "labels": ["LABEL_7"]})
    _, peak = bytes_for_each(line, tmp_path / "input", 64, "evaluate", models / "labels", "--data")
    assert peak < 12 * LABELS


class Output(io.StringIO):
    def __init__(self):
        super().__init__()
        self.lines = threading.Semaphore(0)

    def write(self, text):
        for _ in range(text.count("\n")):
            self.lines.release()
        return super().write(text)


@pytest.mark.parametrize(
    ("command", "model", "line", "first"),
    [
        ("predict", "class", TEXT, 1),
        ("predict", "class", json.dumps({"text": TEXT}), 100),  # which give the columns
        ("score", "rtd", TEXT, 1),
    ],
    ids=["lines", "records", "score"],
)
def test_a_pipes_writer_can_wait_for_results(command, model, line, first, models, monkeypatch):
    reader, writer = os.pipe()
    output, answered = Output(), []

    def converse():
        with os.fdopen(writer, "w") as pipe:
            for count in (first, 1, 3):
                print(*[line] * count, sep="\n", file=pipe, flush=True)
                answered.append(all(output.lines.acquire(timeout=PATIENCE) for _ in range(count)))

    threading.Thread(target=converse, daemon=True).start()
    with os.fdopen(reader) as pipe, redirect_stdout(output):
        monkeypatch.setattr(sys, "stdin", pipe)
        assert main([command, str(models / model), "--input", "-", "--json"]) == 0
    assert answered == [True] * 3
    assert len(output.getvalue().splitlines()) == first + 4


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ('{"text": oops}', "line 1101 is not valid JSON"),
        ('{"text": ["a"]}', "line 1101: 'text' is ['a']"),
        ('{"text": "a", "pair": "the meal"}', "line 1101 has a text in 'pair'"),
        ('{"text": "a", "note": "the chef cooked it"}', "line 1101: 'note' would be passed over"),
    ],
)
def test_a_late_fault_is_named_after_the_results_so_far(
    fault, message, piped, models, rtd, tmp_path, monkeypatch
):
    content = '{"text": "the chef"}\n' * 1100 + fault + "\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    source = "-" if piped else write(tmp_path, "a.jsonl", content)
    status, output, errors = rtd("predict", models / "class", "--input", source, "--json")
    assert status == 2 and message in " ".join(errors.split())
    assert len(output.splitlines()) == 1100


def test_a_late_id_is_kept(models):
    records = [{"text": "the chef"}] * 100 + [{"text": "the meal", "id": "x"}]
    assert rtd_jax.load(models / "class").predict(records)[-1]["id"] == "x"
