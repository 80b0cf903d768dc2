"""How to compute on a TPU. Sized by arithmetic for 16 GB a chip, and not yet tuned on one."""

from ml_collections import ConfigDict


def get_profile(length: int, width: int, layers: int) -> ConfigDict:
    return ConfigDict(
        {
            "dtype": "bfloat16",
            "microbatch_size": max(1, 3 * 2**25 // (length * width * layers)),
            "remat": False,
            "scan": layers > 12,  # deep stacks take long to compile unrolled
        }
    )
