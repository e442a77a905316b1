"""A file for each family of our kernels: where it applies, and how to launch it."""
