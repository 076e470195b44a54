"""`RecordTransitions`, and a user's own `BatchWrapper`."""

import dataclasses
import functools
import os
import signal
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import shmvec
from shmvec.wrappers import BatchWrapper, FiniteEpisodes, ModelRollout, RecordTransitions
from tests.support.envs import Counter, Frames, Sampler, counters

MODES = ["NextStep", "SameStep", "Disabled"]


class Diarist(gymnasium.Wrapper):
    """The plain loop: it writes down each of its own steps, in a file that outlives a kill."""

    def __init__(self, name, folder):
        super().__init__(Counter(name, 2 + name))
        self.path = folder / f"{name}"

    def reset(self, **kwargs):
        self.last, info = self.env.reset(**kwargs)
        return self.last, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        with open(self.path, "a") as file:
            print([self.last.tolist(), int(action), reward, obs.tolist(), terminated], file=file)
        self.last = obs
        return obs, reward, terminated, truncated, info


@settings(max_examples=30)
@given(
    mode=st.sampled_from(MODES),
    k=st.sampled_from([None, "gymnasium", 1, 2, 3]),
    events=st.dictionaries(
        st.integers(0, 24), st.sampled_from(["kill", "reset", "take"]), max_size=5
    ),
)
def test_transitions_equal_plain_loops(mode, k, events, tmp_path_factory):
    folder, taken, sent = tmp_path_factory.mktemp("diaries"), [], iter(range(1, 999))
    factories = [functools.partial(Diarist, name, folder) for name in range(3)]
    if k == "gymnasium":
        inner = gymnasium.vector.SyncVectorEnv(factories, autoreset_mode=mode, copy=False)
    else:
        inner = shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, on_error="restart")
    with RecordTransitions(inner) as envs:
        envs.send_reset() if isinstance(k, int) else envs.reset()
        for turn in range(25):
            event = events.get(turn)
            if event == "kill" and k != "gymnasium":
                victim = envs.call("pid")[turn % 3]  # all its envs are idle after this call
                os.kill(victim, signal.SIGKILL)
            if event == "take":
                taken.append(envs.take())
            if isinstance(k, int):
                batch = envs.recv(k)
                anew = (batch.terminated | batch.truncated) & (mode == "Disabled") | (
                    event == "reset"
                )
                actions = np.fromiter(sent, int, (~anew).sum())
                envs.send(actions, batch.env_ids[~anew], extras={"a": {"half": actions / 2}})
                envs.send_reset(batch.env_ids[anew])
                continue
            actions = np.fromiter(sent, int, 3)
            _, _, terminated, truncated, _ = envs.step(actions, extras={"a": {"half": actions / 2}})
            actions[:] = 0
            anew = (terminated | truncated) & (mode == "Disabled") | (event == "reset") & (
                np.arange(3) > 0
            )
            if anew.any():
                envs.reset(options={"reset_mask": anew})
        if isinstance(k, int):
            envs.recv()
        taken = [steps for steps in [*taken, envs.take()] if len(steps)]
    fields = ("obs", "actions", "rewards", "next_obs", "terminated")
    for name in range(3):
        ours = [
            str([np.asarray(getattr(steps, field)[at]).tolist() for field in fields])
            for steps in taken
            for at in np.flatnonzero(steps.env_ids == name)
        ]
        assert ours == ((folder / f"{name}").read_text().splitlines() if ours else [])
    assert sum(map(len, taken)) > 5
    assert all((steps.extras["a"]["half"] == steps.actions / 2).all() for steps in taken)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("event", ["take", "restore", "halves", "pending", "behind", "floats"])
def test_whatever_comes_between_long_stretches_of_lock_step(event, mode):
    """A `Counter` shows its step and its last action, so each transition can be judged alone."""
    inner = shmvec.AsyncVectorEnv(counters(2, length=17), autoreset_mode=mode, num_workers=0)
    with RecordTransitions(inner) as envs:
        envs.reset()
        taken = []
        for turn in range(1, 31):
            actions = np.array([turn, 100 + turn])
            if turn % 6:
                envs.step(actions)
            elif event in ("halves", "pending"):
                for ids in [[1], [0]] if event == "halves" else [[0, 1]]:
                    envs.send(actions[ids], ids)
                taken.append(envs.take()) if event == "pending" else None
                envs.recv()
            else:
                taken.append(envs.take()) if event == "take" else None
                envs.restore(envs.snapshot()) if event == "restore" else None
                (inner if event == "behind" else envs).step(
                    actions + 0.5 if event == "floats" else actions
                )
        taken.append(envs.take())
    obs, actions, after, rewards = (
        np.concatenate([getattr(each, name) for each in taken])
        for name in ("obs", "actions", "next_obs", "rewards")
    )
    assert (after[:, :3] == obs[:, :3] + [0, 0, 1]).all()
    assert (after[:, 3] == actions).all() and (rewards == actions).all()
    assert (np.floor(obs[:, 3]) == np.floor(actions) - 1)[obs[:, 2] > 0].all()
    unseen = 9 if event == "behind" else 0  # each step behind its back spoils the next too
    assert len(obs) == 2 * (30 - (unseen or mode == "NextStep"))


