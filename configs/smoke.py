"""Seconds on any CPU. It shows that the whole path runs, and learns next to nothing.

rtd pretrain --config smoke --data TEXT --workdir runs/smoke
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config()
    config.tokenizer.vocab_size = 512
    config.model.update(layers=1, width=32, heads=2, max_positions=128)
    config.generator.width = 16
    config.optimizer.update(name="adamw", learning_rate=3e-3, warmup_steps=2)
    config.train.update(steps=20, batch_size=8, sequence_length=32)
    config.evaluation.update(every_steps=10, rows=32)
    config.checkpoint.every_steps = 10
    config.log.every_steps = 5
    return config
