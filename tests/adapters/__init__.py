"""Tests against the real frameworks. `make test-all` installs them."""

import importlib
import os
from types import MappingProxyType

import pytest

from tests.support.envs import Faulty


def require(module):
    """Skip the calling module without this package, unless a skip must count as a failure."""
    if os.environ.get("CI") or os.environ.get("SHMVEC_NO_SKIPS"):
        return importlib.import_module(module)
    return pytest.importorskip(module)


class Impostor(Faulty):
    """Its infos have the keys under which shmvec tells of lost, first, padding and final rows."""

    self_contained = True
    CLAIMS = MappingProxyType({"restarted": True, "first": True, "active": False, "final_obs": -1})

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options=options)[0], dict(self.CLAIMS)

    def step(self, action):
        return *super().step(action)[:4], dict(self.CLAIMS)
