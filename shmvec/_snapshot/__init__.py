"""Save envs exactly, and load them again."""
