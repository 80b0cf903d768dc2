"""A teacher: it is made ready for the task, and labels raw text for a student."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import jax
import numpy as np

from rtd_jax.checkpoints import pool
from rtd_jax.checkpoints.metadata import Teacher
from rtd_jax.checkpoints.metrics import CONSTANT, without_nan
from rtd_jax.checkpoints.pool import Labelled, Manifest
from rtd_jax.config.request import Request, values_of
from rtd_jax.config.settings import DataConfig, FinetuneConfig, FinetuneTrainConfig
from rtd_jax.data.corpus import is_corpus
from rtd_jax.data.reading import Passage, ReadLog, describe_sources, read_documents
from rtd_jax.data.reading.tfds import is_tfds
from rtd_jax.errors import Fruitless, UserError
from rtd_jax.inference.loading import load_model
from rtd_jax.inference.predict import forward_for, run_cases
from rtd_jax.models.stored import StoredModel, fingerprint
from rtd_jax.report.progress import counting
from rtd_jax.runs.comparison import ENOUGH_TO_TELL
from rtd_jax.runs.run import has_begun, open_run
from rtd_jax.runs.task_data import TaskData, TaskExamples, require_unseen_split
from rtd_jax.runs.task_scores import Scored, scores_in
from rtd_jax.storage.folder import Folder
from rtd_jax.tasks.catalog import task_of
from rtd_jax.tasks.cells import label_key
from rtd_jax.tasks.lessons import LESSONS, Lesson
from rtd_jax.tasks.raw_texts import HeldOut, Texts, texts_like
from rtd_jax.tasks.retrieval import DOCUMENT
from rtd_jax.tasks.task import Task
from rtd_jax.training import hosts

log = logging.getLogger(__name__)

# The student's settings that hold for the fine-tuning of its teacher too.
_SHARED = ("seed", "data.", "hardware.", "parallel.", "checkpoint.", "log.")
_FEWEST_EPOCHS, _MOST_EPOCHS = 2, 30  # of that fine-tuning on a CPU


@dataclass(frozen=True)
class Teaching:
    """What the user gave."""

    model: StoredModel
    sources: Sequence[str]  # raw text, or the pool of another run
    folder: Folder  # the student's workdir
    finetune: Callable[..., dict[str, Any]]  # on the student's task and files

    @cached_property
    def borrowed(self) -> Folder | None:
        folders = (Folder(source) for source in self.sources if not is_tfds(source))
        found = next(filter(pool.is_pool, folders), None)
        if found and len(self.sources) > 1:
            raise UserError(f"{found} is a teacher's pool. Give it alone, or give only text.")
        return found

    def fingerprints(self, config: FinetuneConfig) -> dict[str, str]:
        sources = [f"{self.borrowed}/pool.json"] if self.borrowed else self.sources
        text = describe_sources(sources, config.unlabelled)
        return {"teacher": fingerprint(self.model.network.params), "unlabelled": text}

    def teach(
        self, data: TaskData, request: Request[FinetuneConfig], inputs: dict[str, str]
    ) -> tuple[Lesson, Teacher]:
        """Whatever the workdir holds of this already is not done again."""
        config, lesson = request.config, LESSONS[data.task.spec.name](data.task)
        held_out = held_out_of(lesson, data.examples)
        if not self.borrowed:  # a fault in the text should show before the teacher trains
            check_raw_text(self.sources, config)
        folder = self.borrowed or self.folder / "pool"
        choice = {"texts": config.teacher.texts, "reading": asdict(config.unlabelled)}
        choice |= {name: inputs[name] for name in ("train", "unlabelled")}
        with open_run(self.folder.location):
            model, task, scores = self._ready(lesson, data, request, inputs["train"])
            meaning = {"weights": fingerprint(model.network.params), "task": data.task.spec.name}
            wanted = Manifest(meaning | {"labels": list(data.task.labels)}, choice)

            def label() -> None:
                if not _is_complete(folder, wanted):
                    texts = self._texts(lesson, data, config, held_out)
                    _label(folder, wanted, lesson, model, task, texts)

            if not self.borrowed:
                hosts.on_primary(label)
        if pool.read_manifest(folder).teacher != wanted.teacher:
            raise UserError(
                f"{folder} was not labelled by {model.name} for this task and its labels. Give the "
                "--teacher that labelled it, or give the text itself."
            )
        found = _usable(folder, lesson, held_out, config.teacher.texts)
        log.info(f"Learning from {len(found):,} text(s) that {self.model.name} has labelled.")
        size = sum(map(np.size, jax.tree.leaves(model.network.params)))
        digest = hashlib.sha256(ascii([each.inputs for each in found]).encode()).hexdigest()[:32]
        name, hub_name = self.model.name, self.model.metadata.hub_name
        about = Teacher(name, hub_name, size, len(found), digest, scores)
        return replace(lesson, pool=found), about

    def _ready(
        self, lesson: Lesson, data: TaskData, request: Request[FinetuneConfig], train: str
    ) -> tuple[StoredModel, Task, dict[str, dict[str, float]]]:
        """The model that labels, its task, and its "validation" and "test" scores."""
        model, examples = self.model, data.examples
        require_unseen_split(model, examples, train)
        if task := _same_task(model, data.task):
            model.require_exact()
            scores = _scores(model, task, data)
            values = [each.target for each in next(iter(examples.validation.values()))]
            # A regression's head does not say what it measures, or in what unit.
            rmse = scores["validation"].get("rmse")
            if rmse is None or rmse < np.std(values) or self.borrowed:
                return model, task, scores
        if self.borrowed:
            raise UserError(
                f"{model.name} has no head for this task, so it has not labelled {self.borrowed}. "
                "Give the folder `teacher` that lies beside that as --teacher."
            )
        log.info(
            f"The teacher {model.name} has no head for this task, so it is fine-tuned first. "
            "To change its train.epochs, set teacher.epochs."
        )
        workdir = str(self.folder / "teacher")
        settings = _teacher_settings(lesson, model, len(examples.training), request, workdir)
        result = self.finetune(model, workdir=workdir, settings=settings)
        if result.get(CONSTANT) and len(next(iter(examples.validation.values()))) >= ENOUGH_TO_TELL:
            raise Fruitless(
                f"The teacher {model.name} has learned nothing, so it cannot teach. In a new "
                "--workdir, give it more teacher.epochs, or give another --teacher."
            )
        test = {"test": scores_in(result["test"])} if "test" in result else {}
        task = task_of(model := load_model(workdir))
        assert task
        return model, task, {"validation": scores_in(result)} | test

    def _texts(
        self, lesson: Lesson, data: TaskData, config: FinetuneConfig, held_out: HeldOut
    ) -> list[Texts]:
        training, reading = data.examples.training, _RawTextLog()
        own = (Passage(each.texts[0], True) for each in training if each.target == DOCUMENT)
        passages = chain(own, raw_passages(self.sources, config, reading))
        models = list(map(lesson.texts_of, training))
        texts = texts_like(models, passages, held_out, config.teacher.texts)
        reading.report()
        if not texts:
            raise Fruitless(
                f"{', '.join(self.sources)} has no text for a teacher: all of it is in the task's "
                "files, or far shorter than their texts. Give other documents."
            )
        return list(map(lesson.inputs, texts))


def check_raw_text(sources: Sequence[str], config: FinetuneConfig) -> None:
    if corpus := next(filter(is_corpus, sources), None):
        raise UserError(f"{corpus} is a prepared corpus. A teacher needs the text itself.")
    if folder := next((x for x in sources if not is_tfds(x) and pool.is_pool(Folder(x))), None):
        raise UserError(f"{folder} is a teacher's pool. Here the text itself is needed.")
    next(raw_passages(sources, config, ReadLog()), None)


def raw_passages(
    sources: Sequence[str], config: FinetuneConfig, reading: ReadLog
) -> Iterator[Passage]:
    try:
        yield from read_documents(sources, DataConfig(**asdict(config.unlabelled)), reading)
    except UserError as error:
        raise UserError(_of_raw_text(str(error))) from None


class _RawTextLog(ReadLog):
    def warn(self, topic: str, message: str) -> None:
        super().warn(topic, _of_raw_text(message))


def _of_raw_text(message: str) -> str:
    """A reader's remedies name `data.*`, which here describes only the task's files."""
    return message.replace("--set data.", "--set unlabelled.")


def held_out_of(lesson: Lesson, examples: TaskExamples) -> HeldOut:
    scored = chain(*examples.validation.values(), *examples.test.values())
    parts = (
        each.texts if each.target == DOCUMENT else lesson.texts_of(each)
        for each in filter(lesson.task.reader.identity, scored)
    )
    return HeldOut(list(chain.from_iterable(parts)))


def _same_task(model: StoredModel, student: Task) -> Task | None:
    """The model's own task, if that reads the same inputs and has the same labels."""
    task, fields = task_of(model), student.spec.text_fields
    if not task or task.kind is not student.kind:
        return None
    if student.head.per_piece and len(fields) not in task.reader.text_counts:
        return None
    ours, theirs = (sorted(map(label_key, each.labels)) for each in (student, task))
    if ours != theirs and len(ours) > 1:  # a regression's one output may have any name
        return None
    return replace(task, spec=replace(task.spec, positive_label=student.scorer.positive_label))


