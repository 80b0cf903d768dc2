"""ELECTRA-Small, as in the paper, for one GPU or TPU.

rtd pretrain --config small --data TEXT --workdir runs/small

We have not run it at full length.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config()
    config.model.update(layers=12, width=256, heads=4, embedding_width=128)
    config.generator.width = 64
    config.optimizer.update(name="paper_adam", learning_rate=5e-4, warmup_steps=10_000)
    config.train.update(steps=1_000_000, batch_size=128, sequence_length=128)
    return config
