"""Gymnasium's arguments, methods and errors."""

import multiprocessing
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces

import shmvec
from tests.support.envs import GATE, Counter, Faulty, Gate, Scripted, counters


@pytest.fixture
def envs():
    with shmvec.AsyncVectorEnv(counters(3), num_workers=2, context="fork") as pool:
        yield pool


def test_seeds(envs):
    envs.reset(seed=np.int64(10))
    envs.reset(seed=[5, None, np.int32(6)])
    assert envs.get_attr("seeds") == ([10, 5], [11, None], [12, 6])
    assert envs.np_random_seed == (5, 11, 6)
    assert envs.np_random[0].random() == np.random.default_rng(5).random()
    with pytest.raises(ValueError, match="2 seeds for 3 envs"):
        envs.reset(seed=[1, 2])


def test_reset_mask_disarms_autoreset_and_stays_in_the_callers_dict(envs):
    envs.reset()
    for _ in range(5):
        envs.step([1, 1, 1])
    options = {"reset_mask": np.array([True, False, False]), "level": 3}
    obs, infos = envs.reset(options=options)
    assert "reset_mask" in options
    assert obs[:, 2].tolist() == [0, 5, 5]
    assert infos["_episode_number"].tolist() == [True, False, False]
    assert envs.get_attr("options") == ({"level": 3}, None, None)
    assert envs.step([7, 7, 7])[1].tolist() == [7, 0, 0]


@pytest.mark.parametrize(
    ("mask", "kind"),
    [
        ([True] * 3, TypeError),
        (np.ones(2, bool), ValueError),
        (np.ones(3, int), TypeError),
        (np.zeros(3, bool), ValueError),
        (np.array([True, False, True]), error.ResetNeeded),
    ],
)
def test_bad_reset_masks(envs, mask, kind):
    with pytest.raises(kind):
        envs.reset(options={"reset_mask": mask})


def test_calls_and_attributes(envs):
    envs.set_attr("length", [7, 8, 9])
    envs.set_attr("notes", {"own": []})
    envs.call("run", lambda env: env.notes["own"].append(env.name))
    assert envs.get_attr("length") == (7, 8, 9)
    assert envs.get_attr("notes") == ({"own": [0]}, {"own": [1]}, {"own": [2]})
    envs.call_async("observe", action=4)
    assert [obs[3] for obs in envs.call_wait()] == [4, 4, 4]
    with pytest.raises(ValueError, match="2 values for 3 envs"):
        envs.set_attr("length", [1, 2])
    for name in ("reset", "step", "close"):
        with pytest.raises(ValueError, match=name):
            envs.call(name)


def test_large_messages_in_both_directions(envs):
    for size in (3_000_000, 10, 2000, 500_000):
        values = [np.full(size, env_id) for env_id in range(3)]
        envs.set_attr("blob", values)
        assert all(map(np.array_equal, envs.get_attr("blob"), values))


def test_calls_out_of_order(envs):
    for wait in (envs.reset_wait, envs.step_wait, envs.call_wait):
        with pytest.raises(error.NoAsyncCallError):
            wait()
    envs.reset_async()
    for misuse in (
        envs.reset,
        envs.recv,
        envs.send_reset,
        lambda: envs.step(np.zeros(3, int)),
        lambda: envs.get_attr("name"),
        lambda: envs.set_attr("name", 1),
    ):
        with pytest.raises(error.AlreadyPendingCallError) as caught:
            misuse()
        assert caught.value.name == "reset"
    envs.reset_wait()
    envs.step_async([1, 2, 3])
    assert envs.step_wait()[1].tolist() == [1, 2, 3]
    envs.close()
    envs.close()
    assert envs.closed
    for misuse in (envs.reset, envs.recv, envs.step_wait, lambda: envs.step(np.zeros(3, int))):
        with pytest.raises(error.ClosedEnvironmentError):
            misuse()


