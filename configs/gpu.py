"""How to compute on a GPU. `docs/results.md` says what has run on one."""

from ml_collections import ConfigDict


def get_profile(length: int, width: int, layers: int, memory: int = 2**33) -> ConfigDict:
    return ConfigDict(
        {
            "dtype": "bfloat16",
            # Activations then take under half of what the state leaves: 72 rows of `base` in 32 GB.
            "microbatch_size": max(1, memory // (100 * length * width * layers)),
            "steps_per_call": 10 if width <= 256 else 1,  # a small step is bound by dispatch
            "attention": "fused",
            "remat": False,
            "scan": False,
        }
    )
