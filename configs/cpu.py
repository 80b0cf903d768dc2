"""How to compute on a CPU."""

from ml_collections import ConfigDict


def get_profile(length: int, width: int, layers: int, memory: int = 0) -> ConfigDict:
    return ConfigDict(
        {
            "dtype": "float32",
            # A layer's activations then stay near the cache: 4 rows of 128 for `small`.
            "microbatch_size": max(1, 2**17 // (length * width)),
            "steps_per_call": 1,
            "attention": "plain",
            "remat": False,
            "scan": False,  # a loop over layers compiles faster, but runs slower on a CPU
        }
    )
