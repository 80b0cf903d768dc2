"""Finding the devices, and settling the hardware settings for them."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from rtd_jax.config.recipes import with_profile
from rtd_jax.config.request import AnyRunConfig
from rtd_jax.errors import UserError
from rtd_jax.training import hosts

log = logging.getLogger(__name__)

_INSTALL = {
    "gpu": 'pip install "jax[cuda13]" (or "jax[cuda12]", for a V100 or a driver before 580).',
    "tpu": 'pip install "jax[tpu]"',
}


def find_platform(wanted: str | None) -> Any:
    """Joins the hosts and gives the platform. It refuses one other than `wanted`."""
    if wanted == "cpu" and not _platforms_are_set():
        jax.config.update("jax_platforms", "cpu")  # this has no effect once JAX has started
    hosts.connect()
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        raise UserError(f"JAX could not start its devices: {error}") from None
    if wanted in (None, found):
        if found == "cpu" and wanted is None and _has_hidden_gpu():
            log.warning(f"This machine has a GPU that JAX cannot use. Try: {_INSTALL['gpu']}")
        return found
    remedy = (
        f"Install its JAX build with: {_INSTALL[wanted]}"
        if wanted in _INSTALL
        else "Start Python with JAX_PLATFORMS=cpu"
    )
    raise UserError(
        f"The config is for a {str(wanted).upper()}, but JAX found only the {found.upper()}. "
        f"{remedy}  To run on the {found.upper()}, use --config RECIPE:{found}."
    )


def _platforms_are_set() -> bool:
    return bool(jax.config.values["jax_platforms"])


def _has_hidden_gpu() -> bool:
    return Path("/dev/nvidia0").exists() and not _platforms_are_set()


def with_hardware(config: AnyRunConfig, parameters: int, **sizes: int) -> AnyRunConfig:
    """Fills in the hardware settings that the user left open, for a length, width and layers."""
    platform = find_platform(config.hardware.platform)
    # In float32, a weight has a gradient and two moments. fsdp splits those, and keeps a share.
    each = 8 + 12 / jax.device_count() if config.parallel.mode == "fsdp" else 16
    room = max(0, device_memory() - int(each * parameters))
    return replace(config, hardware=with_profile(config.hardware, platform, **sizes, memory=room))


def device_memory() -> int:
    """Bytes, as the first host has them, so that all hosts choose alike."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return int(hosts.on_primary(lambda: stats.get("bytes_limit", 2**33)))
