"""A long run with random k, delays and kills, in which every row is checked against the last.

`make soak` runs this module; test_soak.py runs the same code briefly. Last come long runs of the
random driver, which adds `ready`, snapshots, rollouts and interrupts.
"""

import argparse
import dataclasses
import itertools
import logging
import os
import signal
import time
import warnings

import gymnasium
import numpy as np
from gymnasium import spaces

import shmvec
from tests.stress.driver import MODES, SHAPES, Driver

NAME, PID, EPISODE, STEP, ACTION = range(5)
HEAD = 5


def stamp(head, width):
    """Return a payload in which every word depends on the whole head, so that a torn row shows."""
    return (head * [3, 5, 7, 11, 13]).sum(-1)[..., None] + np.arange(width)


class Stamped(gymnasium.Env):
    self_contained = True
    action_space = spaces.Discrete(1 << 20)

    def __init__(self, name, width):
        self.observation_space = spaces.Box(0, 1 << 60, (HEAD + width,), np.int64)
        self.obs = np.zeros(HEAD + width, np.int64)
        self.obs[[NAME, PID]] = name, os.getpid()

    def observe(self, step, action):
        self.obs[STEP], self.obs[ACTION] = step, action
        self.obs[HEAD:] = stamp(self.obs[:HEAD], len(self.obs) - HEAD)
        info = {"stamp": int(self.obs[-1])}
        if action % 50 == 1:  # by the side channel, and now and then through the spill file
            info["text"] = str(action) * (1 + action % 300)
        return self.obs, info

    def reset(self, *, seed=None, options=None):
        self.obs[EPISODE] += 1
        return self.observe(0, 0)

    def step(self, action):
        if action % 997 == 0:
            time.sleep(action % 7 / 2000)
        obs, info = self.observe(self.obs[STEP] + 1, action)
        return obs, float(action), action % 40 == 0, False, info


@dataclasses.dataclass
class Totals:
    steps: int = 0
    kills: int = 0
    lost_episodes: int = 0


class Checker:
    """Each row must follow from the same env's last row and the action that was sent."""

    def __init__(self, obs):
        self.last = obs.copy()
        self.done = np.zeros(len(obs), bool)
        self.sent = np.full(len(obs), -1)

    def check(self, ids, obs, rewards, terminated, truncated, infos):
        last, sent, first = self.last[ids], self.sent[ids], self.done[ids]
        lost = infos.get("restarted", np.zeros(len(ids), bool))
        stepped = ~first & ~lost
        assert len(set(ids.tolist())) == len(ids) and (sent >= 0).all(), "a repeated row"
        assert (obs[:, NAME] == ids).all(), "another env's row"
        assert (obs[:, HEAD:] == stamp(obs[:, :HEAD], obs.shape[1] - HEAD)).all(), "a torn row"
        assert (obs[lost] == last[lost]).all() and not (lost & first).any(), "a wrong lost row"
        expected = last[:, :HEAD] + np.eye(HEAD, dtype=int)[STEP]
        expected[:, ACTION] = sent
        assert (obs[stepped, :HEAD] == expected[stepped]).all(), "a skipped or stale step"
        episode = np.where(obs[:, PID] == last[:, PID], last[:, EPISODE] + 1, 1)
        assert (obs[first, STEP] == 0).all() and (obs[first, EPISODE] == episode[first]).all()
        assert (rewards == sent * stepped).all()
        assert (terminated == stepped & (sent % 40 == 0)).all() and (truncated == lost).all()
        assert lost.all() or (infos["stamp"][~lost] == obs[~lost, -1]).all()
        talking = stepped & (sent % 50 == 1)
        assert (infos.get("_text", False) == talking).all()
        for row in talking.nonzero()[0]:
            assert infos["text"][row] == str(sent[row]) * (1 + sent[row] % 300)
        self.last[ids], self.done[ids], self.sent[ids] = obs, terminated | truncated, -1
        return obs[stepped, PID], int(lost.sum())


