"""How to compute on a GPU. Sized by arithmetic for 16 GB, and not yet tuned on one."""

from ml_collections import ConfigDict


def get_profile(length: int, width: int, layers: int, memory: int = 2**33) -> ConfigDict:
    return ConfigDict(
        {
            "dtype": "bfloat16",
            # About 6 GB of activations: 256 rows of 128 for `small`, 21 of 512 for `base`.
            "microbatch_size": max(1, memory // (100 * length * width * layers)),
            "steps_per_call": 10 if width <= 256 else 1,  # a small step is bound by dispatch
            "attention": "fused",
            "remat": False,
            "scan": False,
        }
    )
