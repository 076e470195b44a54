"""Normalise observations and rewards by their running statistics."""
