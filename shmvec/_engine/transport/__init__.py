"""Transports carry requests to groups of envs, and their replies back."""