def test_no_stale_reply_answers_a_later_call(tmp_path):
    gate = Gate(tmp_path)
    with shmvec.AsyncVectorEnv(counters(2, Faulty, gate=gate.path), num_workers=2) as envs:
        envs.reset()
        envs.step_async([GATE, 1])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.01)
        envs.reset_async()  # must not block behind the stuck env
        with pytest.raises(multiprocessing.TimeoutError):
            envs.reset_wait(0)
        gate.open()
        assert envs.reset_wait(60)[0][:, 1:3].tolist() == [[2, 0], [2, 0]]

        envs.call_async("run", lambda env: env.name or env.step(GATE))
        with pytest.raises(multiprocessing.TimeoutError):
            envs.call_wait(0.01)
        gate.open()
        assert envs.get_attr("name") == (0, 1)

        envs.step_async([GATE, 1])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.01)
        gate.open()
        assert envs.step([3, 4])[1].tolist() == [3, 4]


def boxes(*highs):
    return [lambda high=high: Scripted(spaces.Box(0, high, (2,))) for high in highs]


def test_observation_modes():
    with pytest.raises(RuntimeError, match="observation_mode='different'"):
        shmvec.AsyncVectorEnv(boxes(1, 2), context="fork")
    with shmvec.AsyncVectorEnv(boxes(1, 2), observation_mode="different", num_workers=0) as envs:
        assert envs.observation_space.high.tolist() == [[1, 1], [2, 2]]
    pair = (spaces.Box(0, 5, (2, 2)), spaces.Box(0, 5, (2,)))
    with shmvec.AsyncVectorEnv(boxes(1, 2), observation_mode=pair, num_workers=0) as envs:
        assert (envs.observation_space, envs.single_observation_space) == pair
    unlike = [*boxes(1), lambda: Scripted(spaces.Box(0, 1, (3,)))]
    with pytest.raises(RuntimeError, match="shape and dtype"):
        shmvec.AsyncVectorEnv(unlike, observation_mode="different", num_workers=0)
    with pytest.raises(RuntimeError, match="action space"):
        shmvec.AsyncVectorEnv([Counter, Scripted], num_workers=0)


@pytest.mark.parametrize(
    "options",
    [
        {"worker": print},
        {"num_workers": -1},
        {"num_workers": 1.5},
        {"backend": "mpi"},
        {"on_error": "ignore"},
        {"step_timeout": 0},
        {"step_timeout": 1, "num_workers": 0},
        {"context": "thread"},
        {"max_concurrency": 0},
        {"observation_mode": "other"},
    ],
    ids=str,
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        shmvec.AsyncVectorEnv([Counter], **options)


def test_bad_factories():
    with pytest.raises(ValueError, match="empty"):
        shmvec.AsyncVectorEnv([])
    with pytest.raises(TypeError, match=r"env_fns\[0\]"):
        shmvec.AsyncVectorEnv([Counter()])
    with pytest.raises(TypeError, match="must return an env"):
        shmvec.AsyncVectorEnv([lambda: None], context="fork")
    with pytest.raises(gymnasium.error.NameNotFound):
        shmvec.make_vec("Nothing-v0")


class Timed(Counter):
    def step(self, action):
        start = time.monotonic()
        time.sleep(0.005)
        return *super().step(action)[:4], {"start": start, "stop": time.monotonic()}


@pytest.mark.parametrize("first_k", [False, True])
def test_max_concurrency(first_k):
    with shmvec.AsyncVectorEnv(
        counters(6, Timed), context="fork", max_concurrency=2, num_workers=6
    ) as envs:
        envs.reset()
        for _ in range(4):
            if first_k:
                envs.send([0] * 6)
            infos = envs.recv().infos if first_k else envs.step(np.zeros(6, int))[4]
            start, stop = infos["start"], infos["stop"]
            assert ((start[:, None] >= start) & (start[:, None] < stop)).sum(1).max() <= 2


def test_nothing_is_reset_or_stepped_unasked(envs):
    assert envs.get_attr("episode") == envs.get_attr("steps") == (0, 0, 0)
    assert isinstance(envs, gymnasium.vector.VectorEnv)


def test_the_envs_own_metadata_is_left_alone():
    class Own(Counter):
        metadata = {"render_fps": 3}  # noqa: RUF012

    with shmvec.AsyncVectorEnv([Own], num_workers=0) as envs:
        assert envs.metadata.keys() == {"render_fps", "autoreset_mode"}
    assert Own.metadata == {"render_fps": 3}
