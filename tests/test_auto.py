"""`rtd auto`: its stages, its choice, its resumption and its plan."""

import json
from dataclasses import replace

import pytest
from runs import TESTS, assert_identical
from task_files import write
from test_teaching import FILLERS, QUICK, reviews, school  # noqa: F401 (a fixture)

import rtd_jax
from rtd_jax.checkpoints.job import chosen_run, read_job
from rtd_jax.config.parsing import update
from rtd_jax.config.settings import AutoConfig
from rtd_jax.errors import UserError
from rtd_jax.inference.loading import load_model
from rtd_jax.runs import auto
from rtd_jax.runs.task_data import TaskFiles, task_examples
from rtd_jax.runs.teacher_choice import Released, Size, Workload
from rtd_jax.storage.folder import Folder

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def steady_machine(monkeypatch):
    monkeypatch.setattr("rtd_jax.training.flops.matmul_rate", lambda dtype: 1e11)


def test_a_job_survives_a_kill_and_is_the_model_that_did_best(school, rtd, tmp_path, monkeypatch):  # noqa: F811
    """Only the teacher knows half of the words, so only the taught model can be right on all."""
    job, pretrain, finetune = tmp_path / "job", auto.pretrain, auto.finetune
    given = {x: school[x] for x in ("task", "train", "validation", "teacher", "unlabelled")}
    given["test"] = reviews(tmp_path, "test.csv", FILLERS[40:56], {"Anna": "yes", "Rome": "no"})
    arguments = ["auto", school["model"], f"--workdir={job}"]
    arguments += [f"--{name}={value}" for name, value in given.items()]
    arguments += [f"--set={key}={value}" for key, value in QUICK.items()]

    def briefly(recipe, settings, data, **inputs):
        texts = list(data)
        assert f"{FILLERS[8]} Anna" in "".join(texts) and f"{FILLERS[40]} Anna" not in "".join(
            texts
        )
        return pretrain(recipe, settings=settings | {"train.steps": 2}, data=iter(texts), **inputs)

    def killed(model, **inputs):
        if "teacher" in inputs:
            raise KeyboardInterrupt
        return finetune(model, **inputs)

    monkeypatch.setattr(auto, "pretrain", briefly)
    with monkeypatch.context() as patch:
        patch.setattr(auto, "finetune", killed)
        assert rtd(*arguments)[0] == 130
    with pytest.raises(UserError, match="has not chosen a model yet"):
        rtd_jax.load(job)
    earlier = read_job(Folder(job))

    status, output, errors = rtd(*arguments, "--json")
    assert status == 0, errors
    result, record = json.loads(output), read_job(Folder(job))
    assert record.minutes["taught"] > earlier.minutes.pop("taught, so far")
    assert record.decisions == earlier.decisions
    assert earlier.minutes.items() < record.minutes.items()
    assert "taught, so far" not in record.minutes
    download, adapted, taught = result["candidates"]
    assert (adapted["name"], result["chosen"], taught["test"]) == ("adapted", "taught", 1)
    assert taught["interval"][0] > 0 and download["validation"] < taught["validation"]
    assert_identical(rtd_jax.load(job).params, rtd_jax.load(job / "taught").params)

    assert rtd(*arguments, f"--teacher={school['model']}")[0] == 2  # which must damage nothing
    rtd_jax.load(job).export(tmp_path / "out")
    for page in (tmp_path / "out/README.md", job / "report.html"):
        assert "taught (chosen)" in page.read_text()
    status, _, errors = rtd(*arguments, "--set=train.minutes=5")
    assert status == 2 and "train.minutes=60" in errors
    status, _, errors = rtd("finetune", *arguments[1:])
    assert status == 2 and "is not the workdir of a run" in errors


def test_a_fault_in_the_raw_text_shows_before_any_training(school, tmp_path):  # noqa: F811
    with pytest.raises(UserError, match=r"missing\.txt"):
        rtd_jax.auto(**school | {"unlabelled": tmp_path / "missing.txt"}, workdir=tmp_path / "job")
    assert not (tmp_path / "job").exists()


def test_mistakes_are_refused_before_any_training(school, rtd, tmp_path):  # noqa: F811
    write(tmp_path, "raw.txt", "the film")
    for change, message in (
        ({"unlabelled": tmp_path}, "lies in the text"),
        ({"unlabelled": None}, "Give --unlabelled too"),
        # Its own training file has these rows too.
        ({"model": school["teacher"], "validation": None}, "may have been trained on"),
        ({"validation": None}, "teacher may have been trained on"),
    ):
        with pytest.raises(UserError, match=message):
            rtd_jax.auto(**school | change, workdir=tmp_path / "job")
        assert not (tmp_path / "job/download/checkpoints").exists()
    twice = [f"--train={school[name]}" for name in ("train", "validation")]
    status, _, errors = rtd("auto", school["model"], "--task=qa", *twice, f"--workdir={tmp_path}/a")
    assert status == 2 and "one training file" in errors


def test_a_job_goes_on_if_its_teacher_cannot_be_fetched(school, tmp_path, monkeypatch):  # noqa: F811
    missing = Released(str(tmp_path / "missing"), Size(6, 384), True, True)
    monkeypatch.setattr(Workload, "teacher_for", lambda *_: missing)
    changes = {"teacher": None, "settings": QUICK | {"train.minutes": 1}}
    result = rtd_jax.auto(**school | changes, workdir=tmp_path / "job")
    assert result["chosen"] == "download" and "give --teacher" in result["notes"][-1]


@pytest.mark.parametrize(
    ("text", "minutes", "teacher"),
    [
        ("It is not what we had in mind", 1, None),
        ("It is not what we had in mind", 8, "all-MiniLM-L6-v2"),
        ("It is not what we had in mind", 30, "distilroberta-base"),
        ("It is not what we had in mind", 600, "roberta-base"),
        ("Das hatten wir uns so nicht gedacht", 600, "xlm-roberta-base"),
        ("这不是我们想要的", 30, "paraphrase-multilingual-MiniLM-L12-v2"),
    ],
)
def test_the_teacher_suits_the_language_and_the_budget(school, tmp_path, text, minutes, teacher):  # noqa: F811
    rows = "".join(f"{text} {n},{n % 2 == 0}\n" for n in range(1000))
    files, config = TaskFiles(str(write(tmp_path, "a.csv", "text,label\n" + rows))), AutoConfig()
    examples = task_examples("classification", files, config)
    work = Workload.of("classification", load_model(school["model"]), examples)
    work = replace(work, student=Size(2, 128), tokens=40, rate=1e11)
    found = work.teacher_for(60 * minutes, config)
    assert (found and found.name.partition("/")[2]) == teacher
    if found:
        texts = work.texts_in(60 * minutes, found.size, config)
        assert work.seconds(found.size, texts, config) <= 60 * minutes
        for longer in ({"train.seeds": 3}, {"train.epochs": 9}):
            seconds = work.seconds(found.size, texts, update(config, longer))
            assert seconds > work.seconds(found.size, texts, config)


def test_a_stored_job_opens():
    assert chosen_run(Folder(TESTS / "fixtures/auto-v1")).path.name == "taught"
