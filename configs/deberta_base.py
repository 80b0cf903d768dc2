"""DeBERTa-v3-base, as in its paper (arXiv 2111.09543), for several hosts of TPUs or GPUs.

rtd pretrain --config deberta_base --data TEXT --workdir runs/deberta

We have not run it at full length. `docs/reference.md` says where it departs from the paper.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config()
    config.tokenizer.update(kind="unigram", vocab_size=128_000)
    config.model.update(architecture="deberta", layers=12, width=768, heads=12)
    config.generator.update(layers=6, embeddings="gdes")
    config.objective.mask_share = 1.0
    config.optimizer.update(name="adamw", learning_rate=6e-4, warmup_steps=10_000, beta2=0.98)
    config.train.update(steps=500_000, batch_size=8192, sequence_length=512)
    return config