def soak(num_envs, num_workers, steps, kills, *, width=16, seed=0, seconds=600, **options):
    rng, totals, deadline = np.random.default_rng(seed), Totals(), time.monotonic() + seconds
    factories = [lambda name=name: Stamped(name, width) for name in range(num_envs)]
    everyone, killed, held = np.arange(num_envs), set(), []

    def actions_for(ids):
        checker.sent[ids] = rng.integers(1 << 20, size=len(ids))
        return checker.sent[ids]

    def take(ids, *result):
        pids, lost = checker.check(ids, *result)
        totals.steps += len(ids)
        totals.lost_episodes += lost
        # Only we end workers, so one that has just answered, and that we have spared, is alive.
        alive = sorted(set(pids.tolist()) - killed) if totals.kills < kills else []
        if alive and rng.random() < 1.5 * kills * len(ids) / steps:
            killed.add(victim := alive[rng.integers(len(alive))])
            totals.kills += 1
            return victim
        return None

    def strike(victim):
        if victim is not None:
            time.sleep(rng.random() / 2000)
            os.kill(victim, signal.SIGKILL)

    with shmvec.AsyncVectorEnv(
        factories, num_workers=num_workers, on_error="restart" if kills else "raise", **options
    ) as envs:
        checker = Checker(envs.reset(seed=seed)[0])
        while totals.steps < steps or totals.kills < kills:
            assert time.monotonic() < deadline, f"out of time at {totals}"
            envs.send(actions_for(everyone))
            for remaining in reversed(range(40)):
                k = int(rng.integers(1, num_envs + 1)) if remaining else None
                batch = envs.recv(k, 0.0 if remaining and rng.random() < 0.1 else None)
                victim = take(
                    *(batch.env_ids, batch.obs, batch.rewards),
                    *(batch.terminated, batch.truncated, batch.infos),
                )
                if remaining:
                    envs.send(actions_for(batch.env_ids), batch.env_ids)
                strike(victim)
            assert (checker.sent == -1).all(), "a lost row"
            for _ in range(20):
                result = envs.step(actions_for(everyone))
                strike(take(everyone, *result))
                held.append((result[0], result[0].copy()))
                while len(held) > rng.integers(8):
                    assert np.array_equal(*held.pop(0)), "a kept batch changed"
    return totals


def drive(seed, turns=5000):
    warnings.filterwarnings(
        "ignore", "When the pool closed|coroutine .* was never awaited|this run"
    )
    for number, (shape, mode) in enumerate(itertools.product(SHAPES, MODES)):
        started = time.monotonic()
        own = turns // 2 if "rebuild_every" in SHAPES[shape] else turns  # it starts processes
        counts = Driver([seed, number], autoreset_mode=mode, **SHAPES[shape]).run(own)
        seconds = time.monotonic() - started
        print(f"driver, {shape}, {mode}: {counts['rows']:,} rows, {seconds:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    logging.getLogger("shmvec").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "These envs spend")
    cores = os.sched_getaffinity(0)
    runs = {
        "more workers than cores": (64, 2 * len(cores) + 1, 5_000_000, 300, 16),
        "no restarts, for the fastest path": (64, len(cores), 3_000_000, 0, 16),
        "lent batches": (16, len(cores), 500_000, 150, 2100),
        "1,024 envs over 128 workers": (1024, 128, 1_000_000, 100, 16),
        "portable": (32, 3, 500_000, 50, 16),
        "one core": (32, 4, 1_000_000, 100, 16),
    }
    for name, (*shape, width) in runs.items():
        os.environ["SHMVEC_PORTABLE"] = str(int(name == "portable"))
        os.sched_setaffinity(0, {min(cores)} if name == "one core" else cores)
        started = time.monotonic()
        totals = soak(*shape, width=width, seed=seed)
        print(f"{name}: {totals}, {time.monotonic() - started:.0f} s", flush=True)
    os.sched_setaffinity(0, cores)
    drive(seed)


if __name__ == "__main__":
    main()
