"""Alternates our embedding task's training with sentence-transformers', on the same pairs.

    python benchmarks/embedding_race.py BEIR_FOLDER [--model MODEL]

A pair is 6 to 20 words of a document and 30 to 60 others. Both sides tokenize beforehand, and train
in batches of 64 with AdamW, clipping and no dropout. The peer is a bare loop without its Trainer,
in float32 and under bfloat16 autocast. Compiling is not timed. Run nothing else meanwhile.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from rtd_jax.cli import process
from rtd_jax.config.parsing import update
from rtd_jax.config.request import Request
from rtd_jax.inference.loading import load_model
from rtd_jax.runs.task_data import TaskFiles
from rtd_jax.runs.task_start import new_start
from rtd_jax.tasks.catalog import default_config
from rtd_jax.tasks.embedding import EMBEDDING

BATCH, BATCHES, STEPS, ROUNDS = 64, 32, 8, 7


def pairs_from(folder: Path) -> list[dict[str, str]]:
    lines = (folder / "corpus.jsonl").read_text(encoding="utf-8").split("\n")
    documents, draw = [json.loads(x)["text"].split() for x in lines if x], random.Random(0)

    def stretch(words: list[str], size: int) -> str:
        return " ".join(words[draw.randrange(max(1, len(words) - size)) :][:size])

    return [
        {"query": stretch(x, draw.randint(6, 20)), "positive": stretch(x, draw.randint(30, 60))}
        for x in draw.choices(documents, k=BATCH * BATCHES)
    ]


def ours(name: str, pairs: list[dict[str, str]]) -> Iterator[None]:
    model = load_model(name)
    config = default_config("embedding", model.network.spec)
    request = Request(update(config, EMBEDDING.defaults_for(model.metadata)), given=())
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "pairs.json")
        file.write_text(json.dumps(pairs))
        start = new_start("embedding", model, TaskFiles(str(file), []), request)
    state = start.trainer.init(0, start.weights)
    for first in itertools.count(0, STEPS):
        for step in range(first, first + STEPS):
            state, _ = start.trainer.step(state, start.batches.batch(0, step, start.trainer.rows))
        jax.block_until_ready(state)
        yield


def peer(name: str, pairs: list[dict[str, str]], autocast: bool) -> Iterator[None]:
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = SentenceTransformer(name, device="cpu", config_kwargs=no_dropout).train()
    loss = MultipleNegativesRankingLoss(model, scale=10)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batches = itertools.cycle(
        [
            [model.preprocess([x[side] for x in pairs[first:][:BATCH]]) for side in pairs[0]]
            for first in range(0, len(pairs), BATCH)
        ]
    )
    while True:
        for batch in itertools.islice(batches, STEPS):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                value = loss([dict(side) for side in batch], None)
            value.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    arguments = parser.parse_args()
    process.set_up()
    process.keep_step_memory()
    work = arguments.model, pairs_from(arguments.folder)
    runs = {"rtd_jax": ours(*work), "float32": peer(*work, False), "bfloat16": peer(*work, True)}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + ROUNDS):
        for name, run in runs.items():
            began = time.perf_counter()
            next(run)
            seconds[name].append((time.perf_counter() - began) / STEPS)
    for name, own in seconds.items():
        ratios = [a / b for a, b in zip(own[1:], seconds["rtd_jax"][1:], strict=True)]
        print(
            f"{name:10}{statistics.median(own[1:]):7.3f} s a step, {statistics.median(ratios):.2f} "
            f"× our time ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
