"""The memory and the descriptors that a pool's local processes share."""
