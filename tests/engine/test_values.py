"""Values are never altered in silence."""

import os

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import shmvec
from tests.support.compare import assert_same
from tests.support.envs import Counter, Frames, Scripted, counters


def step_once(*envs, workers=0, **options):
    factories = [lambda env=env: env for env in envs]
    with shmvec.AsyncVectorEnv(factories, num_workers=workers, context="fork", **options) as pool:
        pool.reset()
        return pool.step(np.zeros(len(envs), np.int64))


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return np.array([1.0, 2.0])


PAIR = spaces.Box(-9, 9, (2,), np.float32)
BYTES = spaces.Box(0, 255, (2,), np.uint8)


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (PAIR, np.array([0.1, 2.0]), [np.float32(0.1), 2]),
        (PAIR, [1, 2], [1, 2]),
        (PAIR, ArrayLike(), [1, 2]),
        (PAIR, np.arange(4, dtype=np.float32)[::2], [0, 2]),
        (PAIR, np.array([1, 2], ">f4"), [1, 2]),
        (BYTES, [3.0, 255.0], [3, 255]),
        (spaces.Box(0, 1, (), np.float32), 0.5, 0.5),
        (spaces.Discrete(3), np.int8(2), 2),
        (spaces.Discrete(3), True, 1),
    ],
)
def test_accepted_observations(space, obs, expected):
    assert_same(step_once(Scripted(space, obs))[0], np.array([expected], space.dtype))


FRAME = np.random.default_rng(0).integers(256, size=(64, 64, 4), dtype=np.uint8)


@pytest.mark.parametrize(
    "view", [FRAME[..., :3], FRAME[..., ::-1], FRAME[::-1], FRAME.swapaxes(0, 1), FRAME.T]
)
def test_frames_of_any_layout(view):
    box = spaces.Box(0, 255, view.shape, np.uint8)
    assert_same(step_once(Scripted(box, view))[0], view[None])
    assert_same(step_once(Scripted(spaces.Tuple([box]), (view,)))[0], (view[None],))


@pytest.mark.parametrize(
    ("space", "obs", "complaint"),
    [
        (PAIR, np.zeros((1, 2), np.float32), r"shape \(1, 2\); expected shape \(2,\)"),
        (PAIR, np.zeros(1, np.float32), r"shape \(1,\)"),
        (PAIR, 1.0, r"shape \(\)"),
        (PAIR, None, "is None"),
        (PAIR, [None, 1], "not real numbers"),
        (PAIR, ["1", "2"], "not real numbers"),
        (PAIR, [1j, 2], "not real numbers"),
        (PAIR, [1e300, 0], "overflows"),
        (PAIR, [[1], 2], "not an array"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2), np.float32), r"shape \(3, 2\)"),
        (BYTES, [256, 0], "256, which uint8 cannot hold"),
        (BYTES, np.array([-1, 0], np.int8), "-1, which uint8"),
        (BYTES, [0.5, 0], "0.5, which uint8"),
        (BYTES, [np.nan, 0], "nan, which uint8"),
        (spaces.Discrete(3), 1.5, "1.5, which int64"),
        (spaces.Discrete(3), 2**63, "int64"),
        (spaces.Discrete(3), [1], r"shape \(1,\)"),
        (spaces.Dict(a=PAIR, b=BYTES), {"a": [0, 0], "b": [300, 0]}, r"\['b'\] holds 300"),
        (spaces.Dict(a=PAIR, b=BYTES), {"a": [0, 0]}, "no key 'b'"),
        (spaces.Tuple([PAIR]), ([0, 0], [0, 0]), "a tuple of 1"),
    ],
)
@pytest.mark.parametrize("done", [False, True], ids=["ordinary", "final"])
def test_refused_observations(space, obs, complaint, done):
    good, bad = Scripted(space, space.sample()), Scripted(space, obs, done=done)
    with pytest.raises(ValueError, match=f"env 1: observation.*{complaint}") as caught:
        step_once(good, bad, autoreset_mode="SameStep", on_error="restart")
    assert isinstance(caught.value, shmvec.ShmvecError)


