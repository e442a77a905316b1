"""cuDNN: whether its version will do, and its plans."""
