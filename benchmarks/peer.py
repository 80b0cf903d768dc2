"""The peer: RTD pre-training in PyTorch and transformers, as fast as stock parts allow.

The networks share their embeddings or use GDES, logits are computed at the selected positions only,
and the update is clipped, fused AdamW (with PyTorch's Muon, if the recipe has Muon). Where we
compute in bfloat16, it runs under autocast. `race.py` and `gpu.py` give it the recipe.
"""

import json
import resource
import statistics
import sys
import time
from itertools import pairwise

import torch
import transformers
from torch.nn import functional

MASK_ID, FIRST_WORD = 3, 4


def electra_config(spec: dict) -> transformers.ElectraConfig:
    return transformers.ElectraConfig(
        **sizes(spec),
        embedding_size=spec["embedding_width"],
        hidden_dropout_prob=spec["dropout"],
        attention_probs_dropout_prob=spec["attention_dropout"],
    )


def modern_config(spec: dict) -> transformers.ModernBertConfig:
    local = [layer in spec["local_layers"] for layer in range(spec["layers"])]
    special = ("pad", "bos", "eos", "cls", "sep")
    return transformers.ModernBertConfig(
        **sizes(spec),
        **{f"{name}_token_id": 0 for name in special},
        layer_types=["sliding_attention" if each else "full_attention" for each in local],
        local_attention=2 * spec["local_window"],
        embedding_dropout=spec["dropout"],
        mlp_dropout=spec["dropout"],
        attention_dropout=spec["attention_dropout"],
    )