def test_an_observation_is_held_once_until_it_is_taken():
    with RecordTransitions(shmvec.AsyncVectorEnv(counters(2, Frames), num_workers=0)) as envs:
        envs.reset()
        tracemalloc.start()
        for _ in range(40):
            envs.step(np.zeros(2, int))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        steps = envs.take()
    steps.next_obs[...] = 0
    assert held < 1.2 * steps.obs.nbytes and (np.arange(80) // 2 == steps.obs.T).all()


def test_nested_and_variable_spaces():
    space = spaces.Dict(text=spaces.Text(9), box=spaces.Tuple([spaces.Box(0, 1, (2,))]))
    inner = shmvec.AsyncVectorEnv([lambda: Sampler(space, space)] * 2, autoreset_mode="SameStep")
    with RecordTransitions(inner) as envs:
        assert len(envs.take()) == 0
        texts = [*envs.reset(seed=0)[0]["text"]]
        finals, sent = [], []
        for _ in range(9):
            actions = envs.action_space.sample()
            obs, _, ended, _, infos = envs.step(actions, extras={"note": ["a", "b"]})
            finals += [
                infos["final_obs"][at]["text"] if ended[at] else obs["text"][at] for at in (0, 1)
            ]
            texts, sent = [*texts, *obs["text"]], [*sent, *actions["text"]]
        steps = envs.take()
    assert (list(steps.obs["text"]), list(steps.next_obs["text"])) == (texts[:-2], finals)
    assert list(steps.actions["text"]) == sent and steps.obs["box"][0].shape == (18, 2)
    assert steps.terminated.any() and steps.extras["note"].tolist() == ["a", "b"] * 9


def test_bad_extras_are_refused_before_anything_is_sent():
    with RecordTransitions(shmvec.AsyncVectorEnv(counters(2, Frames), copy=False)) as envs:
        envs.reset()
        envs.step([0, 0], extras={"logp": [1, 2]})
        for extras, complaint in [
            ({"logp": [1]}, "a row for each"),
            ({"value": [1, 2]}, "keys"),
            ({"logp": np.zeros((2, 1))}, r"logp.* shape \(1,\)"),
        ]:
            with pytest.raises(ValueError, match=complaint):
                envs.send([0, 0], extras=extras)
        for _ in range(3):
            envs.step([0, 0], extras={"logp": [1, 2]})
        assert envs.take().next_obs[::2, 0, 0, 0].tolist() == [1, 2, 3, 4]


class Doubles(BatchWrapper):
    def process_batch(self, batch):
        return dataclasses.replace(batch, rewards=2 * batch.rewards)

    def process_actions(self, actions, env_ids):
        return np.asarray(actions) + env_ids * 0 + 1


def test_one_definition_serves_every_way_of_stepping():
    with Doubles(shmvec.AsyncVectorEnv(counters(2, length=3))) as envs:
        envs.reset()
        assert envs.step([1, 2])[1].tolist() == [4, 6]
        envs.send([5], [1])
        assert envs.recv().rewards.tolist() == [12]
        results = shmvec.evaluate(envs, lambda obs: np.ones(len(obs), int), 3)
        assert [each.episode_return for each in results] == [6] * 3  # as the envs paid
        finite = FiniteEpisodes(envs, [0])
        finite.reset()
        assert finite.step([1, 1])[1].tolist() == [4, 0]


def test_stacks_that_cannot_work_are_refused():
    class OnlyLockStep(BatchWrapper):
        def step(self, actions):
            return super().step(actions)

    with shmvec.AsyncVectorEnv(counters(2), num_workers=0) as envs:
        with pytest.raises(TypeError, match="own `step`"):
            FiniteEpisodes(OnlyLockStep(envs), [1])
        with pytest.raises(ValueError, match="Doubles would never see a step"):
            ModelRollout(Doubles(envs), lambda obs, _: obs)
