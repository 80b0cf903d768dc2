"""DeBERTa-v3-large, as in its paper (arXiv 2111.09543), for several hosts of TPUs or GPUs.

rtd pretrain --config deberta_large --data TEXT --workdir runs/deberta

We have not run it at full length.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("deberta_base")
    config.model.update(layers=24, width=1024, heads=16)
    config.generator.layers = 12
    config.optimizer.learning_rate = 3e-4
    return config
