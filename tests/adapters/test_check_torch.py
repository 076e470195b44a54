"""`shmvec.check` and torch's global generator, of which a process has one."""

import pytest

from tests.adapters import require

torch = require("torch")

from tests.features.test_check import SHARED, checked, kind


@pytest.mark.slow
def test_an_env_that_draws_from_torch_needs_hooks_and_a_process_of_its_own():
    def look(_):
        return float(torch.rand(()))

    hooks = {"save_state": lambda env: env.t, "load_state": lambda env, t: setattr(env, "t", t)}
    before = torch.get_rng_state()
    assert checked(kind(look=look)) == SHARED
    assert checked(kind(look=look, **hooks)) == (True, False, True)
    assert torch.equal(torch.get_rng_state(), before)
