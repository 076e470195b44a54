"""The EnvPool adapter: EnvPool's shapes, dtypes, keys and protocol, and Gymnasium's values."""

import gymnasium
import numpy as np
import pytest

from shmvec.adapters import envpool as adapter
from tests.adapters import Impostor, require
from tests.support.envs import Counter, Sampler

envpool = require("envpool")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def form(value):
    if isinstance(value, dict):
        return {key: form(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(form, value))
    return value if value is None else (value.dtype, value.shape)


def script(envs):
    """The same calls for either pool. It returns what must not depend on the implementation."""
    seen = [len(envs), envs.num_envs, envs.is_async, form(envs.all_env_ids), envs.action_space]
    seen += [
        envs.single_observation_space.shape,
        envs.observation_space.dtype,
        envs.spec.config.max_episode_steps,
    ]
    if envs.is_async:
        seen.append(envs.async_reset())
        for _ in range(12):
            result = envs.recv()
            seen.append(form(result))
            envs.send({"action": np.zeros(2, np.int32), "env_id": result[4]["env_id"]})
        return seen
    results = [envs.step(np.zeros(3)), envs.reset(), envs.reset(np.array([2, 0]))]
    results += [envs.step(np.zeros(2), np.array([2, 1]))]
    results += [envs.step(np.zeros(3)) for _ in range(6)]
    for *arrays, info in results:
        seen += [form((*arrays, info)), info["env_id"].tolist(), info["players"]["env_id"].tolist()]
        seen += [info["elapsed_step"].tolist(), [each.tolist() for each in arrays[1:]]]
    return seen


@pytest.mark.parametrize("batch_size", [0, 2])
@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("CartPole-v1", {}),
        ("Pong-v5", {}),
        (
            "Breakout-v5",
            {
                "gray_scale": False,
                "stack_num": 2,
                "img_height": 40,
                "img_width": 30,
                "noop_max": 1,
                "frame_skip": 2,
            },
        ),
    ],
)
def test_the_protocol_equals_envpools(task, options, batch_size):
    options = {"num_envs": 3, "batch_size": batch_size, "max_episode_steps": 4, **options}
    with adapter.make(task, "gymnasium", **options) as ours:
        assert script(ours) == script(envpool.make(task, "gymnasium", **options))


def test_lives_and_rewards_equal_envpools():
    def ends(envs):
        envs.reset()
        seen, was_done = [], False
        while len(seen) < 10:
            _, _, done, _, info = envs.step(np.ones(1))
            if done or was_done:
                seen.append(
                    (done[0], info["lives"][0], info["terminated"][0], info["elapsed_step"][0] > 0)
                )
            was_done = done[0]
        return seen

    with adapter.make_gymnasium("Breakout-v5", episodic_life=True) as ours:
        assert ends(ours) == ends(envpool.make_gymnasium("Breakout-v5", episodic_life=True))
    with adapter.make_gymnasium("MsPacman-v5", reward_clip=True) as ours:
        steps = [ours.step(np.full(1, 3)) for _ in range(120)]
    assert {(step[1][0], step[4]["reward"][0]) for step in steps} == {(0, 0), (1, 10)}


def test_values_are_gymnasiums_and_keys_stay():
    theirs = gymnasium.make_vec("Hopper-v5", 2, "sync")
    with adapter.make_gymnasium("Hopper-v5", num_envs=2, seed=[7, 3]) as ours:
        assert (ours.reset()[0] == theirs.reset(seed=[7, 3])[0]).all()
        for _ in range(60):
            actions = theirs.action_space.sample()
            mine, expected = ours.step(actions.astype(float)), theirs.step(actions)
            assert (mine[0] == expected[0]).all() and (mine[1] == np.float32(expected[1])).all()
        assert ours.reset()[1].keys() == mine[4].keys()


def test_a_factory_and_truncation_wins():
    with adapter.make_gymnasium(
        lambda: Counter(length=2), max_episode_steps=2, num_threads=1
    ) as envs:
        envs.reset()
        flags = [np.concatenate(envs.step([0])[2:4]).tolist() for _ in range(3)]
        with pytest.warns(UserWarning, match="seed"):
            envs.reset(seed=1)
    assert flags == [[False, False], [False, True], [False, False]]


@pytest.mark.parametrize("task", ["CartPole-v1", "Pong-v5", Counter])
@pytest.mark.parametrize("option", ["stack_nun", "thread_affinity_offset"])
def test_an_unknown_option_is_an_error(task, option):
    with pytest.raises((TypeError, ValueError), match=option):
        adapter.make_gymnasium(task, **{option: 2})


def test_what_would_block_for_ever_raises():
    with adapter.make_gymnasium("CartPole-v1", num_envs=3, batch_size=2) as envs:
        for call in (envs.recv, lambda: envs.reset([0]), lambda: envs.step([0], [1])):
            with pytest.raises(ValueError, match="in flight"):
                call()


def test_the_lesser_calls_equal_envpools():
    def look(module):
        envs = module.make_gym("CartPole-v1", num_envs=3, seed=-5, render_mode="rgb_array")
        envs.reset()
        _, info = envs.reset(options={"reset_mask": np.array([False, True, True])})
        seen = [info["env_id"].tolist(), len(envs.render()), len(envs.render(env_ids=[0, 2]))]
        seen += [envs.spec.config._asdict()["num_envs"], "Pong-v5" in module.list_all_envs()]
        gymnasium.Wrapper(envs).close()
        return seen

    assert look(adapter) == look(envpool)


@pytest.mark.parametrize("module", [adapter, envpool], ids=["ours", "EnvPool"])
def test_a_lost_life_keeps_the_frame_stack(module):
    envs, noop = module.make_gymnasium("Breakout-v5", episodic_life=True), np.zeros(1, int)
    envs.reset()
    while not (last := envs.step(noop))[2][0]:
        pass
    assert np.array_equal(envs.step(noop)[0][0, :3], last[0][0, 1:])
    envs.close()


@pytest.mark.parametrize("task", ["Backgammon-v5", "TicTacToe3d-v5", "VideoCheckers-v5"])
def test_atari_games_with_odd_names_or_actions_start(task):
    with adapter.make_gymnasium(task) as envs:
        assert envs.reset()[0].shape == envs.step(np.zeros(1, int))[0].shape == (1, 4, 84, 84)


def test_an_envs_own_info_is_not_taken_for_the_engines():
    with adapter.make_gymnasium(lambda: Impostor(length=2)) as envs:
        envs.reset()
        infos = [envs.step([1])[4] for _ in range(4)]
    assert [info["elapsed_step"].item() for info in infos] == [1, 2, 0, 1]
    for info in infos:
        assert {key: info[key].item() for key in Impostor.CLAIMS} == Impostor.CLAIMS


def test_actions_of_no_fixed_shape_may_come_from_an_iterator():
    def factory():
        return Sampler(gymnasium.spaces.Discrete(2), gymnasium.spaces.Text(3))

    with adapter.make_gymnasium(factory, num_envs=2) as envs:
        envs.reset()
        assert envs.step(iter(["a", "bc"]))[4]["action"].tolist() == ["'a'", "'bc'"]
        with pytest.raises(ValueError, match="1 actions for 2 envs"):
            envs.step(["a"])
