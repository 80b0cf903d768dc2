"""What `rtd demo` trains: `tiny`, shortened and fitted to about 1.5 MB of text."""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("tiny")
    config.tokenizer.vocab_size = 2048
    config.data.heldout_share = 0.05
    config.optimizer.warmup_steps = 30
    config.train.steps = 600
    config.evaluation.update(every_steps=100, rows=256)
    return config
