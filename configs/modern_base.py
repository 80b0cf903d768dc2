"""Our settings at the size of ELECTRA-Base. Untested at full length.

rtd pretrain --config modern_base --data TEXT --workdir runs/modern_base

It is `modern_small` with the width, learning rate, batch and length of `base`.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config, base = rtd_jax.get_config("modern_small"), rtd_jax.get_config("base")
    config.model.update(width=768, heads=12, feed_forward_width=2048)
    config.optimizer.learning_rate = base.optimizer.learning_rate
    config.train.update(base.train)
    return config
