"""Random calls, masked resets and faults beneath stacked wrappers, over every kind of pool.

The envs are those of the driver, so each observation says which one came before it. The wrappers
must record every step whose two ends were delivered, and no other.
"""

import itertools
import os
import signal
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import error

import shmvec
from shmvec.adapters.pettingzoo import ParallelVectorEnv
from shmvec.wrappers import (
    BatchWrapper,
    NormalizeReward,
    RecordEpisodeStatistics,
    RecordTransitions,
)
from tests.stress.driver import BEFORE, END, KILL, PLAIN, RAISE, RETURN, STEP, TOKEN, Stamped
from tests.support.compare import row_of
from tests.support.interrupts import interrupted

ROWS = 6


class Pair:
    """A game of two agents, each of which is a `Stamped`."""

    possible_agents = (0, 1)

    def __init__(self, first):
        self.envs = [Stamped(first + agent, 0) for agent in self.possible_agents]

    def observation_space(self, _):
        return Stamped.observation_space

    def action_space(self, _):
        return Stamped.action_space

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        return {at: env.reset(options=options)[0] for at, env in enumerate(self.envs)}, {}

    def step(self, actions):
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent in actions if not results[agent][2]]
        return tuple({agent: each[at] for agent, each in results.items()} for at in range(5))

    def state(self):
        return np.array(len(self.agents))


def shard(first, mode):
    factories = [partial(Stamped, first + at, 0) for at in range(2)]
    return gymnasium.vector.SyncVectorEnv(factories, autoreset_mode=mode)


def pool_of(kind, mode, **options):
    if kind == "shards":
        return shmvec.ShardedVectorEnv([partial(shard, at, mode) for at in (0, 2, 4)], **options)
    if kind == "games":
        return ParallelVectorEnv([partial(Pair, at) for at in (0, 2, 4)], mode, **options)
    factories = [partial(Stamped, name, 0) for name in range(ROWS)]
    return shmvec.AsyncVectorEnv(
        factories, autoreset_mode=mode, threaded=kind == "threads", **options
    )


class Spy(BatchWrapper):
    def process_batch(self, batch):
        self.first = np.isin(np.arange(self.num_envs), batch.env_ids[batch.first])
        return batch


