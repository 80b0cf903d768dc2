"""RTD as the Language AI Handbook teaches it. Minutes on a laptop; for study, not for use.

rtd pretrain --config handbook --data TEXT --workdir runs/handbook

The generator and the objective are the handbook's. The discriminator, the optimizer and the
length of the run are our own choices.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config()
    config.tokenizer.vocab_size = 4096
    config.model.update(layers=3, width=128, heads=4, max_positions=128, dropout=0.1)
    config.model.attention_dropout = None
    config.generator.update(layers=2, width=64, heads=2, feed_forward_width=256, max_positions=128)
    config.generator.update(embeddings="separate", output="linear")
    config.objective.update(selection="coin", selection_rate=0.15, mask_share=1.0)
    config.objective.update(sample_without_dropout=True, reduction="sum")
    config.optimizer.update(name="adamw", learning_rate=1e-3, warmup_steps=100)
    config.train.update(steps=1000, batch_size=32, sequence_length=64)
    config.evaluation.update(every_steps=250, rows=512)
    config.checkpoint.every_steps = 250
    config.log.every_steps = 50
    return config
