"""Fine-tunes BERT-Tiny on a multi-label task in plain PyTorch, for `rtd finetune` to match.

    python benchmarks/multilabel_peer.py TRAIN.jsonl DEV.jsonl [--rates 1e-3 3e-3] [--epochs 40]

Records have a `text` and a list of `labels`. As in our task, each label's bias starts at its
frequency, and the score is micro F1 at the best epoch and the best threshold.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

MODEL, BATCH = "google/bert_uncased_L-2_H-128_A-2", 32


def best_f1(train: list[dict], dev: list[dict], rate: float, epochs: int, seed: int) -> float:
    torch.manual_seed(seed)
    names = sorted({label for record in train + dev for label in record["labels"]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.BertForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(names), problem_type="multi_label_classification"
    )

    def tensors(records: list[dict]) -> dict[str, torch.Tensor]:
        inputs = tokenizer([x["text"] for x in records], padding=True, return_tensors="pt")
        flags = [[float(name in x["labels"]) for name in names] for x in records]
        return {**inputs, "labels": torch.tensor(flags)}

    model.classifier.bias.data = tensors(train)["labels"].mean(0).logit(eps=1e-4)
    held, steps, best = tensors(dev), epochs * -(-len(train) // BATCH), 0.0
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(len(train)).split(BATCH):
            model(**tensors([train[row] for row in rows])).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        with torch.inference_mode():
            probabilities = model.eval()(**held).logits.sigmoid()
        said, true = probabilities > torch.arange(5, 96)[:, None, None] / 100, held["labels"] > 0
        scores = 2 * (said & true).sum((1, 2)) / (said.sum((1, 2)) + true.sum())
        best = max(best, scores.max().item())
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3])
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train, dev = ([json.loads(x) for x in f.read_bytes().splitlines()] for f in arguments.files)
    runs = {x: best_f1(train, dev, x, arguments.epochs, arguments.seed) for x in arguments.rates}
    print(json.dumps(runs))


if __name__ == "__main__":
    main()