@pytest.mark.parametrize("reward", [None, "1", [1.0, None], ["1", "2"], 1j, np.complex64(1j)])
def test_refused_rewards(reward):
    with pytest.raises(ValueError, match="env 0: reward"):
        step_once(Scripted(reward=reward))


def test_accepted_rewards():
    rewards = [1, True, np.float32(0.1), np.array(2.5), np.array([3.5]), np.uint8(7)]
    result = step_once(*(Scripted(reward=reward) for reward in rewards))
    assert_same(result[1], np.array([1, 1, np.float32(0.1), 2.5, 3.5, 7], np.float64))


class Keeper(Counter):
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def step(self, action):
        self.kept = [*getattr(self, "kept", []), action]
        if isinstance(action, np.ndarray | list):
            action[0] += 100
        return super().step(0)


@pytest.mark.parametrize("workers", [0, 1])
def test_actions_arrive_uncast_and_are_the_envs_own(workers):
    shared_list = [5, 6]
    batches = [
        np.array([[0.1, 0.2], [0.3, 0.4]]),
        np.array([[1, 2], [3, 4]], np.int16),
        np.array([[1, 2, 3], [4, 5, 6]], np.float32),
        np.array([[1, 2], [3, 4]], np.longdouble),
        [shared_list, shared_list],
        [1, 2.5],
    ]
    with shmvec.AsyncVectorEnv(counters(2, Keeper, length=99), num_workers=workers) as envs:
        envs.reset()
        for batch in batches:
            envs.step(batch)
        for env_id, kept in enumerate(envs.get_attr("kept")):
            for batch, action in zip(batches[:4], kept, strict=False):
                expected = batch[env_id].copy()
                expected[0] += 100
                assert action.dtype == expected.dtype
                assert action.tolist() == expected.tolist()
            assert_same(kept[4:], [[105, 6], [1, 2.5][env_id]])
    assert batches[0][0, 0] == 0.1
    assert shared_list == [5, 6]


@pytest.mark.parametrize(
    ("actions", "error"), [([1], ValueError), (np.ones(3, int), ValueError), (1, TypeError)]
)
def test_wrong_action_count_steps_no_env(actions, error):
    with shmvec.AsyncVectorEnv(counters(2), context="fork") as envs:
        envs.reset()
        for method in (envs.step, envs.step_async, envs.send):
            with pytest.raises(error):
                method(actions)
        assert envs.get_attr("steps") == (0, 0)
        assert envs.step([1, 2])[1].tolist() == [1, 2]


def batched(*infos, workers=0):
    return step_once(*(Scripted(info=info) for info in infos), workers=workers)[4]


@pytest.mark.parametrize("padding", [{}, {"text": "forces a pickle"}], ids=["columns", "pickled"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 0.7], np.float64),
        ([True, 2], np.int64),
        ([np.float32(1), 0.1], np.float64),
        ([np.uint8(1), -1], np.int64),
        ([0.5, 2**53 + 1], object),
        ([1, 2**70], object),
        ([1, None], object),
        ([1, {"a": 1}], object),
    ],
)
def test_mixed_info_values_are_all_kept(values, dtype, padding):
    column = batched(*({"x": value, **padding} for value in values), workers=2)["x"]
    assert column.dtype == dtype
    assert column.tolist() == values


def test_info_arrays_of_different_shapes_are_all_kept():
    column = batched({"x": np.ones(2)}, {"x": np.ones(1)})["x"]
    assert [item.tolist() for item in column] == [[1, 1], [1]]


@pytest.mark.parametrize(
    "infos",
    [
        [{"a": 1, "b": 2.5, "c": True}, {}, {"b": -0.0, "a": 3}],
        [{"a": np.bool_(True)}, {}, {"a": np.bool_(False)}],
        [{"a": np.float16(0.1), "b": np.uint64(2**63), "c": np.array(3)}] * 2,
        [{"a": np.eye(2, dtype=np.int8).T}, {"b": 1}, {"a": np.ones((2, 2), np.int8)}],
        [{"big": np.arange(5000.0)}, {"big": np.ones(5000)}],
        [{"a": 1}, {"a": 2, "episode": {"r": 1.5, "deep": {"l": 3}}}, {"a": 3}],
        [{"a": 0.5}, {"a": 1}, {"a": True}],
        [{3: "x", "empty": np.zeros(0), "list": [1]}, {}],
        [{f"key{index}": index for index in range(200)}] * 2,
    ],
)
def test_infos_match_gymnasium_where_it_loses_nothing(infos):
    reference = SyncVectorEnv([lambda info=info: Scripted(info=info) for info in infos])
    reference.reset()
    assert_same(batched(*infos, workers=2), reference.step([0] * len(infos))[4])


