"""Networks to and from Hugging Face folders, with neither torch nor transformers."""

from rtd_jax.hub.configs import class_name, to_config
from rtd_jax.hub.downloads import fetch, is_hub_name
from rtd_jax.hub.networks import Network, read_network, to_tensors, write_network

__all__ = [
    "Network",
    "class_name",
    "fetch",
    "is_hub_name",
    "read_network",
    "to_config",
    "to_tensors",
    "write_network",
]
