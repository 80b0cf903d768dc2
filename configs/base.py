"""ELECTRA-Base, as in the paper, for a host of TPUs or GPUs.

rtd pretrain --config base --data TEXT --workdir runs/base

We have not run it at full length.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("small")
    config.model.update(width=768, heads=12, embedding_width=768)
    config.generator.width = 256
    config.optimizer.learning_rate = 2e-4
    config.train.update(steps=766_000, batch_size=256, sequence_length=512)
    return config
