"""The peer: ELECTRA pre-training in PyTorch and transformers, as fast as stock parts allow.

The networks share their embeddings, logits are computed at the selected positions only, and the
update is clipped, fused AdamW. It prints one JSON object. `compare.py` runs it.
"""

import argparse
import json
import resource
import statistics
import time

import torch
from torch.nn import functional
from transformers import ElectraConfig, ElectraForMaskedLM, ElectraForPreTraining

# Layers, width, embedding width, the generator's width, and the share of tokens selected.
SIZES = {
    "smoke": (1, 32, 32, 16, 0.15),
    "small": (12, 256, 128, 64, 0.15),
    "base": (12, 768, 768, 256, 0.15),
}
MASK_ID, FIRST_WORD = 3, 4


class Electra(torch.nn.Module):
    def __init__(self, size: str, vocab_size: int) -> None:
        super().__init__()
        layers, width, embedding_width, generator_width, self.rate = SIZES[size]

        def config(width: int) -> ElectraConfig:
            return ElectraConfig(
                vocab_size=vocab_size,
                embedding_size=embedding_width,
                hidden_size=width,
                num_hidden_layers=layers,
                num_attention_heads=max(1, width // 64),
                intermediate_size=4 * width,
                hidden_dropout_prob=0.1,
                attention_probs_dropout_prob=0.1,
            )

        self.generator = ElectraForMaskedLM(config(generator_width))
        self.discriminator = ElectraForPreTraining(config(width))
        self.discriminator.electra.embeddings = self.generator.electra.embeddings

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # The rows are full, so no attention mask is passed: that is the peer's fastest path.
        count = round(self.rate * tokens.shape[1])
        positions = torch.rand(tokens.shape, device=tokens.device).topk(count).indices
        originals = tokens.gather(1, positions)
        hide = torch.rand(positions.shape, device=tokens.device) < 0.85
        masked = tokens.scatter(1, positions, torch.where(hide, MASK_ID, originals))

        hidden = self.generator.electra(masked).last_hidden_state
        hidden = hidden.gather(1, positions[..., None].expand(-1, -1, hidden.shape[-1]))
        logits = self.generator.generator_lm_head(self.generator.generator_predictions(hidden))
        logits = logits.flatten(0, 1).float()
        generator_loss = functional.cross_entropy(logits, originals.flatten())

        with torch.no_grad():  # by the inverse CDF, which is faster here than torch.multinomial
            ends = logits.softmax(-1).cumsum(-1)
            draws = torch.rand(len(ends), 1, device=ends.device) * ends[:, -1:]
            samples = torch.searchsorted(ends, draws).clamp(max=ends.shape[1] - 1)
        corrupted = tokens.scatter(1, positions, samples.view_as(positions))

        detected = self.discriminator(corrupted).logits.float()
        labels = (corrupted != tokens).float()
        return generator_loss + 50 * functional.binary_cross_entropy_with_logits(detected, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--vocab-size", type=int, default=30_522)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--microbatches", type=int, default=1)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    device, on_gpu = arguments.device, arguments.device == "cuda"

    torch.manual_seed(0)
    model = Electra(arguments.size, arguments.vocab_size).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, eps=1e-6, fused=True)
    forward = torch.compile(model) if arguments.compile else model

    durations = []
    for _ in range(2 + arguments.steps):
        began = time.perf_counter()
        tokens = torch.randint(FIRST_WORD, arguments.vocab_size, (arguments.rows, arguments.length))
        for part in tokens.to(device).chunk(arguments.microbatches):
            with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
                loss = forward(part)
            (loss / arguments.microbatches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - began)

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
    result = {
        "step_seconds": statistics.median(durations[2:]),
        "peak_memory_mb": (torch.cuda.max_memory_allocated() if on_gpu else resident) / 2**20,
        "parameters": sum(weight.numel() for weight in model.parameters()),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
