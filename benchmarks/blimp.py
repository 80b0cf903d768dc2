"""Measures how often a model prefers the grammatical sentence of a BLiMP pair.

    python benchmarks/blimp.py MODEL FOLDER

FOLDER holds JSON lines files from the `data` folder of github.com/alexwarstadt/blimp. Chance is
0.5, and a tie counts as half. A discriminator is judged by `rtd score`, and a masked language model
by pseudo-log-likelihood. The second column ranks by the sum over tokens, not by the mean.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import jax
import numpy as np

from rtd_jax.inference.loading import load_model
from rtd_jax.inference.score import score
from rtd_jax.models.network import Network
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.models.stored import StoredModel
from rtd_jax.nn.layers import gather

ROWS = 128


@partial(jax.jit, static_argnums=0)
def log_probabilities(spec: NetworkSpec, mask_id: int, params, tokens, real, places) -> jax.Array:
    """Of the token at each row's place, while that is masked."""
    network, rows = Network(spec).bind({"params": params}), np.arange(len(tokens))
    hidden = network.encode(tokens.at[rows, places].set(mask_id), real)
    logits = network.guess(gather(hidden, places[:, None])).logits()[:, 0]
    return jax.nn.log_softmax(logits)[rows, tokens[rows, places]]


def token_scores(model: StoredModel, texts: list[str]) -> list[np.ndarray]:
    (spec, params), tokenizer = (model.network.spec, model.network.params), model.tokenizer
    if spec.head != "mlm":
        summed = bool(model.metadata.electric_rate)  # any other score is a mean
        found = [(len(each.tokens), each.score) for each in score(model, texts)]
        return [np.full(count, value / count if summed else value) for count, value in found]
    encoded = [tokenizer.add_special_tokens(ids)[0] for ids in tokenizer.encode(texts)]
    lengths = np.array(list(map(len, encoded)))
    tokens = np.stack([np.pad(ids, (0, lengths.max() - len(ids))) for ids in encoded])
    real = (np.arange(lengths.max()) < lengths[:, None]).astype(int)
    jobs = [(text, place) for text, length in enumerate(lengths) for place in range(1, length - 1)]
    run = partial(log_probabilities, spec, tokenizer.vocabulary.mask_id, jax.device_put(params))
    parts = np.resize(jobs, (-(-len(jobs) // ROWS), ROWS, 2)).transpose(0, 2, 1)
    found = np.concatenate([run(tokens[rows], real[rows], places) for rows, places in parts])
    return np.split(found, np.cumsum(lengths - 2))[:-1]


def accuracies(model: StoredModel, path: Path) -> np.ndarray:
    pairs = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    texts = [pair[field] for field in ("sentence_good", "sentence_bad") for pair in pairs]
    good, bad = np.split(np.array([[x.mean(), x.sum()] for x in token_scores(model, texts)]), 2)
    return (np.sign(good - bad).mean(0) + 1) / 2


def paradigms(model: Path | str, folder: Path) -> dict[str, np.ndarray]:
    loaded = load_model(model)
    rows = {path.stem: accuracies(loaded, path) for path in sorted(folder.glob("*.jsonl"))}
    return rows | {"all": np.mean(list(rows.values()), axis=0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if not any(arguments.folder.glob("*.jsonl")):
        parser.error(f"{arguments.folder} has no .jsonl files")
    print("| Paradigm | Mean over tokens | Sum over tokens |\n| --- | --- | --- |")
    for name, (by_mean, by_sum) in paradigms(arguments.model, arguments.folder).items():
        print(f"| {name} | {by_mean:.3f} | {by_sum:.3f} |")


if __name__ == "__main__":
    main()
