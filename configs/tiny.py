"""An encoder that learns in minutes on a laptop.

rtd pretrain --config tiny --data TEXT --workdir runs/tiny

The paper's recipe learns almost nothing in that time. This one has modern blocks with repeat heads,
Muon, a light discriminator weight and the correction loss. They were chosen on short runs, which
say nothing about long ones. It keeps case, which taggers need.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config()
    config.tokenizer.vocab_size = 4096
    config.model.update(architecture="modern", layers=3, width=128, heads=2, dropout=0.0)
    config.model.feed_forward_width = 256
    # Both make attention find a word's neighbours sooner, which matters in so short a run.
    config.model.update(local_window=4, init_scale=0.06)
    config.model.repeat_heads = 2  # without them, it cannot learn to compare two sentences
    config.generator.layers = 1
    config.objective.update(selection_rate=0.3, discriminator_weight=5.0, correction_weight=1.0)
    config.optimizer.update(name="muon", learning_rate=4e-3, warmup_steps=100, beta2=0.98)
    config.train.update(steps=1600, batch_size=32, sequence_length=64)
    config.evaluation.update(every_steps=250, rows=512)
    config.checkpoint.every_steps = 250
    config.log.every_steps = 50
    return config
