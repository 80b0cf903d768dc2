"""Reads what an embedding model learns from: pairs, raw documents, or a collection as in BEIR."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from rtd_jax.config.settings import DataConfig, ReadConfig, TaskConfig
from rtd_jax.data.reading import (
    Origin,
    ReadLog,
    Table,
    format_of,
    read_documents,
    read_table,
    read_texts,
)
from rtd_jax.data.reading.documents import is_prose
from rtd_jax.data.reading.numbers import parse_numbers
from rtd_jax.data.reading.table import TEXT_NAMES, fold
from rtd_jax.errors import UserError
from rtd_jax.storage.folder import Folder
from rtd_jax.tasks.examples import Example, is_missing, label_key

_QUERY_NAMES = ("query", "anchor", "question", "sentence1", "text1", "question1", "premise")
_ANSWER_NAMES = ["positive", "pos", "positives", "passage", "document", "context", "answer"]
_ANSWER_NAMES += ["sentence2", "text2", "question2", "hypothesis", "text"]
_NEGATIVE = re.compile(r"(hard[ _])?neg(ative)?s?([ _]?\d+)?")
_QRELS = re.compile(r"(.*?)/?qrels/([^/]+)\.tsv")
MOST_NEGATIVES = 4


class Query(NamedTuple):
    """The target of a collection's query: how relevant each judged document is, by its id."""

    gains: dict[str, float]


# The targets of the other examples.
PAIR = "pair"  # a query, its answer, and any hard negatives
DOCUMENT = "document"  # raw text, to cut pairs from
CANDIDATE = "candidate"  # a collection's document, which has an id


def read_retrieval(
    source: str, config: TaskConfig, log: ReadLog, *, training: bool
) -> list[Example]:
    if collection := _collection(source, training):
        return _read_collection(*collection, config, log, training)
    if format_of(source, config) != "text":
        table = read_table(source, config, ReadLog())
        has_pairs = table.find_any(_QUERY_NAMES) and table.find_any(_ANSWER_NAMES)
        if has_pairs and not training and not config.pair_field:  # real queries tell more
            config = replace(config, text_field=None)
        if columns := _pair_columns(table, config):
            return list(_pairs(read_table(source, config, log), columns, log))
        if table.find("_id") and table.find("text") and not config.text_field:
            return [x._replace(target=DOCUMENT, id=None) for x in _records(source, config, log)]
    reading = DataConfig(**{key: getattr(config, key) for key in vars(ReadConfig())})
    return [
        Example(Origin(source, number, "document"), (passage.text,), DOCUMENT)
        for number, passage in enumerate(read_documents([source], reading, log), 1)
    ]


def read_searchable(source: str, config: ReadConfig, log: ReadLog) -> Iterator[str]:
    """A text for each line or record. BEIR's documents have their titles, as in training."""
    if format_of(source, config) != "text" and not config.text_field:
        table = read_table(source, config, ReadLog())
        if all(map(table.find, ("_id", "title", "text"))):
            return (each.texts[0] for each in _records(source, config, log))
    return read_texts(source, DataConfig(**vars(config)), log)


def _pair_columns(table: Table, config: TaskConfig) -> list[str]:
    """The columns of the query, its answer and any negatives. None, in a table of documents."""
    negatives = [column for column in table.columns if _NEGATIVE.fullmatch(fold(column))]
    if config.pair_field:
        first = config.text_field or table.find_any((*_QUERY_NAMES, *TEXT_NAMES)) or "query"
        named = table.require(first, "data.text_field")
        return [named, table.require(config.pair_field, "data.pair_field"), *negatives]
    if config.text_field:
        return []
    query, answer = table.find_any(_QUERY_NAMES), table.find_any(_ANSWER_NAMES)
    if not (query and answer):
        prose = [name for name in table.columns if any(map(is_prose, table.sample(name)))]
        if len(prose) > 1 and not table.find("text"):
            raise UserError(
                f"{table.origin} has the columns {table.listing()}. For pairs, call them 'query' "
                "and 'positive', or name them with --set data.text_field=NAME and --set "
                "data.pair_field=NAME. For raw documents, name only data.text_field."
            )
        return []
    return [query, answer, *negatives]


