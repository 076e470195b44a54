"""An env that tells its process, and the rows that `rebuild_every` must give."""

import functools
import itertools
import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import shmvec

TASK, EPISODE, STEP, NOISE = range(4)


class Task(gymnasium.Env):
    """Its observation is its task, its count of episodes, its step and a random number."""

    self_contained = True
    observation_space = spaces.Box(-1e9, 1e9, (4,), np.float64)
    action_space = spaces.Discrete(5)

    def __init__(self, task=0, length=3, folder=None):
        self.task, self.length, self.folder = task, length, folder
        self.episodes = self.steps = self.level = 0
        self.options = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.steps, self.options = self.episodes + 1, 0, options
        return self.shown()

    def step(self, action):
        self.steps += 1
        obs, info = self.shown()
        return obs, float(action) + self.level, self.steps == self.length, False, info

    def shown(self):
        obs = np.array([self.task, self.episodes, self.steps, self.np_random.random()])
        return obs, {"pid": os.getpid(), "step": self.steps}

    def pid(self):
        return os.getpid()

    def set_level(self, level):
        self.level = level

    def level_up(self):
        self.level += 1
        return self.level

    def close(self):
        if self.folder:
            with Path(self.folder, "closed").open("a") as file:
                file.write(f"{self.task} ")


def tasks(count):
    """Their episodes differ in length."""
    return [functools.partial(Task, task, 2 + task) for task in range(count)]


def episodes_of(env_id, every, seed):
    """Yield each episode's observations, from new envs that are seeded as after a restart."""
    for rebuilds in itertools.count():
        state = np.random.SeedSequence([seed + env_id, env_id, rebuilds]).generate_state(1)
        env, own = tasks(env_id + 1)[-1](), int(state[0] >> 1) if rebuilds else seed + env_id
        for episode in range(every):
            first = env.reset(seed=None if episode else own)[0]
            yield [first, *(env.step(0)[0] for _ in range(env.length))]


def assert_follows(seen, env_id, every, seed):
    """`seen` has each observation of one env in order, first and final ones too, with its pid."""
    expected = itertools.chain.from_iterable(episodes_of(env_id, every, seed))
    assert [x.tolist() for x, _ in seen] == [next(expected).tolist() for _ in seen]
    counts = [len(list(rows)) for _, rows in itertools.groupby(pid for _, pid in seen)]
    assert len(counts) == len({pid for _, pid in seen}) > 2
    assert set(counts[:-1]) == {every * (3 + env_id)}


def play(envs, steps, seed):
    """Return what `assert_follows` takes for each env, in lock-step and any autoreset mode."""
    seen, everyone = [[] for _ in range(envs.num_envs)], np.ones(envs.num_envs, bool)

    def note(obs, infos, mask):
        assert "restarted" not in infos
        for at in np.flatnonzero(mask):
            seen[at].append((obs[at].copy(), infos["pid"][at]))

    note(*envs.reset(seed=seed), everyone)
    for step in range(steps):
        if step % 2:
            envs.step_async(everyone * 1)
        obs, rewards, ended, cut, infos = envs.step_wait() if step % 2 else envs.step(everyone * 1)
        assert not cut.any() and (rewards == (ended | (obs[:, STEP] > 0))).all()
        if "final_obs" in infos:
            note(infos["final_obs"], infos["final_info"], ended)
        note(obs, infos, everyone)
        if ended.any() and envs.autoreset_mode.value == "Disabled":
            note(*envs.reset(options={"reset_mask": ended}), ended)
    return seen


def remembering(obs, memory):
    return shmvec.Decision(np.ones(len(obs), int), {"saw": obs[:, NOISE].copy()}, memory + 1)


def assert_collects(envs, every, **way):
    collector = shmvec.Collector(envs, remembering, memory=np.int64(0), seed=3, **way)
    episodes = [episodes_of(env_id, every, 3) for env_id in range(envs.num_envs)]
    left, pids = [next(each) for each in episodes], set()
    for steps in (2 * every, 11):  # the first ends with a rebuild, and the second has several
        if way.get("in_workers") and steps == 11:
            collector.send(steps)
            rollout = collector.recv()
        else:
            rollout = collector.collect(steps)
        finals = iter(rollout.final_obs)
        for t, env_id in np.ndindex(rollout.valid.shape):
            assert rollout.obs[t, env_id].tolist() == left[env_id].pop(0).tolist()
            assert rollout.terminated[t, env_id] == (len(left[env_id]) == 1)
            if rollout.terminated[t, env_id]:
                assert next(finals).tolist() == left[env_id][0].tolist()
                left[env_id] = next(episodes[env_id])
        assert rollout.obs[-1].tolist() == [each[0].tolist() for each in left]
        assert rollout.valid.all() and not rollout.truncated.any()
        assert (rollout.memory == rollout.obs[..., STEP]).all()
        assert (rollout.extras["saw"] == rollout.obs[:-1, :, NOISE]).all()
        assert (rollout.episode_returns == rollout.final_obs[:, STEP]).all()
        pids.update(rollout.final_infos["pid"].tolist())
    assert len(pids) > 2 * envs.num_envs and not envs.stats().restarts.any()
