"""The whole job: from labels and raw text to the best model of a size, with the proof."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from rtd_jax.checkpoints.job import JobRecord, read_job, write_job
from rtd_jax.checkpoints.outcomes import read_comparison
from rtd_jax.checkpoints.workdir import earlier_record, is_workdir
from rtd_jax.config.parsing import flatten, update
from rtd_jax.config.settings import AutoConfig
from rtd_jax.data.reading import ReadLog, describe_sources
from rtd_jax.data.reading.held import as_sources
from rtd_jax.errors import Fruitless, UserError
from rtd_jax.inference.loading import load_model
from rtd_jax.models.stored import ModelLike, StoredModel
from rtd_jax.report.comparison import Comparison
from rtd_jax.runs.comparison import compare
from rtd_jax.runs.finetune import finetune
from rtd_jax.runs.prepare import Sources
from rtd_jax.runs.pretrain import pretrain
from rtd_jax.runs.report import keep_comparison, report
from rtd_jax.runs.run import protect_inputs
from rtd_jax.runs.task_data import TaskFiles, require_unseen_split, task_examples
from rtd_jax.runs.teacher_choice import FEWEST_TEXTS, Size, Workload
from rtd_jax.runs.teaching import check_raw_text, held_out_of, raw_passages
from rtd_jax.storage.folder import Folder, Location
from rtd_jax.tasks.catalog import task_kind
from rtd_jax.tasks.lessons import LESSONS, Lesson
from rtd_jax.tasks.task import Task
from rtd_jax.training import hosts
from rtd_jax.training.devices import find_platform

log = logging.getLogger(__name__)

_TEACHING_SHARE = 0.75  # at most, of the time after the first stage. Adapting has the rest
_WANTED_TEXTS = 50_000  # up to here, a minute of teaching gains more than one of adapting
_LEAST_ADAPTING = 2  # minutes
_ALSO_FOR_ADAPTING = ("seed", "hardware.", "parallel.")


def auto(
    model: ModelLike,
    *,
    task: str,
    train: Sources,
    workdir: Location,
    validation: Sources | None = None,
    test: Sources | None = None,
    unlabelled: Sources | None = None,
    teacher: ModelLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Comparison:
    r"""Makes the best model of `model`'s size that it can in `train.minutes`, and compares it.

    It fine-tunes `model` as it is, after adapting it to `unlabelled`, and with a teacher that
    labels that text. `workdir` becomes the model that did best on validation, and the same call
    resumes an interrupted job. The other arguments are those of `finetune`.

    >>> import rtd_jax
    >>> reviews = tmp_path / "reviews.csv"
    >>> _ = reviews.write_text("text,label\nA fine film.,good\nA dull film.,bad\n")
    >>> rtd_jax.auto(
    ...     workdir, task="classification", train=reviews, validation=reviews,
    ...     workdir=tmp_path / "best", settings={"train.epochs": 2},
    ... )["chosen"]
    'download'
    """
    changes, folder = dict(flatten(settings or {})), Folder(workdir)
    config, fields = update(AutoConfig(), changes), task_kind(task).reader.tuple_fields
    changes.pop("train.minutes", None)
    find_platform(config.hardware.platform)
    with (
        as_sources(train, "train", fields) as training,
        as_sources([] if validation is None else validation, "validation", fields) as held_out,
        as_sources([] if test is None else test, "test", fields) as tests,
        as_sources([] if unlabelled is None else unlabelled, "unlabelled") as raw,
    ):
        if len(training) != 1:
            raise UserError("The job needs one training file. Put all examples in it.")
        if teacher is not None and not raw:
            raise UserError("A teacher labels raw text. Give --unlabelled too, or no --teacher.")
        place = Path(str(folder)).resolve()
        if around := [source for source in raw if place.is_relative_to(Path(source).resolve())]:
            raise UserError(f"{folder} lies in the text {around[0]}. Choose another --workdir.")
        protect_inputs(workdir, [*training, *held_out, *tests, *raw])
        if raw:  # faults should show before the first stage, not after
            check_raw_text(raw, config)
        student, given = load_model(model), None if teacher is None else load_model(teacher)
        files, record = TaskFiles(training[0], held_out, tests), _open(folder, config.train.minutes)
        with _keeping_the_table(folder, record):
            return _Job(folder, record, student, task, files, raw, given, config, changes).run()


def _open(folder: Folder, budget: float) -> JobRecord:
    record = read_job(folder)
    if not record and earlier_record(folder):
        raise UserError(f"{folder} holds a single run. Choose another --workdir.")
    if not record or record.budget == budget:
        return record or JobRecord(budget)
    if record.decisions and any(record.decisions["plan"][:2]):
        raise UserError(
            f"The job in {folder} has shared out train.minutes={record.budget:g}, not {budget:g}. "
            "To resume it, undo the change. To start a new one, choose another --workdir."
        )
    return replace(record, budget=budget, decisions={})


@contextmanager
def _keeping_the_table(folder: Folder, record: JobRecord) -> Iterator[None]:
    """A stage that is called again writes a table of its own, even if the job is then refused."""
    chosen = folder / record.chosen if record.chosen else None
    table = chosen and read_comparison(chosen)
    try:
        yield
    except BaseException:
        if chosen and table and hosts.is_primary():
            keep_comparison(chosen, table)
        raise


@dataclass
class _Job:
    folder: Folder
    record: JobRecord
    model: StoredModel
    task: str
    files: TaskFiles
    raw: list[str]
    teacher: StoredModel | None
    config: AutoConfig
    changes: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    failures: dict[str, Fruitless] = field(default_factory=dict)

    def run(self) -> Comparison:
        """Every stage is called again on a resume, and so refuses inputs other than its own."""
        if self.teacher and self.task in LESSONS and not self.files.validation:  # not an hour later
            train = describe_sources([self.files.train], self.config.data)
            require_unseen_split(self.teacher, self._workload.examples, train)
        self._finetune("download", self.model)
        minutes = {"download": self.record.minutes["download"]}
        if not self.raw:
            self.notes.append("With --unlabelled text, the model could be adapted and taught.")
            return self._conclude(minutes)

        released, adapting, characters = self._decide("plan", self._plan)
        start: ModelLike | StoredModel = self.model
        spent = 0.0
        if not adapting:
            self.notes.append("There was no time to adapt the model.")
        elif encoder := self._adapt(adapting, characters):
            self._finetune("adapted", encoder)
            minutes["adapted"] = self.record.minutes["encoder"] + self.record.minutes["adapted"]
            if self._compare(minutes)["chosen"] == "adapted":
                start, spent = encoder, self.record.minutes["encoder"]

        if self.task in LESSONS and (
            teacher := self.teacher or (released and load_model(released))
        ):
            self._teach(start, teacher)
            minutes["taught"] = spent + self.record.minutes["taught"]
        elif self.task in LESSONS:
            self.notes.append(
                "No teacher was at hand for this model and budget. To have one, give --teacher."
            )
        elif self.teacher:
            self.notes.append(f"The teacher was not used, since {self.task} cannot have one.")
        return self._conclude(minutes)

    def _plan(self) -> tuple[str | None, float, int]:
        """Any teacher that it chooses, the minutes of adapting, and the characters for those."""
        began, seconds, teaching = time.monotonic(), self._seconds_left(), 0.0
        most, teacher, name = _TEACHING_SHARE * seconds, self.teacher, None
        if self.task in LESSONS:
            if not teacher and (released := self._workload.teacher_for(most, self.config)):
                log.info(f"The teacher will be {released.name}. For another, give --teacher.")
                try:  # now, as a download takes time too
                    teacher, name = load_model(released.name), released.name
                except UserError:
                    log.warning(f"{released.name} could not be fetched, so it will not teach.")
            if teacher:
                size = Size.of(teacher.network.spec)
                needed = partial(self._workload.seconds, size, config=self.config)
                passages = raw_passages(self.raw, self.config, ReadLog())
                wanted = self.changes.get("teacher.texts", _WANTED_TEXTS)
                wanted = self._workload.texts_among(passages, wanted)
                teaching = max(needed(FEWEST_TEXTS), min(needed(wanted), most))
        seconds -= teaching + time.monotonic() - began
        adapting = seconds / 60 - self.record.minutes["download"]  # as it must be fine-tuned too
        adapting = round(adapting, 1) if adapting >= _LEAST_ADAPTING else 0
        return name, adapting, self._workload.characters_in(60 * adapting)

    def _adapt(self, minutes: float, characters: int) -> str | None:
        """On the raw text without what the candidates are scored on."""
        examples = self._workload.examples
        reader, kind = examples.reader, task_kind(self.task)
        task = Task(kind, reader.spec, self.model.tokenizer, reader.labels)
        held_out = held_out_of(LESSONS.get(self.task, Lesson)(task), examples)
        passages = raw_passages(self.raw, self.config, ReadLog())
        if not (texts := held_out.sample_without(passages, characters)):
            self.notes.append("All of the raw text is in the validation or test files.")
            return None
        settings = {k: x for k, x in self.changes.items() if k.startswith(_ALSO_FOR_ADAPTING)}
        settings["train.minutes"] = minutes
        if self.task == "embedding":  # whose queries, if cut from documents, depend on the tokens
            settings["tokenizer.transfer"] = "keep"
        model: Any = self.model
        adapt = partial(pretrain, "adapt", data=iter(texts), init=model, settings=settings)
        return self._stage("encoder", adapt)

    def _teach(self, student: ModelLike | StoredModel, teacher: StoredModel) -> None:
        def in_time_left() -> int:
            size = Size.of(teacher.network.spec)
            fitting = self._workload.texts_in(self._seconds_left(), size, self.config)
            return max(fitting, FEWEST_TEXTS)

        texts = self.changes.get("teacher.texts") or self._decide("texts", in_time_left)
        settings = self.changes | {"teacher.texts": texts}
        self._finetune("taught", student, teacher=teacher, unlabelled=self.raw, settings=settings)

    def _finetune(self, name: str, model: Any, **arguments: Any) -> None:
        train, validation, test = self.files
        files = {"train": train, "validation": validation or None, "test": test}
        settings = {k: x for k, x in self.changes.items() if not k.startswith("teacher.")}
        arguments = files | {"settings": settings} | arguments
        self._stage(name, partial(finetune, model, task=self.task, **arguments))

    def _stage(self, name: str, run: Callable[..., object]) -> str:
        log.info(f"Stage {name}, with {max(self._seconds_left(), 0) / 60:.1f} minutes left.")
        workdir, minutes, so_far = str(self.folder / name), self.record.minutes, f"{name}, so far"
        began = time.monotonic() - 60 * minutes.pop(so_far, 0)
        try:
            run(workdir=workdir)
        except (KeyboardInterrupt, SystemExit):
            if name not in minutes and hosts.is_primary():
                minutes[so_far] = (time.monotonic() - began) / 60
                write_job(self.folder, self.record)
            raise
        except Fruitless as error:  # another stage may do better
            log.warning(error)
            self.failures[name] = error
        minutes.setdefault(name, (time.monotonic() - began) / 60)
        self._keep()
        return workdir

    def _decide(self, name: str, decide: Callable[[], Any]) -> Any:
        """Once, and by the first host's clock."""
        if name not in self.record.decisions:
            began = time.monotonic()
            self.record.decisions[name] = hosts.on_primary(decide)
            self.record.minutes[name] = (time.monotonic() - began) / 60
            self._keep()
        return self.record.decisions[name]

    def _compare(self, minutes: dict[str, float]) -> Comparison:
        runs = {name: self.folder / name for name in minutes if is_workdir(self.folder / name)}
        return hosts.on_primary(lambda: compare(runs, minutes))

    def _conclude(self, minutes: dict[str, float]) -> Comparison:
        if unused := self.record.minutes.keys() & {"adapted", "taught"} - minutes.keys():
            raise UserError(
                f"The job in {self.folder} has the stage {min(unused)}, which needs the "
                "--unlabelled text and any --teacher that it began with. Give those, or choose "
                "another --workdir."
            )
        comparison = self._compare(minutes)
        if comparison["chosen"] in self.failures:
            raise self.failures[comparison["chosen"]]
        self.notes += [f"The stage {name} came to nothing." for name in self.failures]
        comparison["notes"] += self.notes
        self.record.chosen = comparison["chosen"]
        self._keep()

        def publish() -> None:
            keep_comparison(self.folder / comparison["chosen"], comparison)
            report([str(self.folder)], f"{self.folder}/report.html")

        hosts.on_primary(publish)
        return comparison

    def _seconds_left(self) -> float:
        return 60 * (self.record.budget - sum(self.record.minutes.values()))

    def _keep(self) -> None:
        hosts.on_primary(lambda: write_job(self.folder, self.record))

    @cached_property
    def _workload(self) -> Workload:
        examples = task_examples(self.task, self.files, self.config)
        return Workload.of(self.task, self.model, examples)