def _pairs(table: Table, columns: list[str], log: ReadLog) -> Iterator[Example]:
    query, answer, *others = columns
    log.use(table.origin.file, pairs=f"{query!r} and {answer!r}")
    label, labels = table.find_any(("label", "score", "is_duplicate", "gold_label")), set()
    for origin, fields in table:
        labels.add(label and label_key(str(fields[label])))
        if len(labels) > 1:
            raise UserError(
                f"{table.origin} has a column {label!r}, so not all of its pairs may belong "
                "together. Keep only those that do, and remove that column."
            )
        queries, answers = (_texts(fields[name], name, origin) for name in (query, answer))
        negatives = [text for name in others for text in _texts(fields[name], name, origin)]
        if len(negatives) > MOST_NEGATIVES:
            log.warn("negatives", f"{origin}: only the first {MOST_NEGATIVES} negatives are used.")
        if not queries or not answers:
            log.skip("pair that lacks a text", origin)
        for texts in ((first, second) for first in queries for second in answers):
            yield Example(origin, (*texts, *negatives[:MOST_NEGATIVES]), PAIR)


def _texts(cell: Any, column: str, origin: Origin) -> list[str]:
    items = cell if isinstance(cell, list) else [cell]
    if any(isinstance(item, list | dict) for item in items):
        raise UserError(f"{origin}: {column!r} is {cell!r:.40}. Give a text, or a list of texts.")
    return [str(item) for item in items if not is_missing(item)]


def _collection(source: str, training: bool) -> tuple[Folder, str | None] | None:
    """A BEIR folder, and its file of judgments. Training never takes those of dev or test."""
    if named := _QRELS.fullmatch(source):
        return Folder(named[1] or "."), source
    if source.startswith(("tfds:", "<")) or not (folder := Folder(source)).has("corpus.jsonl"):
        return None
    if not folder.has("queries.jsonl"):
        return None
    splits = [f"qrels/{name}.tsv" for name in (["train"] if training else ["dev", "test"])]
    split = next(filter(folder.has, splits), None)
    if not split and not training:
        raise UserError(
            f"{source} has no {' or '.join(splits)}. Give the file of judgments itself."
        )
    return folder, split and f"{folder}/{split}"


def _read_collection(
    folder: Folder, qrels: str | None, config: TaskConfig, log: ReadLog, training: bool
) -> list[Example]:
    documents = _by_id(_records(f"{folder}/corpus.jsonl", config, log))
    if not qrels:
        return [each._replace(target=DOCUMENT, id=None) for each in documents.values()]
    queries = _by_id(_records(f"{folder}/queries.jsonl", config, log))
    table = read_table(qrels, config, log)
    names = [table.find_any([x, x.replace("-", "_")]) for x in ("query-id", "corpus-id", "score")]
    if None in names:
        raise UserError(f"{table.origin} must be the header: query-id, corpus-id, score.")
    rows = [(origin, *(fields[str(name)] for name in names)) for origin, fields in table]
    gains: defaultdict[str, dict[str, float]] = defaultdict(dict)
    scores = parse_numbers([(row[0], row[3]) for row in rows], config.decimal)
    for (origin, query, document, _), gain in zip(rows, scores, strict=True):
        query, document = _id(query), _id(document)
        if query not in queries:
            raise UserError(f"{origin} judges the query {query!r}, which queries.jsonl lacks.")
        if gain > 0:
            gains[query][document] = gain
            if document not in documents:
                log.warn("missing", f"{origin}: corpus.jsonl lacks {document!r}, so it is a miss.")
    if not any(documents.keys() & judged.keys() for judged in gains.values()):
        raise UserError(f"{qrels} calls no document of {folder}/corpus.jsonl relevant.")
    if training:
        return [
            Example(queries[query].origin, queries[query].texts + documents[id].texts, PAIR)
            for query, judged in gains.items()
            for id in judged
            if id in documents
        ]
    asked = [queries[query]._replace(target=Query(judged)) for query, judged in gains.items()]
    return [*asked, *documents.values()]


def _records(source: str, config: ReadConfig, log: ReadLog) -> Iterator[Example]:
    """Each record's title and text, under its id."""
    table = read_table(source, config, log)
    id, text = table.find_any(("_id", "id")), table.require("text", "data.text_field")
    if not id:
        raise UserError(f"{table.origin} has no '_id'; it has {table.listing()}.")
    for origin, fields in table:
        parts = [x for c in (table.find("title"), text) if c for x in _texts(fields[c], c, origin)]
        yield Example(origin, (" ".join(parts),), CANDIDATE, _id(fields[id]))


def _by_id(examples: Iterator[Example]) -> dict[str, Example]:
    found: dict[str, Example] = {}
    for example in examples:
        if (first := found.setdefault(str(example.id), example)).texts != example.texts:
            raise UserError(f"{example.origin} has the same _id as {first.origin}. Change one.")
    return found


def _id(cell: Any) -> str:
    """A spreadsheet turns 7 into 7.0. Case does tell ids apart."""
    return label_key(str(cell)) if re.fullmatch(r"\d+\.0+", str(cell)) else str(cell)
