"""Makes a released encoder better on your own text, in the time that you give it.

rtd pretrain --config adapt --init MODEL --data TEXT --workdir runs/adapted --set train.minutes=10

What is None here is chosen from the model and the budget. `docs/adapting.md` has the method.
"""

from ml_collections import ConfigDict

import rtd_jax


def get_config() -> ConfigDict:
    config = rtd_jax.get_config()
    config.model.update(dropout=0.0, keep_class=True)
    # Random tokens cost nothing to draw, and teach a released model as much as a generator's.
    config.generator.kind = "unigram"
    config.objective.update(selection_rate=0.3, softmax_size=1024)
    config.objective.update(
        discriminator_weight=2.0, correction_weight=1.0, same_document_weight=1.0
    )
    config.objective.vector_weight = 10.0  # which keeps a sentence encoder one
    config.optimizer.update(name="adamw", learning_rate=None, beta2=0.98, weight_decay=0.0)
    config.optimizer.token_rate_factor = 8.0  # a field is learned mostly by the words
    config.optimizer.epsilon = 1e-4  # or Adam makes full steps of the noise in faint gradients
    config.objective.start_share = 0.5
    config.train.update(steps=None, batch_size=None, sequence_length=None)
    config.tokenizer.update(transfer=None, kind=None, vocab_size=None, lowercase=None)
    config.tokenizer.context_weight = 2.0
    config.evaluation.rows = 128
    config.checkpoint.every_minutes = 5.0
    return config