def test_an_info_key_is_not_overwritten_by_a_mask():
    with pytest.raises(ValueError, match="'_x'"):
        batched({"x": 1}, {"_x": 2})


class SharesEverything(Counter):
    buffer, info = np.zeros(4), {"vector": np.zeros(1)}

    def step(self, action):
        self.buffer[:], self.info["vector"][:] = self.name, self.name
        return self.buffer, 0.0, False, False, self.info


def test_neighbours_that_share_buffers_keep_their_own_values():
    obs, *_, infos = step_once(SharesEverything(1), SharesEverything(2))
    assert obs[:, 0].tolist() == infos["vector"][:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_final_observation_is_captured_before_the_reset(workers):
    obs, *_, infos = step_once(
        Frames(0, 1), Frames(1, 1), workers=workers, autoreset_mode="SameStep"
    )
    assert (obs == 0).all()
    assert all((final == 1).all() and final.flags.writeable for final in infos["final_obs"])


KEEPERS = {
    "array": lambda obs: obs,
    "slice": lambda obs: obs[1:, ::2][0],
    "memoryview": memoryview,
    "dlpack": np.from_dlpack,  # as a tensor holds it
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("keep", KEEPERS)
def test_kept_batches_never_change(keep, workers):
    with shmvec.AsyncVectorEnv(counters(4, Frames), num_workers=workers, context="fork") as envs:
        kept = [KEEPERS[keep](envs.reset()[0])]
        kept += [KEEPERS[keep](envs.step([0] * 4)[0]) for _ in range(20)]  # the ring has 5 slots
    assert [np.unique(each).tolist() for each in kept] == [[step] for step in range(21)]


def test_large_batches_are_lent_and_writable_without_harm():
    with shmvec.AsyncVectorEnv(counters(4, Frames), context="fork") as envs:
        envs.reset()
        addresses = set()
        for _ in range(20):
            obs = envs.step(np.zeros(4, int))[0]
            assert not obs.flags.owndata
            addresses.add(obs.ctypes.data)
        assert len(addresses) == 2
        obs[...] = 99
        repeated = envs.reset(options={"reset_mask": np.array([True, False, False, False])})[0]
        assert repeated[:, 0, 0, 0].tolist() == [0, 20, 20, 20]
        assert (obs == 99).all()


def test_a_forked_child_keeps_its_own_copy_of_a_lent_batch():
    with shmvec.AsyncVectorEnv(counters(4, Frames)) as envs:
        envs.reset()
        dropped, kept = envs.step([0] * 4)[0], envs.step([0] * 4)[0]
        reader, writer = os.pipe()
        child = os.fork()
        if child == 0:
            kept[...] = 77
            os.read(reader, 1)
            os._exit(0 if (dropped == 1).all() else 1)
        del dropped
        for _ in range(5):
            envs.step([0] * 4)
        os.write(writer, b"x")
        assert os.waitpid(child, 0)[1] == 0
        assert (kept == 2).all()
        os.close(reader)
        os.close(writer)


def test_views_outlive_one_more_step():
    with shmvec.AsyncVectorEnv(counters(2, length=99), copy=False, context="fork") as envs:
        previous = envs.reset()[0]
        for step in range(1, 6):
            obs = envs.step([0, 0])[0]
            assert (previous[0, 2], obs[0, 2]) == (step - 1, step)
            assert not obs.flags.owndata
            previous = obs


def test_editing_the_public_spaces_does_not_reach_the_ring():
    with shmvec.make_vec("CartPole-v1", 2, num_workers=0) as envs:
        envs.single_observation_space.dtype = np.float64
        assert envs.reset()[0].dtype == np.float32
