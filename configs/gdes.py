"""`tiny` with DeBERTaV3's gradient-disentangled embedding sharing.

rtd pretrain --config gdes --data TEXT --workdir runs/gdes

`docs/pretraining.md` has the method.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("tiny")
    config.generator.embeddings = "gdes"
    return config
