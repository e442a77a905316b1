"""Compiles kernels at their first use, caches them and launches them."""
