"""What models that were pickled in format 1 name."""
