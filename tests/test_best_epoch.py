"""A fine-tuning run sizes itself, keeps its best epoch, and shows where that goes wrong."""

import json
import shutil

import pytest
from hub_models import reference, save
from runs import TESTS, assert_identical, metrics, saved_state, saved_steps
from sklearn.metrics import classification_report
from small_steps import small_spec

import rtd_jax
from rtd_jax.config.parsing import update
from rtd_jax.inference.loading import load_model
from rtd_jax.runs.task_results import _is_still_improving
from rtd_jax.tasks.catalog import TASKS, default_config, sized
from rtd_jax.tasks.classification import ClassScorer
from rtd_jax.tasks.multilabel import LabelSetHead, LabelSetScorer

ROWS = [("the chef", "cook"), ("the meal", "food"), ("a <b>chef", "cook"), ("a meal", "food")]
WRONG = [*ROWS, ("a <b>chef", "food")]


@pytest.mark.parametrize(
    ("task", "width", "examples", "given", "expected"),
    [
        ("tagging", 128, 1000, {}, (20, 1e-3)),
        ("classification", 128, 67_000, {}, (3, 4e-4)),
        ("classification", 768, 1000, {}, (16, 1e-4)),
        ("classification", 128, 1000, {"train.epochs": 2}, (2, 3e-4)),
        ("sst2", 128, 1000, {}, (3, 3e-4)),
        ("rte", 1024, 1000, {}, (10, 5e-5)),
    ],
)
def test_small_sets_get_more_epochs_and_glue_keeps_the_papers(
    task, width, examples, given, expected
):
    spec = small_spec(width=width)
    config = sized(update(default_config(task, spec), given), TASKS[task], spec, -(-examples // 32))
    assert (config.train.epochs, config.optimizer.learning_rate) == expected


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([0, 0.03, 0.11], True), ([0.3, 0.55, 0.58, 0.59, 0.59, 0.595], False), ([0.4], False)],
)
def test_a_run_that_ends_too_soon_is_told_from_one_that_levels_off(scores, expected):
    assert _is_still_improving([{"f1": x, "loss": 1.0} for x in scores], "f1") == expected


@pytest.mark.slow
def test_the_best_epoch_is_the_model_even_across_a_resume(rtd, tmp_path, monkeypatch):
    bert, run = (
        save(reference("BertModel", num_hidden_layers=1), tmp_path / "bert"),
        tmp_path / "run",
    )
    accuracies, score = (
        iter([0.1, 0.9, 0.2, 0.3, 0.4, 0.5, 0.9, 0.4, 0.5, 0.9]),
        ClassScorer.score,
    )
    monkeypatch.setattr(ClassScorer, "score", lambda *_: {"accuracy": next(accuracies)})
    settings = {"train.epochs": 6, "checkpoint.every_steps": 4, "checkpoint.keep": 2}

    def train():
        return rtd_jax.finetune(
            bert,
            task="classification",
            train=ROWS,
            validation=WRONG,
            workdir=run,
            settings=settings,
        )

    result = train()
    assert (result["best_epoch"], result["step"], saved_steps(run)) == (2, 6, [2, 4, 6])
    assert result["loss"] == [x for x in metrics(run) if x["split"] == "heldout"][1]["loss"]
    shutil.rmtree(run / "checkpoints/6")
    assert train() == result
    assert_identical(rtd_jax.load(run).params, saved_state(run, 2)["params"])
    assert_identical(rtd_jax.load(run / "checkpoints/4").params, saved_state(run, 4)["params"])
    assert "It keeps: 2, 4, 6" in rtd("predict", run / "checkpoints/5", "a meal")[2]

    page = (run / "report.html").read_text()
    assert "Confusion matrix" in page and "a &lt;b&gt;chef" in page and "step 2, the best" in page

    monkeypatch.setattr(ClassScorer, "score", score)
    (file := tmp_path / "new.csv").write_text(
        "text,label\n" + "".join(f"{a},{b}\n" for a, b in WRONG)
    )
    found = json.loads(rtd("evaluate", run, "--data", file, "--json")[1])
    said = [each["label"] for each in rtd_jax.load(run).predict([text for text, _ in WRONG])]
    theirs = classification_report([x for _, x in WRONG], said, output_dict=True, zero_division=0)
    assert found["accuracy"] == theirs["accuracy"] and found["loss"] == result["loss"]
    for label, scores in found["per_label"].items():
        assert list(scores.values()) == pytest.approx(list(theirs[label].values()))
    assert "recall" in rtd("evaluate", run, "--data", file)[1]


@pytest.mark.slow
def test_a_released_run_resumes_with_the_settings_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "fixtures/release-09ba105/stored", tmp_path / "x"))
    files = {"train": "tags.txt", "validation": "tags.txt", "workdir": "tagging"}
    result = rtd_jax.finetune(
        "mlm", task="tagging", settings={"optimizer.learning_rate": 0.02}, **files
    )
    assert (result["step"], result["epochs"], result["best_epoch"]) == (3, 3, 3)
    record = load_model("tagging").run.record
    assert record.notes.task.word_rules is None and record.notes.task.keeps_all_rows
    assert (record.config.train.keep_best, record.config.train.attention_dropout) == (False, None)


@pytest.mark.slow
def test_each_checkpoint_has_the_threshold_of_its_own_epoch(tmp_path, monkeypatch):
    """The best epoch is the first, which is saved late. Step 3 lies within the second."""
    bert = save(reference("BertModel", num_hidden_layers=1), tmp_path / "bert")
    fits, scores = iter([0.1, 0.2, 0.3, 0.1, 0.2, 0.3, 0.1]), iter([9, 1, 1, 9, 1, 1, 9])
    monkeypatch.setattr(LabelSetHead, "calibrate", lambda *_: {"threshold": next(fits)})
    monkeypatch.setattr(LabelSetScorer, "score", lambda *_: {"f1": next(scores)})
    rows, run = [{"text": text, "labels": [label]} for text, label in ROWS], tmp_path / "run"
    settings = {"train.epochs": 3, "train.batch_size": 2, "checkpoint.keep": 9}

    def train(every):
        files = {"train": rows, "validation": rows, "workdir": run}
        changes = settings | {"checkpoint.every_steps": every}
        return rtd_jax.finetune(bert, task="multilabel", settings=changes, **files)

    def thresholds():
        models = {step: load_model(run / f"checkpoints/{step}") for step in saved_steps(run)}
        return {step: model.metadata.task.threshold for step, model in models.items()}

    assert train(every=5)["threshold"] == 0.1
    assert thresholds() == {2: 0.1, 5: 0.2, 6: 0.3}
    for step in (5, 6):
        shutil.rmtree(run / f"checkpoints/{step}")
    train(every=3)
    (run / "metrics.jsonl").unlink()
    assert thresholds() == {2: 0.1, 3: 0.1, 6: 0.3}
    assert load_model(run).metadata.task.threshold == 0.1


def test_a_checkpoint_of_the_second_format_gets_the_threshold_that_its_epoch_logged(tmp_path):
    run = shutil.copytree(TESTS / "fixtures/workdir-v2/finetuned", tmp_path / "run")
    lines = [x | {"threshold": x["step"] / 10} for x in metrics(run) if x["split"] == "heldout"]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    found = [load_model(at).metadata.task.threshold for at in (run, run / "checkpoints/6")]
    assert found == [0.2, 0.6]
