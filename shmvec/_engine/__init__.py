"""Runs envs."""
