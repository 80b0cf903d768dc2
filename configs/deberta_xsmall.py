"""DeBERTa-v3-xsmall, as in its paper (arXiv 2111.09543), for several hosts of TPUs or GPUs.

rtd pretrain --config deberta_xsmall --data TEXT --workdir runs/deberta

We have not run it at full length.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("deberta_base")
    config.model.update(width=384, heads=6)
    return config
