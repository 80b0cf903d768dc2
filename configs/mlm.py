"""Masked language modelling at the size of `tiny`: the baseline.

rtd pretrain --config mlm --data TEXT --workdir runs/mlm

`docs/pretraining.md` has the method.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("tiny")
    config.objective.update(name="mlm", correction_weight=0.0)
    config.optimizer.learning_rate = 1e-3
    config.train.steps = 2350  # in the time of `tiny`'s
    return config
