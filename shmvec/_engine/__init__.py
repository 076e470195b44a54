"""Runs envs. This is its only door: nothing outside imports what is beneath it."""

from shmvec._engine.core import HOW_TO_SWITCH
from shmvec._engine.inherit.entropy import uncounted
from shmvec._engine.inherit.reach import is_known
from shmvec._engine.pool.drives import Drive
from shmvec._engine.pool.files import nameless_file
from shmvec._engine.pool.history import Record
from shmvec._engine.pool.jobs import Call, Job, Outcome, ResetOptions
from shmvec._engine.pool.options import PoolOptions, Threaded
from shmvec._engine.pool.pool import Form, Pool, closed_on_error
from shmvec._engine.pool.requests import SHOW_ROW
from shmvec._engine.pool.stats import Stats
from shmvec._engine.transport.ray_options import RayBackend
from shmvec._engine.wire.messages import Result
from shmvec._engine.worker.building import Description
from shmvec._engine.worker.crew import Crew
from shmvec._engine.worker.effects import Method
from shmvec._engine.worker.seat import Seat

__all__ = [
    "HOW_TO_SWITCH",
    "SHOW_ROW",
    "Call",
    "Crew",
    "Description",
    "Drive",
    "Form",
    "Job",
    "Method",
    "Outcome",
    "Pool",
    "PoolOptions",
    "RayBackend",
    "Record",
    "ResetOptions",
    "Result",
    "Seat",
    "Stats",
    "Threaded",
    "closed_on_error",
    "is_known",
    "nameless_file",
    "uncounted",
]
