"""Our own tensor-core convolutions, for compute capability 9.0."""
