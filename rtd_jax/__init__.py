"""Replaced Token Detection (ELECTRA-style) pre-training in JAX and Flax."""