class Session:
    def __init__(self, kind, mode, on_error, seed):
        self.rng, self.tokens = np.random.default_rng(seed), itertools.count(1)
        self.kind, self.mode, self.restarts = kind, mode, on_error == "restart"
        self.width = 2 if kind in ("shards", "games") else 1
        self.spy = Spy(pool_of(kind, mode, num_workers=2, on_error=on_error, context="fork"))
        self.envs = RecordTransitions(NormalizeReward(RecordEpisodeStatistics(self.spy)))
        self.last = {}  # each row's latest observation, if its episode goes on
        self.sent = {}  # the token of each row's action
        self.certain, self.doubtful = set(), set()  # tokens of the steps that must or may be kept
        self.over = np.zeros(ROWS, bool)
        self.episodes = 0

    def run(self, turns):
        moves = [self.step] * 6 + [self.send, self.recv] * 4 + [self.masked_reset] * 3
        moves += [self.send_reset, self.kill] if self.restarts else [self.send_reset]
        with self.envs:
            self.reset()
            for _ in range(turns):
                self.attempt(moves[self.rng.integers(len(moves))])
            steps = self.envs.take()
        tokens = steps.actions // 10
        assert (steps.next_obs[:, TOKEN] == tokens).all()
        assert (steps.next_obs[:, BEFORE] == steps.obs[:, TOKEN]).all()
        assert (steps.next_obs[:, STEP] == steps.obs[:, STEP] + 1).all()
        assert self.certain <= set(tokens.tolist()) <= self.certain | self.doubtful
        return len(self.certain), self.episodes

    def attempt(self, move):
        try:
            if self.rng.random() > 0.03:
                move()
            elif interrupted(move, self.rng.integers(150), as_a_signal=True):
                self.doubtful.update(self.sent.values())
                self.reset()
        except (ZeroDivisionError, error.AlreadyPendingCallError, error.ResetNeeded) as caught:
            # All autoresets look alike, so one that went unseen could pass for the last that was.
            self.last = {row: obs for row, obs in self.last.items() if obs[TOKEN] != -1}
            if isinstance(caught, error.ResetNeeded) and self.rng.random() < 0.3:
                self.reset()

    def some(self, width):
        units = self.rng.permutation(ROWS // width)[: self.rng.integers(1, 3)]
        return np.ravel([range(unit * width, (unit + 1) * width) for unit in units])

    def idle(self):
        return np.setdiff1d(self.some(self.width), self.envs.in_flight)

    def actions(self, ids):
        kinds = self.rng.choice([PLAIN, END, RAISE, KILL], len(ids), p=[0.7, 0.285, 0.01, 0.005])
        kinds[kinds == KILL] = KILL if self.restarts else RAISE
        self.sent |= {env_id: next(self.tokens) for env_id in ids}
        return np.array([10 * self.sent[each] for each in ids], np.int64) + kinds

    def may_step(self, ids):
        """With autoreset off, an env that may have finished is reset first."""
        return self.mode != "Disabled" or not self.over[ids].any()

    def step(self):
        if not len(self.envs.in_flight) and self.may_step(slice(None)):
            self.over[:] = True
            obs, _, terminated, truncated, infos = self.envs.step(self.actions(range(ROWS)))
            self.check(range(ROWS), obs, terminated, truncated, infos)

    def send(self):
        if self.may_step(ids := self.idle()):
            self.over[ids] = True
            self.envs.send(self.actions(ids.tolist()), ids)

    def send_reset(self):
        self.envs.send_reset(self.idle(), options={"token": next(self.tokens)})

    def recv(self):
        batch = self.envs.recv(int(self.rng.integers(len(self.envs.in_flight) + 1)))
        self.check(
            batch.env_ids.tolist(), batch.obs, batch.terminated, batch.truncated, batch.infos
        )

    def reset(self, **options):
        obs, infos = self.envs.reset(options={"token": next(self.tokens), **options})
        for env_id in range(ROWS):
            if self.spy.first[env_id]:
                assert obs[env_id, STEP] == 0
                self.over[env_id] = False
            self.last[env_id] = obs[env_id].copy()
        return infos

    def masked_reset(self):
        mask = np.zeros(ROWS, bool)
        mask[self.some(2 if self.kind == "games" else 1)] = True
        if self.mode == "Disabled":
            mask |= self.over.reshape(-1, 2).any(1).repeat(2) if self.kind == "games" else self.over
        infos = self.reset(reset_mask=mask)
        assert (self.spy.first == mask | infos.get("restarted", False)).all()

    def live_pids(self):
        self.envs.get_attr("__doc__")  # every worker answers, and so tells its pid
        return self.envs.stats().pids

    def kill(self):
        if self.rng.random() < 0.2:
            os.kill(int(self.rng.choice(self.live_pids())), signal.SIGKILL)
            self.envs.unwrapped.state() if self.kind == "games" else self.envs.get_attr("__doc__")

    def check(self, env_ids, batch, terminated, truncated, infos):
        for row, env_id in enumerate(env_ids):
            info, last = row_of(infos, row), self.last.get(env_id)
            self.last[env_id], self.over[env_id] = (
                batch[row].copy(),
                terminated[row] | truncated[row],
            )
            stepped = info.get("final_obs", batch[row])
            if "restarted" in info or not info.get("active", True):
                self.over[env_id] |= "restarted" in info
                continue
            assert self.spy.first[env_id] == (stepped[STEP] == 0)
            if stepped[STEP]:
                follows = last is not None and last[TOKEN] == stepped[BEFORE]
                (self.certain if follows else self.doubtful).add(int(stepped[TOKEN]))
            if "episode" in info:
                self.episodes += 1
                assert (info["episode"]["r"], info["episode"]["l"]) == (
                    stepped[RETURN],
                    stepped[STEP],
                )


@pytest.mark.filterwarnings("ignore:These envs spend", "ignore:When the pool closed")
@pytest.mark.parametrize("on_error", ["raise", "restart"])
@pytest.mark.parametrize(
    "mode",
    ["NextStep", *(pytest.param(x, marks=pytest.mark.slow) for x in ["SameStep", "Disabled"])],
)
@pytest.mark.parametrize("kind", ["envs", "threads", "shards", "games"])
def test_wrappers_record_what_was_delivered_and_nothing_else(kind, mode, on_error):
    steps, episodes = Session(kind, mode, on_error, seed=3).run(600)
    assert steps > 100 and episodes > 10


def test_rows_that_were_in_no_episode_are_not_ended_by_a_loss():
    with pool_of("shards", "NextStep", on_error="restart") as envs:
        envs.reset()
        envs.step([PLAIN, END] * 3)
        assert envs.step([RAISE, *[PLAIN] * 5])[3].tolist() == [True] + [False] * 5
    with pool_of("games", "NextStep", on_error="restart") as envs:
        envs.reset()
        envs.step([PLAIN, END] * 3)
        *_, truncated, infos = envs.step([RAISE, *[PLAIN] * 5])
        assert truncated[:2].tolist() == infos["active"][:2].tolist() == [True, False]
        assert envs.state().tolist() == [2, 1, 1]


def test_part_of_a_shard_that_raised_cannot_be_reset():
    with pool_of("shards", "NextStep") as envs:
        envs.reset()
        with pytest.raises(ZeroDivisionError):
            envs.step([RAISE, *[PLAIN] * 5])
        with pytest.raises(error.ResetNeeded):
            envs.reset(options={"reset_mask": np.arange(ROWS) == 0})
        envs.reset(options={"reset_mask": np.arange(ROWS) < 2})


def test_a_rebuilt_env_renders_the_episode_that_it_then_starts():
    with shmvec.make_vec("CartPole-v1", 1, render_mode="rgb_array", on_error="restart") as envs:
        envs.reset(seed=0)
        os.kill(int(envs.stats().pids[0]), signal.SIGKILL)
        assert envs.step([0])[3].all()
        (frame,) = envs.render()
        envs.step([0])
        assert (envs.render()[0] == frame).all()


@pytest.mark.parametrize("method", ["send_reset", "get_attr", "step"])
def test_an_endless_argument_is_refused(method):
    with pool_of("envs", "NextStep", num_workers=0) as envs, pytest.raises(ValueError):
        getattr(envs, method)(*["name"] * (method == "get_attr"), range(10**10))
