import numpy as np
import pytest

import shmvec


@pytest.fixture(params=["linux", pytest.param("portable", marks=pytest.mark.slow)])
def platform(request, monkeypatch):
    """Run a test once more without the calls that macOS lacks."""
    if request.param == "portable":
        monkeypatch.setenv("SHMVEC_PORTABLE", "1")


@pytest.fixture(params=["arrays", pytest.param("lists", marks=pytest.mark.slow)])
def both_forms_of_actions(request, monkeypatch):
    """A list is pickled, while an array takes the quickest way."""
    form = np.array if request.param == "arrays" else list
    step = shmvec.AsyncVectorEnv.step
    monkeypatch.setattr(shmvec.AsyncVectorEnv, "step", lambda envs, rows: step(envs, form(rows)))
