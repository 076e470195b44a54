"""Steps inside JAX: a primitive calls a `Host`, within a run. Its modules import JAX."""
