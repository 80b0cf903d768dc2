"""The typed settings, and the recipes and `--set` values that they come from."""
