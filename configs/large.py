"""ELECTRA-Large, as in the paper, for several hosts of TPUs or GPUs.

rtd pretrain --config large --data TEXT --workdir runs/large

We have not run it at full length.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("base")
    config.model.update(layers=24, width=1024, heads=16, embedding_width=1024)
    config.generator.width = 256
    config.objective.selection_rate = 0.25
    config.train.update(steps=400_000, batch_size=2048)
    return config
