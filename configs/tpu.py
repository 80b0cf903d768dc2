"""How to compute on a TPU. It has not run on one."""

from ml_collections import ConfigDict


def get_profile(length: int, width: int, layers: int, memory: int = 2**33) -> ConfigDict:
    return ConfigDict(
        {
            "dtype": "bfloat16",
            "microbatch_size": max(1, memory // (100 * length * width * layers)),
            "steps_per_call": 10 if width <= 256 else 1,  # a small step is bound by dispatch
            "attention": "fused",
            "remat": False,
            "scan": layers > 12,  # deep stacks take long to compile unrolled
        }
    )
