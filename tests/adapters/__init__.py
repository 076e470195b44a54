"""Tests against the real frameworks. `make test-all` installs them."""

import importlib
import os

import pytest


def require(module):
    """Skip the calling module without this package, unless a skip must count as a failure."""
    if os.environ.get("CI") or os.environ.get("SHMVEC_NO_SKIPS"):
        return importlib.import_module(module)
    return pytest.importorskip(module)
