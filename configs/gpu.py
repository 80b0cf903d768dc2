"""How to compute on a GPU. Sized by arithmetic for 16 GB, and not yet tuned on one."""

from ml_collections import ConfigDict


def get_profile(length: int, width: int, layers: int) -> ConfigDict:
    return ConfigDict(
        {
            "dtype": "bfloat16",
            # About 6 GB of activations: 256 rows of 128 for `small`, 21 of 512 for `base`.
            "microbatch_size": max(1, 3 * 2**25 // (length * width * layers)),
            "remat": False,
            "scan": False,
        }
    )
