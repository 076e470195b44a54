"""Gymnasium's face on any source: the pool, shards, and stacks of wrappers."""
