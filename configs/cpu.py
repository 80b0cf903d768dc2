"""How to compute on a CPU."""

from pathlib import Path

from ml_collections import ConfigDict


def _has_bfloat16() -> bool:
    about = Path("/proc/cpuinfo")
    return about.exists() and "avx512_bf16" in about.read_text(encoding="utf-8").split()


def get_profile(length: int, width: int, layers: int, memory: int = 0) -> ConfigDict:
    return ConfigDict(
        {
            # Only products gain from bfloat16, and a narrow network spends little time in them.
            "dtype": "bfloat16" if width >= 128 and _has_bfloat16() else "float32",
            # A narrow layer's activations then stay near the cache. But each microbatch adds up
            # all gradients, and with under 1,024 tokens that costs more than the cache saves.
            "microbatch_size": max(1, max(2**17 // width, 1024) // length),
            "steps_per_call": 1,
            "attention": "plain",
            "remat": False,
            "scan": False,  # a loop over layers compiles faster, but runs slower on a CPU
        }
    )
