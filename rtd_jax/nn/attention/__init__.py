"""Self-attention over packed rows: the mask, the plain path and the fused kernels."""
