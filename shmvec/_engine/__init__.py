"""Runs envs. This is its only door: nothing outside imports what is beneath it."""

from shmvec._engine.core import HOW_TO_SWITCH
from shmvec._engine.inherit.entropy import uncounted
from shmvec._engine.pool.options import PoolOptions
from shmvec._engine.pool.stats import Stats
from shmvec._engine.transport.ray_options import RayBackend

__all__ = ["HOW_TO_SWITCH", "PoolOptions", "RayBackend", "Stats", "uncounted"]