def _scores(model: StoredModel, task: Task, data: TaskData) -> dict[str, dict[str, float]]:
    files = {"validation": next(iter(data.examples.validation.values()))}
    if data.headline_source:
        files["test"] = data.examples.test[data.headline_source]
    forward = forward_for(task, model.network)
    found = {split: Scored.of(task, forward, task.head.encode(x)) for split, x in files.items()}
    return {split: scores_in(without_nan(each.scores)) for split, each in found.items()}


def _teacher_settings(
    lesson: Lesson,
    model: StoredModel,
    examples: int,
    request: Request[FinetuneConfig],
    workdir: str,
) -> dict[str, Any]:
    epochs, values = request.config.teacher.epochs, values_of(request.config)
    if not epochs and not hosts.on_primary(lambda: has_begun(Folder(workdir))):
        epochs = teacher_epochs(type(lesson), model.network.spec.width, examples)
    shared = {key: values[key] for key in request.given if key.startswith(_SHARED)}
    return shared | {"train.epochs": epochs}


def teacher_epochs(lesson: type[Lesson], width: int, examples: int) -> int | None:
    """On a CPU, the epochs that a run would plan for so large a model take too long."""
    if not lesson.teacher_steps or jax.default_backend() != "cpu":
        return None
    steps = lesson.teacher_steps[width >= 512]
    epochs = round(steps * FinetuneTrainConfig.batch_size / examples)
    return min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS)


