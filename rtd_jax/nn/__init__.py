"""What the families share, in Flax Linen. `data.batch` has the legend of axis letters."""
