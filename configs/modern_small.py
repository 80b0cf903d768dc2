"""Our settings at the size of ELECTRA-Small. Untested at full length.

rtd pretrain --config modern_small --data TEXT --workdir runs/modern_small

The loss weights, repeat heads and optimizer are `tiny`'s, which were chosen on runs of minutes. The
selection rate, learning rate, batch and length are the paper's.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config("small")
    config.model.update(architecture="modern", embedding_width=None, dropout=0.0, repeat_heads=2)
    config.model.feed_forward_width = 640  # a gated layer has three matrices: near 8/3 of the width
    config.generator.update(width=None, layers=2)
    config.objective.update(discriminator_weight=5.0, correction_weight=1.0)
    config.optimizer.update(name="muon", beta2=0.98)
    return config
