"""A seeded random mix of every public call with faults and interrupts, through stacked wrappers.

Each request carries a token of its own, which the env stamps on all that it returns. So a stale,
repeated, torn or lost row shows, and so does a wrong episode return or transition.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import time

import gymnasium
import numpy as np
from gymnasium import error, spaces

import shmvec
from shmvec._base.infos import row_of
from shmvec.wrappers import NormalizeReward, RecordEpisodeStatistics, RecordTransitions
from tests.support.interrupts import interrupted

NAME, TOKEN, BEFORE, STEP, RETURN = range(5)
PLAIN, END, TALK, NAP, RAISE, BAD_INFO, NAN, KILL, HANG, SIGNAL = range(10)
SIZE = 5


class Stamped(gymnasium.Env):
    """An action is ten times a token, plus what to do."""

    observation_space = spaces.Box(-1, 1e12, (5,), np.float64)
    action_space = spaces.Discrete(10**9)

    def __init__(self, name, caller):
        self.name, self.caller, self.obs = name, caller, np.zeros(5)

    def reset(self, *, seed=None, options=None):
        token = options["token"] if options else -1
        self.obs = np.array([self.name, token, -1, 0, 0], float)
        return self.obs, {"token": token}

    def step(self, action):
        token, what = divmod(int(action), 10)
        if what == RAISE:
            raise ZeroDivisionError(token)
        if what in (KILL, SIGNAL):
            os.kill(*((os.getpid(), signal.SIGKILL) if what == KILL else (self.caller, SIGUSR1)))
        time.sleep({NAP: 0.003, HANG: 1000}.get(what, 0))
        old, reward = self.obs, float(token % 7)
        total = -np.inf if what == NAN else old[RETURN] + reward
        self.obs = np.array([self.name, token, old[TOKEN], old[STEP] + 1, total])
        info = {"token": token} | ({"text": str(token) * 200} if what == TALK else {})
        info |= {"lock": threading.Lock()} if what == BAD_INFO else {}
        return self.obs, np.nan if what == NAN else reward, what == END, False, info

    def echo(self, token, seconds=0):
        time.sleep(seconds)
        return self.name, token


SIGUSR1 = signal.SIGUSR1


class Driver:
    def __init__(self, seed, **options):
        self.rng, self.tokens = np.random.default_rng(seed), itertools.count(1)
        self.mode = options["autoreset_mode"]
        self.restarts = options.get("on_error") == "restart"
        self.faults = [RAISE, BAD_INFO, NAN, SIGNAL]
        if options["num_workers"]:
            options["step_timeout"] = 0.5
            self.faults += [KILL] * 2 * self.restarts
        self.hangs_left = 1 if options["num_workers"] else 0
        pid = os.getpid()
        factories = [lambda name=name: Stamped(name, pid) for name in range(SIZE)]
        self.core = shmvec.AsyncVectorEnv(factories, context="fork", **options)
        scaled = NormalizeReward(RecordEpisodeStatistics(self.core), clip=None, epsilon=1e-300)
        scaled.frozen = True  # so it changes nothing, but refuses a NaN
        self.envs = RecordTransitions(scaled)
        self.expected = {}  # for each env in flight, the token that it was sent
        self.last = {}  # for each env whose rows have all been seen, the last observation
        self.armed = False
        self.counts = dict.fromkeys(["rows", "episodes", "errors", "interrupts", "transitions"], 0)

    def on_signal(self, *_):
        if self.armed:
            self.armed = False
            raise KeyboardInterrupt

    def run(self, turns):
        before = signal.signal(SIGUSR1, self.on_signal)
        moves = [self.send] * 5 + [self.recv] * 6 + [self.step] * 4 + [self.send_reset] * 2
        moves += [self.reset, self.call, self.by_halves, self.take]
        try:
            with self.envs:
                self.reset()
                for turn in range(5 * turns):  # timing decides whether an error gets through
                    if turn >= turns and self.counts["errors"]:
                        break
                    self.attempt(moves[self.rng.integers(len(moves))])
        finally:
            signal.signal(SIGUSR1, before)
        return self.counts

    def attempt(self, move):
        was_expected, after = dict(self.expected), self.rng.integers(2500)
        try:
            try:
                self.armed = True
                if after >= 200:
                    move()
                elif interrupted(move, after, as_a_signal=True):
                    raise KeyboardInterrupt
            finally:
                self.armed = False
        except KeyboardInterrupt:
            self.counts["interrupts"] += 1
            self.last.clear()
            with contextlib.suppress(Exception):
                self.core.step_wait()  # Gymnasium's rule: a pending call must be waited for
            with contextlib.suppress(Exception):
                self.core.call_wait()
            coming = self.envs.in_flight.tolist()
            self.expected = {each: self.expected[each] for each in coming if each in self.expected}
            if len(coming) > len(self.expected) or move in (self.step, self.reset, self.by_halves):
                self.reset()
        except (error.ResetNeeded, error.AlreadyPendingCallError):
            self.expected = was_expected if move != self.reset else {}
            if move == self.reset:
                self.last.clear()
        except (ZeroDivisionError, shmvec.ShmvecError) as caught:
            self.on_error(caught, move)
        assert self.envs.in_flight.tolist() == sorted(self.expected)

    def on_error(self, caught, move):
        self.counts["errors"] += 1
        assert caught.env_ids and set(caught.env_ids) <= self.expected.keys(), "an old failure"
        if isinstance(caught, ZeroDivisionError):
            assert caught.args[0] == self.expected[min(caught.env_ids)], "an old exception"
        coming = self.envs.in_flight.tolist()
        if move == self.recv and not isinstance(caught, shmvec.StepTimeoutError):
            assert self.expected.keys() - coming == set(caught.env_ids), "another row was lost"
        for env_id in self.expected.keys() - coming:
            del self.expected[env_id]
            self.last.pop(env_id, None)

    def idle(self):
        chosen = self.rng.permutation(SIZE)[: self.rng.integers(1, SIZE + 1)]
        return [each for each in chosen.tolist() if each not in self.expected]

    def actions(self, env_ids):
        actions = []
        for env_id in env_ids:
            what = self.rng.choice([PLAIN, END, TALK, NAP], p=[0.7, 0.2, 0.07, 0.03])
            what = self.rng.choice(self.faults) if self.rng.random() < 0.02 else what
            if self.hangs_left and self.rng.random() < 0.003:
                what, self.hangs_left = HANG, self.hangs_left - 1
            self.expected[env_id] = token = next(self.tokens)
            actions.append(10 * token + int(what))
        return actions if self.rng.random() < 0.2 else np.array(actions, np.int64)

    def send(self):
        ids = self.idle()
        actions = self.actions(ids)
        self.envs.send(actions, ids, extras={"token": np.array(actions, np.int64) // 10})

    def send_reset(self):
        ids, token = self.idle(), next(self.tokens)
        self.expected |= dict.fromkeys(ids, token)
        self.envs.send_reset(ids, options={"token": token})

    def recv(self):
        k = int(self.rng.integers(len(self.expected) + 1))
        timeout = 0.0 if self.rng.random() < 0.2 else None
        batch = self.envs.recv(k, timeout)
        assert len(batch.env_ids) == k or (timeout == 0 and len(batch.env_ids) < k)
        self.check(batch.env_ids, batch.obs, batch.rewards, batch.truncated, batch.infos)

    def step(self):
        if not self.expected:
            actions = self.actions(range(SIZE))
            result = self.envs.step(actions, extras={"token": np.array(actions) // 10})
            self.check(range(SIZE), result[0], result[1], result[3], result[4])

    def by_halves(self):
        """Beneath the wrappers, so a reset follows. The wait may time out, and be dropped."""
        if not self.expected:
            self.core.step_async(self.actions(range(SIZE)))
            faults = (ZeroDivisionError, TypeError, shmvec.StepTimeoutError)
            with contextlib.suppress(multiprocessing.TimeoutError, *faults):
                obs, rewards, _, cut, infos = self.core.step_wait([None, 0][self.rng.integers(2)])
                self.check(range(SIZE), obs, rewards, cut, infos)
            self.reset()

    def reset(self):
        token = next(self.tokens)
        self.expected = dict.fromkeys(range(SIZE), token)
        obs, infos = self.envs.reset(options={"token": token})
        assert (obs[:, TOKEN] == token).all() and infos.keys() == {"token", "_token"}
        self.check(range(SIZE), obs, np.zeros(SIZE), np.zeros(SIZE, bool), infos)

    def call(self):
        token, ids = next(self.tokens), self.rng.permutation(SIZE)[:3].tolist()
        if self.rng.random() < 0.3:
            self.core.call_async("echo", -token, 0.002)
            with contextlib.suppress(multiprocessing.TimeoutError):
                assert {each[1] for each in self.core.call_wait(0)} == {-token}
        assert self.envs.call_on(ids, "echo", token) == tuple((each, token) for each in ids)
        self.envs.set_attr("note", token, ids)
        assert self.envs.get_attr("note", ids) == (token,) * 3
        assert len(self.envs.stats().steps) == SIZE

    def take(self):
        steps = self.envs.take()
        self.counts["transitions"] += len(steps)
        if len(steps):
            assert (steps.obs[:, NAME] == steps.env_ids).all()
            assert (steps.next_obs[:, TOKEN] == steps.actions // 10).all()
            assert (steps.next_obs[:, TOKEN] == steps.extras["token"]).all()
            assert (steps.next_obs[:, BEFORE] == steps.obs[:, TOKEN]).all()
            assert (steps.rewards == steps.extras["token"] % 7).all()

    def check(self, env_ids, batch, rewards, truncated, infos):
        for row, env_id in enumerate(env_ids):
            token, info, obs = self.expected.pop(env_id), row_of(infos, row), batch[row]
            last, self.last[env_id] = self.last.get(env_id), obs.copy()
            self.counts["rows"] += 1
            assert obs[NAME] == env_id, "another env's row"
            assert truncated[row] == ("restarted" in info) and (self.restarts or not truncated[row])
            stepped, own = info.get("final_obs", obs), info.get("final_info", info)
            if truncated[row]:
                assert last is None or (stepped == last).all(), "a wrong lost row"
                continue
            if stepped[TOKEN] == -1:
                assert self.mode == "NextStep" and rewards[row] == 0, "a step was skipped"
            else:
                assert stepped[TOKEN] == token, "a stale row"
            assert own["token"] == stepped[TOKEN], "a stale info"
            assert own.get("text", str(token) * 200) == str(token) * 200, "a stale info"
            if stepped[STEP] and last is not None:
                assert stepped[BEFORE] == last[TOKEN], "a step in between was hidden"
            if "episode" in info and self.mode != "Disabled":
                self.counts["episodes"] += 1
                total = np.nan_to_num(info["episode"]["r"], nan=-np.inf)
                assert (total, info["episode"]["l"]) == (stepped[RETURN], stepped[STEP])
