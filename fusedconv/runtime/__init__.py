"""Runs frozen models: their entry points, plans, memory and replay."""
