"""Electric at the size of `tiny`: a model whose score is a pseudo-log-likelihood.

rtd pretrain --config electric --data TEXT --workdir runs/electric

`docs/pretraining.md` has the method.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("tiny")
    config.objective.name = "electric"
    return config
