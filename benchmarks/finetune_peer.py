"""The PyTorch side of `finetune.py`: a plain loop with dynamic padding and fused AdamW."""

import json
import sys
from pathlib import Path

import torch
import transformers
from scipy.stats import spearmanr

COLUMNS = {
    "sst2": (["sentence"], "label", int),
    "stsb": (["sentence1", "sentence2"], "score", float),
}


def main(name: str, task: str, folder: str, out: str, *numbers: str) -> None:
    epochs, rate, batch_size, seed = map(json.loads, numbers)
    texts, label, kind = COLUMNS[task]
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.BertForSequenceClassification.from_pretrained(
        name, num_labels=2 if kind is int else 1
    )

    def read(file: str) -> dict[str, torch.Tensor]:
        lines = Path(folder, file).read_text(encoding="utf-8").rstrip("\n").split("\n")
        table = {head: cells for head, *cells in zip(*(x.split("\t") for x in lines), strict=True)}
        inputs = tokenizer(*map(table.get, texts), truncation=True, max_length=128, padding=True)
        inputs["labels"] = list(map(kind, table[label]))
        return {key: torch.tensor(value) for key, value in inputs.items()}

    def take(data: dict[str, torch.Tensor], rows: torch.Tensor) -> dict[str, torch.Tensor]:
        longest = int(data["attention_mask"][rows].sum(1).max())
        return {k: v[rows] if k == "labels" else v[rows, :longest] for k, v in data.items()}

    train, dev = read("train.tsv"), read("dev.tsv")
    steps = epochs * -(-len(train["labels"]) // batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), rate, eps=1e-6, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(len(train["labels"])).split(batch_size):
            model(**take(train, rows)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        model.eval()
        with torch.inference_mode():
            parts = torch.arange(len(dev["labels"])).split(batch_size)
            logits = torch.cat([model(**take(dev, rows)).logits for rows in parts])
    model.save_pretrained(out)
    if kind is int:
        print(json.dumps({"accuracy": (logits.argmax(1) == dev["labels"]).float().mean().item()}))
    else:
        print(json.dumps({"spearman": spearmanr(logits[:, 0], dev["labels"]).statistic}))


if __name__ == "__main__":
    main(*sys.argv[1:])
