"""Replaced Token Detection (ELECTRA-style) pre-training in JAX and Flax.

The names in `__all__` are the public API. Every module below this one is private.
"""

import importlib
from typing import Any

# Loaded on first use, so that importing the package does not import JAX.
_HOMES = {
    "UserError": "errors",
    "get_config": "recipes",
    "train_tokenizer": "workflows.corpora",
    "prepare": "workflows.corpora",
    "pretrain": "workflows.pretraining",
    "finetune": "workflows.finetuning",
    "load": "workflows.model",
    "Model": "workflows.model",
    "Generator": "nn.networks",
    "Discriminator": "nn.networks",
    "RTD": "nn.pair",
    "mask_tokens": "objectives.masking",
    "sample_replacements": "objectives.corruption",
    "label_replacements": "objectives.corruption",
    "rtd_loss": "objectives.losses",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
