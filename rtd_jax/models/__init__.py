"""The encoder families, each in a file of its own, and the network that they fill in."""
