"""Turns one real call of a module into a graph, and the guards that keep it true."""
