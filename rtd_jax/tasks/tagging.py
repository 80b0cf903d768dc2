"""The task of giving each word a tag: named entities, chunks or parts of speech."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.pieces import IGNORED, Piece
from rtd_jax.data.reading import Origin, ReadLog
from rtd_jax.data.reading.readers import read_table
from rtd_jax.errors import UserError
from rtd_jax.tasks.conll import read_conll
from rtd_jax.tasks.examples import Example, distinct_labels, label_key, unknown_label
from rtd_jax.tasks.metrics import split_tag, tagging_scores
from rtd_jax.tasks.tables import read_rows
from rtd_jax.tasks.tag_tables import WORD_NAMES, is_table, read_tag_table
from rtd_jax.tasks.task import EncodedExample, Outputs, Prediction, Task

logger = logging.getLogger(__name__)


class Tagging(Task):
    """A word's tag stands at its first token, in the window where it has most context."""

    head = "token_classification"
    summary = "tagger"

    @classmethod
    def read(
        cls, source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog, *, labelled: bool
    ) -> tuple[list[Example], TaskSpec]:
        if is_table(source, config):
            return read_tag_table(source, config, log, labelled=labelled), spec
        return read_conll(source, spec, config, log, labelled=labelled)

    def fit(self, examples: Sequence[Example]) -> Self:
        tags = [entry for example in examples for entry in example.target]
        labels = distinct_labels(tag for _, tag in tags)
        strays = [label for label in labels if not split_tag(label)[0]]
        if strays and any(label.startswith(("B-", "I-")) for label in labels):
            origin, tag = next(entry for entry in tags if entry[1] in strays)
            raise UserError(
                f"{origin} has the tag {tag!r}, but the others mark entities, as in B-PER, I-PER "
                "and O. Correct it, or remove the line if it is a header."
            )
        if len(labels) < 2:
            raise UserError(
                f"{examples[0].origin.file} has fewer than two different tags. Add words with "
                "another, or give the tags' column with --set data.label_field=NUMBER."
            )
        if all(label.isdigit() for label in labels):
            logger.warning(
                "The tags are numbers, so only accuracy is scored. For entity F1, give their "
                "names, as in B-PER, I-PER and O."
            )
        return replace(self, labels=labels)

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample]:
        self._check_tags(examples)
        # Within a text, a word follows a space, which byte-level tokenizers make part of it.
        spelled = [[" " * (i > 0) + word for i, word in enumerate(e.texts)] for e in examples]
        distinct = list({word for words in spelled for word in words})
        unknown = self.tokenizer.unk_id
        stand_in = np.array([self.tokenizer.vocabulary.mask_id if unknown is None else unknown])
        ids = {
            word: tokens if len(tokens) else stand_in  # a tokenizer may drop a word altogether
            for word, tokens in zip(distinct, self.tokenizer.encode(distinct), strict=True)
        }
        room = self.room(1)
        return [
            self._case(example, [ids[word] for word in words], room)
            for example, words in zip(examples, spelled, strict=True)
        ]

    def decode(self, case: EncodedExample, outputs: Outputs) -> Prediction:
        logits = np.concatenate([out[at] for out, at in zip(outputs, case.places, strict=True)])
        tags = [self.labels[index] for index in logits.argmax(-1)]
        return {"words": list(case.example.texts), "tags": tags}

    def score(
        self, cases: Sequence[EncodedExample], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        truth = [[self._spelled(tag) for _, tag in case.example.target] for case in cases]
        scores = tagging_scores(truth, [each["tags"] for each in predictions])
        marks_entities = all(split_tag(label)[0] for label in self.labels)
        return scores if marks_entities else {"accuracy": scores["accuracy"]}

    def read_inputs(self, source: str, config: TaskConfig, log: ReadLog) -> list[Example]:
        if any(map(read_table(source, config, ReadLog()).find, WORD_NAMES)):
            return read_tag_table(source, config, log, labelled=False)
        rows, _ = read_rows(
            source, replace(self.spec, label_field=None), config, log, labelled=False
        )
        return [row._replace(texts=self.split(row.texts[0])) for row in rows]

    def spell(self, example: Example) -> str:
        pairs = zip(example.texts, example.target, strict=True)
        return " ".join(f"{word}/{tag}" for word, (_, tag) in pairs)

    def is_placeholder(self, target: Any) -> bool:
        """CoNLL-U has `_` for a tag that is not given."""
        return all(tag in ("-1", "_") and self.class_of(tag) is None for _, tag in target or ())

    def split(self, text: str, *, is_line: bool = False) -> tuple[str, ...]:
        return tuple(text.split())

    @property
    def text_counts(self) -> range:
        """An input's texts are its words."""
        return range(2**31)

    def _case(self, example: Example, words: list[np.ndarray], room: int) -> EncodedExample:
        ids = np.concatenate([np.zeros(0, np.int32), *words])
        starts = np.cumsum([0, *map(len, words)])[:-1]
        windows = self.windows(len(ids), room)
        borders = [(after.start + before.stop) // 2 for before, after in pairwise(windows)]
        owners = np.searchsorted(borders, starts, side="right")
        classes = [self.class_of(tag) for _, tag in example.target or ()]
        wanted = np.array([IGNORED if index is None else index for index in classes], np.int32)
        pieces, places = [], []
        for number, window in enumerate(windows):
            tokens, types = self.tokenizer.add_special_tokens(ids[window.start : window.stop])
            places.append(starts[owners == number] - window.start + 1)  # after the class token
            targets = None
            if example.target is not None:
                targets = np.full(len(tokens), IGNORED, np.int32)
                targets[places[-1]] = wanted[owners == number]
            pieces.append(Piece(tokens, types, targets))
        return EncodedExample(example, pieces, places)

    def _check_tags(self, examples: Sequence[Example]) -> None:
        """A new place in a known kind of entity is let through: CoNLL-2000's test set has one."""
        unseen: dict[str, Origin] = {}
        for origin, tag in (entry for example in examples for entry in example.target or ()):
            if self.class_of(tag) is None:
                unseen.setdefault(tag, origin)
        kinds = {label_key(kind) for place, kind in map(split_tag, self.labels) if place and kind}
        for tag, origin in unseen.items():
            place, kind = split_tag(tag)
            if place not in {split_tag(label)[0] for label in self.labels} - {""} or (
                label_key(kind) not in kinds
            ):
                raise unknown_label(tag, origin, self.labels)
            logger.warning(
                "%s has the tag %r, which the training data does not have. "
                "It cannot be predicted, and counts as a miss.",
                *(origin, tag),
            )

    def _spelled(self, tag: str) -> str:
        index = self.class_of(tag)
        return tag if index is None else self.labels[index]