def deberta_config(spec: dict) -> transformers.DebertaV2Config:
    return transformers.DebertaV2Config(
        **sizes(spec),
        hidden_dropout_prob=spec["dropout"],
        attention_probs_dropout_prob=spec["attention_dropout"],
        relative_attention=True,
        position_biased_input=False,
        position_buckets=spec["buckets"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        pos_att_type=["p2c", "c2p"],
    )


def sizes(spec: dict) -> dict[str, int]:
    return {
        "vocab_size": spec["vocab_size"],
        "hidden_size": spec["width"],
        "num_hidden_layers": spec["layers"],
        "num_attention_heads": spec["heads"],
        "intermediate_size": spec["feed_forward_width"],
    }


def masked_model(spec: dict) -> tuple[torch.nn.Module, torch.nn.Sequential]:
    """An encoder, and the head that guesses tokens."""
    if spec["family"] == "modernbert":
        model = transformers.ModernBertForMaskedLM(modern_config(spec))
        return model.model, torch.nn.Sequential(model.head, model.decoder)
    if spec["family"] == "deberta-v2":
        model = transformers.DebertaV2ForMaskedLM(deberta_config(spec))
        head = model.cls.predictions
        return model.deberta, torch.nn.Sequential(head.transform, head.decoder)
    model = transformers.ElectraForMaskedLM(electra_config(spec))
    return model.electra, torch.nn.Sequential(model.generator_predictions, model.generator_lm_head)


class Pair(torch.nn.Module):
    def __init__(self, pair: dict, objective: dict, gdes: bool) -> None:
        super().__init__()
        spec, self.objective = pair["discriminator"], objective
        self.generator, self.guess = masked_model(pair["generator"])
        self.discriminator, correct = masked_model(spec)
        self.gdes = gdes  # under which the discriminator's own table is the residual
        if not gdes:
            self.discriminator.embeddings = self.generator.embeddings
        is_deberta = spec["family"] == "deberta-v2"
        self.norm = torch.nn.LayerNorm(spec["width"]) if is_deberta else None
        correct[1].weight = self.guess[1].weight
        self.correct = correct if objective["correction_weight"] else None
        # `ElectraForPreTraining` is that encoder and this head.
        self.detect = transformers.models.electra.modeling_electra.ElectraDiscriminatorPredictions(
            electra_config(spec)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # The rows are full, so no attention mask is passed. ModernBERT makes one for its windows.
        count = round(self.objective["selection_rate"] * tokens.shape[1])
        positions = torch.rand(tokens.shape, device=tokens.device).topk(count).indices
        originals = tokens.gather(1, positions)
        hide = torch.rand(positions.shape, device=tokens.device) < self.objective["mask_share"]
        masked = tokens.scatter(1, positions, torch.where(hide, MASK_ID, originals))

        def logits_of(head: torch.nn.Module, hidden: torch.Tensor) -> torch.Tensor:
            hidden = hidden.gather(1, positions[..., None].expand(-1, -1, hidden.shape[-1]))
            return head(hidden).flatten(0, 1).float()

        logits = logits_of(self.guess, self.generator(masked).last_hidden_state)
        loss = functional.cross_entropy(logits, originals.flatten())

        with torch.no_grad():  # by the inverse CDF, which is faster here than torch.multinomial
            ends = logits.softmax(-1).cumsum(-1)
            draws = torch.rand(len(ends), 1, device=ends.device) * ends[:, -1:]
            samples = torch.searchsorted(ends, draws).clamp(max=ends.shape[1] - 1)
        corrupted = tokens.scatter(1, positions, samples.view_as(positions))

        embedded = self.discriminator.get_input_embeddings()(corrupted)
        if self.gdes:
            embedded = embedded + self.generator.get_input_embeddings()(corrupted).detach()
        hidden = self.discriminator(inputs_embeds=embedded).last_hidden_state
        seen = hidden if self.norm is None else self.norm(hidden + hidden[:, :1])
        labels = (corrupted != tokens).float()
        detection = functional.binary_cross_entropy_with_logits(self.detect(seen).float(), labels)
        loss = loss + self.objective["discriminator_weight"] * detection
        if self.correct is not None:
            correction = functional.cross_entropy(
                logits_of(self.correct, hidden), originals.flatten()
            )
            loss = loss + self.objective["correction_weight"] * correction
        return loss


class Training:
    def __init__(self, task: dict) -> None:
        self.task, self.device = task, task["device"]
        self.on_gpu = self.device == "cuda"
        torch.manual_seed(0)
        if (
            self.on_gpu and task["autocast"]
        ):  # TensorFloat-32 for what autocast leaves in float32, as in JAX
            torch.set_float32_matmul_precision("high")
        self.model = Pair(task["pair"], task["objective"], task["gdes"]).to(self.device).train()
        matrices, rest = [], []
        for name, weight in self.model.named_parameters():
            by_muon = task["optimizer"] == "muon" and ".layer" in name and weight.ndim == 2
            (matrices if by_muon else rest).append(weight)
        self.optimizers = [torch.optim.AdamW(rest, 1e-5, eps=1e-6, fused=True)]
        self.optimizers += [torch.optim.Muon(matrices, 1e-5)] if matrices else []
        # CUDA graphs overwrite the gradients that a later microbatch would add to.
        mode = "reduce-overhead" if self.on_gpu and task["microbatches"] == 1 else None
        self.forward = torch.compile(self.model, mode=mode) if task["compile"] else self.model

    def step(self) -> None:
        task = self.task
        size = task["pair"]["generator"]["vocab_size"]
        tokens = torch.randint(FIRST_WORD, size, task["shape"], pin_memory=self.on_gpu)
        for part in tokens.to(self.device, non_blocking=True).chunk(task["microbatches"]):
            with torch.autocast(self.device, torch.bfloat16, enabled=task["autocast"]):
                loss = self.forward(part)
            (loss / task["microbatches"]).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def measure(self, steps: int) -> dict:
        """On a GPU the host runs ahead, and events in the stream tell the time."""
        if self.on_gpu:
            self.step()  # so that the queue is full when the clock starts
        marks = [self._mark()]
        for _ in range(steps):
            self.step()
            marks.append(self._mark())
        if self.on_gpu:
            torch.cuda.synchronize()
            durations = [begin.elapsed_time(end) / 1e3 for begin, end in pairwise(marks)]
            memory = torch.cuda.max_memory_allocated()
        else:
            durations = [end - begin for begin, end in pairwise(marks)]
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            memory *= 1 if sys.platform == "darwin" else 2**10
        return {
            "step_seconds": statistics.median(durations),
            "peak_memory_mb": memory / 2**20,
            "device": torch.cuda.get_device_name() if self.on_gpu else "cpu",
            "version": f"torch {torch.__version__}, transformers {transformers.__version__}",
        }

    def _mark(self) -> float | torch.cuda.Event:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


if __name__ == "__main__":
    training = Training(json.loads(sys.argv[1]))
    print(json.dumps(training.measure(2)), flush=True)
    for line in sys.stdin:
        print(json.dumps(training.measure(int(line))), flush=True)
