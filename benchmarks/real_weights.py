"""Compares released models with transformers, from raw text to logits.

    python benchmarks/real_weights.py [MODEL...]

It downloads about 4 GB, and fails if a token id or a prediction differs.
"""

import argparse
import sys

import numpy as np
import torch
import transformers

from rtd_jax.data.pieces import Piece
from rtd_jax.hub.downloads import fetch
from rtd_jax.inference.forward import Forward
from rtd_jax.inference.loading import load_model
from rtd_jax.models.conversion import class_name

MODELS = [
    "google/bert_uncased_L-2_H-128_A-2",
    "google-bert/bert-base-uncased",
    "dslim/bert-base-NER",
    "answerdotai/ModernBERT-base",
    "distilbert/distilroberta-base",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
# Longer than the 129 tokens that a local layer of ModernBERT sees.
TEXT = (
    "Marie Curie left Warsaw for Paris in 1891, and studied physics at the Sorbonne. With Pierre "
    "Curie she found two elements, polonium and radium, in tonnes of ore from Bohemia. The Royal "
    "Swedish Academy of Sciences honoured her twice, in 1903 and in 1911. During the war she "
    "fitted lorries with X-ray machines and drove them to the front, often with her daughter "
    "Irène. Afterwards she crossed the Atlantic to collect a single gram of radium, bought by "
    "American women, from President Harding at the White House. Her notebooks are still so "
    "radioactive that the Bibliothèque nationale keeps them in boxes lined with lead, and readers "
    "must sign a waiver. In 1995 France moved her remains to the Panthéon, where she lies near "
    "Victor Hugo, Émile Zola and Voltaire."
)


def compare(name: str) -> bool:
    stored = load_model(name)
    spec, tokenizer = stored.network.spec, stored.tokenizer
    piece = Piece(*tokenizer.add_special_tokens(*tokenizer.encode([TEXT])))
    [ours] = Forward(spec, stored.network.params)([piece])

    folder = fetch(name)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    if piece.tokens.tolist() != inputs.input_ids[0].tolist():
        print(f"| `{name}` | the token ids differ |")
        return False
    model = getattr(transformers, class_name(spec)).from_pretrained(folder).eval()
    with torch.no_grad():
        theirs = model(**inputs)[0][0].numpy()
        exact = model.double()(**inputs)[0][0].numpy()
    ours = ours[0] if theirs.ndim == 1 else ours  # a whole text's logits are at its first token

    same = ours.argmax(-1) == theirs.argmax(-1)
    pairs = [(ours, theirs), (ours, exact), (theirs, exact)]
    differences = " | ".join(f"{np.abs(left - right).max():.1e}" for left, right in pairs)
    print(f"| `{name}` | {same.sum()} of {same.size} | {differences} |", flush=True)
    return bool(same.all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    names = parser.parse_args().models
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Model | Same prediction | Ours to theirs | Ours to float64 | Theirs to float64 |")
    print("| --- | --- | --- | --- | --- |")
    agreed = [compare(name) for name in names]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
