"""Our settings at the size of ELECTRA-Base. Untested at full length.

rtd pretrain --config modern_base --data TEXT --workdir runs/modern_base
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("base")
    width = config.model.width
    config.model.update(architecture="modern", embedding_width=None, dropout=0.0)
    config.model.feed_forward_width = width * 8 // 3 // 128 * 128
    config.generator.update(width=None, layers=2)
    config.objective.update(discriminator_weight=5.0, correction_weight=1.0)
    config.optimizer.update(name="muon", beta2=0.98)
    return config