def _usable(folder: Folder, lesson: Lesson, held_out: HeldOut, count: int) -> list[Labelled]:
    """The pool may have been made with other files held out."""

    def is_new(each: Labelled) -> bool:
        return not any(map(held_out.is_in, lesson.texts_of(lesson.example(each.inputs))))

    if not (found := list(islice(filter(is_new, pool.read_pool(folder)), count))):
        raise UserError(f"All of {folder} is in the validation or test files. Give other text.")
    return found


def _is_complete(folder: Folder, wanted: Manifest) -> bool:
    """Labels of another teacher, or for other text, are cleared."""
    if not pool.is_pool(folder):
        folder.require_empty()
    elif (found := pool.read_manifest(folder))._replace(shards=None) == wanted:
        return found.shards is not None
    elif found.teacher != wanted.teacher:
        folder.clear()
    return False


def _label(
    folder: Folder,
    manifest: Manifest,
    lesson: Lesson,
    model: StoredModel,
    task: Task,
    texts: list[Texts],
) -> None:
    """A shard at a time. Those that an interrupted run has written stay."""
    log.info(f"The teacher is labelling {len(texts):,} text(s) into {folder}.")
    pool.write_manifest(folder, manifest)
    forward, starts = forward_for(task, model.network), range(0, len(texts), pool.SHARD_SIZE)
    with counting("texts labelled", len(texts)) as progress:
        for number, start in enumerate(starts):
            some = texts[start : start + pool.SHARD_SIZE]
            done = pool.read_shard(folder, number) if pool.has_shard(folder, number) else []
            if [each.inputs for each in done] != some:
                cases = task.head.encode(list(map(lesson.example, some)))
                said = map(partial(lesson.label, task), cases, run_cases(forward, cases))
                pool.write_shard(folder, number, list(map(Labelled, some, said)))
            progress(start + len(some))
    pool.write_manifest(folder, manifest._replace(shards=len(starts)))
