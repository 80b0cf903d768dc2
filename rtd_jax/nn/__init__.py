"""The networks, in Flax Linen. `rtd_jax.batch` has the legend of axis letters."""
