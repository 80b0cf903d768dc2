"""`tiny` against a trained, frozen generator, as in Fast-ELECTRA.

rtd pretrain --config frozen --init-generator MODEL --data TEXT --workdir runs/frozen

`docs/pretraining.md` has the method.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("tiny")
    config.generator.update(kind="frozen", layers=None)  # as deep as that of an `mlm` run
    config.objective.update(start_temperature=2.0, temperature_steps=config.train.steps // 10)
    return config
