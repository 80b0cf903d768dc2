"""Which released teacher suits a task and a budget, and how many texts it has time to label."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import jax

from rtd_jax.config.settings import FinetuneConfig, FinetuneTrainConfig
from rtd_jax.data.reading import Passage
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.models.stored import StoredModel
from rtd_jax.runs.task_data import TaskExamples
from rtd_jax.runs.teaching import teacher_epochs
from rtd_jax.tasks.lessons import LESSONS
from rtd_jax.training import flops


class Size(NamedTuple):
    layers: int
    width: int

    @classmethod
    def of(cls, spec: NetworkSpec) -> "Size":
        return cls(spec.layers, spec.width)

    @property
    def flops(self) -> int:
        """For one token, forwards."""
        return 24 * self.layers * self.width**2


class Released(NamedTuple):
    name: str
    size: Size
    english: bool  # or else for any other language
    embeds: bool


# The largest first.
TEACHERS = [
    Released("FacebookAI/roberta-base", Size(12, 768), True, False),
    Released("FacebookAI/xlm-roberta-base", Size(12, 768), False, False),
    Released("distilbert/distilroberta-base", Size(6, 768), True, False),
    Released(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", Size(12, 384), False, True
    ),
    Released("sentence-transformers/all-MiniLM-L6-v2", Size(6, 384), True, True),
]
FEWEST_TEXTS, _ENOUGH_TEXTS, _MOST_TEXTS = 2_000, 10_000, 200_000
_ENGLISH = 0.2  # the least share of stop words. English prose has twice that, and others under half
_WITH_TRUE_EXAMPLES = 1.2  # a student's epoch has so many for each of the teacher's texts
_MOST_CHARACTERS = 500_000_000  # they are held in memory
_OVERHEAD = 90  # seconds of loading, compiling and choosing texts


@dataclass(frozen=True)
class Workload:
    """What teaching this student would cost, by counting products."""

    task: str
    student: Size
    examples: TaskExamples
    tokens: float  # of an example
    english: bool
    rate: float  # FLOP/s

    @classmethod
    def of(cls, task: str, student: StoredModel, examples: TaskExamples) -> "Workload":
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # here, as it takes seconds

        sample = examples.training[:: max(1, len(examples.training) // 500)]
        texts = [" ".join(each.texts) for each in sample]
        tokens = [min(len(ids) + 2, 512) for ids in student.tokenizer.encode(texts)]
        words = re.findall(r"[^\W\d]{2,}", " ".join(texts).lower())
        english = sum(word in ENGLISH_STOP_WORDS for word in words) >= _ENGLISH * len(words)
        # Fine-tuning's small batches keep an accelerator far from its best.
        share = 0.6 if jax.default_backend() == "cpu" else 0.3
        rate = share * flops.matmul_rate("float32")
        size = Size.of(student.network.spec)
        return cls(task, size, examples, sum(tokens) / len(tokens), english, rate)

    def seconds(self, teacher: Size, texts: int, config: FinetuneConfig) -> float:
        """To fine-tune the teacher, have it label so many texts, and train the student."""
        trained, scored = len(self.examples.training), self._count(self.examples.validation)
        epochs = config.teacher.epochs or teacher_epochs(LESSONS[self.task], teacher.width, trained)
        if not epochs:
            usual = max(FinetuneTrainConfig.epochs, 500 * FinetuneTrainConfig.batch_size // trained)
            epochs = usual if LESSONS[self.task].teacher_steps else 0
        read = epochs * (3 * trained + scored) + scored + self._count(self.examples.test) + texts
        passes = config.train.seeds * (config.train.epochs or FinetuneTrainConfig.epochs)
        work = read * teacher.flops + 3 * passes * _WITH_TRUE_EXAMPLES * texts * self.student.flops
        return _OVERHEAD + work * self.tokens / self.rate

    def texts_in(self, seconds: float, teacher: Size, config: FinetuneConfig) -> int:
        none, one = (self.seconds(teacher, count, config) for count in (0, 1))
        return min(int((seconds - none) / (one - none)), _MOST_TEXTS)

    def texts_among(self, passages: Iterable[Passage], most: int) -> int:
        """About how many the raw text gives. It is read only as far as `most`."""
        length, found = fmean(len(" ".join(x.texts)) + 1 for x in self.examples.training), 0.0
        for passage in passages:
            if (found := found + len(passage.text) / length) >= most:
                return most
        return int(found)

    def characters_in(self, seconds: float) -> int:
        """Ample text for adapting the student for so long."""
        return min(int(5 * seconds * self.rate / (3 * self.student.flops)), _MOST_CHARACTERS)

    def teacher_for(self, seconds: float, config: FinetuneConfig) -> Released | None:
        """The largest that has time for enough texts, or else the smallest if it has for a few."""
        suited = [
            each
            for each in TEACHERS
            if each.english == self.english
            and each.size.flops >= 2 * self.student.flops
            and (each.embeds or self.task != "embedding")
        ]
        wanted = [(each, _ENOUGH_TEXTS) for each in suited]
        wanted += [(each, FEWEST_TEXTS) for each in suited[-1:]]
        return next((x for x, n in wanted if self.texts_in(seconds, x.size, config) >= n), None)

    @staticmethod
    def _count(files: dict[str, list]) -> int:
        return sum(map(len, files.values()))
