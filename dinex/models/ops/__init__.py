"""Packing, attention and CPU kernels."""
