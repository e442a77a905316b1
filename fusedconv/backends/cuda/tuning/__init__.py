"""The candidates for a convolution, their trials, the choice among them, and its cache."""
