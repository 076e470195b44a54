"""An evaluation's log, with other libraries' arrays, samples and envs."""

import numpy as np
import pytest

import shmvec
from tests.adapters import require
from tests.features.test_finite import zeros
from tests.features.test_log_identity import here, never, on_samples
from tests.support.envs import Counter

torch, jnp = require("torch"), require("jax.numpy")


def test_tensors_and_jax_arrays_come_back_from_a_log():
    def policy(obs):
        wide = torch.as_tensor(obs)[:, 2:3].expand(-1, 200)
        extras = {"wide": wide.bfloat16(), "few": wide[:, 0].long(), "flag": wide[:, 0] > 0}
        return shmvec.Decision(zeros(obs), extras | {"jax": jnp.asarray(obs, jnp.bfloat16)})

    with here(Counter) as envs:
        (plain,) = shmvec.evaluate(envs, policy, 1, keep_steps=True)
    with here(Counter) as envs:
        shmvec.evaluate(envs, policy, 1, keep_steps=True, log="log")
        (resumed,) = shmvec.evaluate(envs, never, 1, keep_steps=True, log="log")
    assert resumed == plain and resumed.steps.extras["wide"][:, 7].tolist() == [0, 1, 2, 3, 4]
    for name, value in plain.steps.extras.items():
        found = resumed.steps.extras[name]
        assert (type(found), found.dtype, found.shape) == (type(value), value.dtype, value.shape)


def test_a_change_to_a_logged_tensor_stays():
    def policy(obs):
        return shmvec.Decision(zeros(obs), {"value": torch.zeros(len(obs))})

    with here(Counter) as envs:
        results = shmvec.evaluate(envs, policy, 6, keep_steps=True, log="log")
    for each in results:
        each.steps.extras["value"] += 1
    assert all(each.steps.extras["value"].all() for each in results)


def test_other_libraries_samples_count_by_their_values():
    pandas, image = require("pandas"), require("PIL.Image")
    kinds = [
        lambda x: torch.full((3,), x, dtype=torch.bfloat16),
        lambda x: jnp.arange(x, 5),
        lambda x: pandas.DataFrame({"a": [1, x], "b": ["x", "y"]}),
        lambda x: pandas.Timestamp(2020, 1, x),
        lambda x: image.fromarray(np.full((2, 2), x, np.uint8)),
    ]
    for at, make in enumerate(kinds):
        assert on_samples(zeros, [make(1)], f"{at}") == on_samples(never, [make(1)], f"{at}")
        with pytest.raises(ValueError, match="sample 0 has changed"):
            on_samples(never, [make(2)], f"{at}")


def test_atari_and_games_are_known_by_their_options():
    from mpe2 import simple_v3

    from shmvec.adapters.pettingzoo import JointVectorEnv

    def run(envs, log):
        with envs:
            policy = lambda obs: envs.action_space.sample()  # noqa: E731
            return shmvec.evaluate(envs, policy, 1, max_steps=2, log=log)

    def atari(game, **options):
        return shmvec.make_atari(game, 1, num_workers=0, full_action_space=True, **options)

    def game(cycles):
        return JointVectorEnv([lambda: simple_v3.parallel_env(max_cycles=cycles)], num_workers=0)

    assert run(atari("Pong-v5"), "atari") == run(atari("Pong-v5"), "atari")
    with pytest.raises(ValueError, match=r"game 'pong'.*'breakout'.*frame_skip 4"):
        run(atari("Breakout-v5", frame_skip=2), "atari")
    assert run(game(5), "game") == run(game(5), "game")
    with pytest.raises(ValueError, match="max_cycles 5"):
        run(game(6), "game")
