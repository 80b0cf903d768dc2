"""An encoder from scratch in an hour on a laptop.

rtd pretrain --config hour --data TEXT --workdir runs/hour

It is `tiny`, grown to suit the time. Most words are whole tokens, which a sampled softmax makes
affordable. It lower-cases, so for names and other entities set `tokenizer.lowercase=False`.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("tiny")
    config.tokenizer.update(vocab_size=16_384, lowercase=True)
    config.model.update(layers=4, width=192, heads=3, feed_forward_width=384, init_scale=0.05)
    config.generator.layers = 2
    config.objective.softmax_size = 1024
    config.optimizer.update(learning_rate=2.5e-3, warmup_steps=200)
    config.train.update(steps=None, minutes=60.0, batch_size=64)
    config.evaluation.update(every_steps=2000, rows=256)
    config.checkpoint.update(every_steps=10_000, every_minutes=5.0)
    return config
