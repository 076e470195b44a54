"""A seeded random mix of every public call with faults and interrupts, through stacked wrappers.

Each request carries a token of its own, which the env stamps on all that it returns. So a stale,
repeated, torn or lost row shows, and so does a wrong episode return or transition.

The model is each env's last observation, and whether that ended an episode. From those and the
action follows every value of the next row, whether it comes by `step`, by `recv`, in a rollout or
after a restore.
"""

import asyncio
import collections
import contextlib
import copy
import dataclasses
import functools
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
from shmvec.wrappers import NormalizeReward, RecordEpisodeStatistics, RecordTransitions
from tests.support.compare import row_of
from tests.support.interrupts import interrupted

NAME, TOKEN, BEFORE, STEP, RETURN = range(5)
PLAIN, END, TALK, NAP, RAISE, BAD_INFO, NAN, KILL, HANG, SIGNAL = range(10)
SIZE = 5
SHAPES = {
    "workers": {"num_workers": 2},
    "restarts": {"num_workers": 3, "on_error": "restart"},
    "in-process": {"num_workers": 0, "on_error": "restart"},
    "unshared": {"num_workers": 3, "shared_memory": False, "max_concurrency": 2},
    "threads": {"num_workers": 2, "threaded": True, "on_error": "restart"},
    "threads in-process": {"num_workers": 0, "threaded": True},
    "new processes": {"num_workers": SIZE, "rebuild_every": 25},
    "new processes and restarts": {"num_workers": SIZE, "rebuild_every": 25, "on_error": "restart"},
}
MODES = ["NextStep", "SameStep", "Disabled"]


class Stamped(gymnasium.Env):
    """An action is ten times a token, plus what to do."""

    self_contained = True
    observation_space = spaces.Box(-1, 1e12, (5,), np.float64)
    action_space = spaces.Discrete(10**9)

    def __init__(self, name, caller, scene=0):
        self.name, self.caller, self.scene, self.obs = name, caller, scene, np.zeros(5)
        self.note = None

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


def start_of(env_id, token=-1):
    return np.array([env_id, token, -1, 0, 0], float)


def outcome_of(env_id, obs, action):
    """Return the observation, the reward and `terminated` that a step from `obs` must give."""
    token, what = divmod(int(action), 10)
    assert what not in (RAISE, KILL, HANG), "a row of a step that cannot have finished"
    reward, total = (np.nan, -np.inf) if what == NAN else (token % 7, obs[RETURN] + token % 7)
    return np.array([env_id, token, obs[TOKEN], obs[STEP] + 1, total]), reward, what == END


def same(ours, theirs):
    return np.array_equal(ours, theirs, equal_nan=True)


def must_refuse(kind, call, *args):
    try:
        call(*args)
    except kind:
        return
    raise AssertionError(f"{call.__qualname__} was not refused")


class Policy:
    """Acts at random, and keeps all that it was given in its extras. Its memory counts steps."""

    def __init__(self, seed, faults):
        self.rng, self.faults = np.random.default_rng(seed), faults

    def __call__(self, given, memory):
        obs, rng = getattr(given, "obs", given), self.rng
        what = rng.choice([PLAIN, END, TALK, NAP], len(obs), p=[0.7, 0.22, 0.07, 0.01])
        if self.faults:
            what = np.where(rng.random(len(obs)) < 0.04, rng.choice(self.faults), what)
        actions = 10 * rng.integers(10**7, 10**8, len(obs)) + what  # above the driver's tokens
        extras = {"action": actions.copy(), "obs": obs.copy(), "memory": memory.copy()}
        if given is not obs:
            extras |= {"env_id": given.env_ids, "first": given.first, "reward": given.rewards}
            extras["token"] = given.infos.get("token", np.zeros(len(obs), int))
        return shmvec.Decision(actions, extras, memory + 1)


@dataclasses.dataclass
class Saved:
    """What the model knows of an env in a snapshot."""

    obs: np.ndarray
    over: bool
    note: object
    bypassed: bool


@dataclasses.dataclass
class Tally:
    """What a collector keeps of each env's episode, which it may have joined half way."""

    returns: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(SIZE))
    lengths: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(SIZE, int))
    joined: bool = False  # it stands at a state of the envs alone, and has not stepped since
    from_reset: bool = True  # so the wrappers beneath it have seen whole episodes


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
        self.scaled, self.envs = scaled, RecordTransitions(scaled)
        self.ways = {"lock-step": {}, "first-k": {"batch_size": int(self.rng.integers(1, SIZE))}}
        if not options.get("threaded"):
            self.ways["in workers"] = {"in_workers": True}
        self.collectors = {}
        self.left_at = {}  # for each collector that stands somewhere, `changes` by then
        self.changes = 0  # how often an env is known to have moved
        self.risk = 0.02  # of a fault in each of the next actions
        self.states = collections.defaultdict(lambda: collections.deque(maxlen=4))
        self.held = collections.deque(maxlen=3)  # rollouts, each with a copy
        self.expected = {}  # for each env in flight, the token that it was sent
        self.last = {}  # for each env whose rows have all been seen, the last observation
        self.over = {}  # and whether it ended an episode, with no reset since
        self.asked = {}  # each env's latest action, or None for a reset
        self.names = {}  # the name in each env's latest restored observation
        self.bypassed = set()  # the envs whose latest rows did not pass through the wrappers
        self.armed = False
        self.counts = collections.Counter()

    def on_signal(self, *_):
        if self.armed:
            self.armed = False
            raise KeyboardInterrupt

    def run(self, turns):
        before = signal.signal(SIGUSR1, self.on_signal)
        moves = [self.send] * 5 + [self.recv] * 6 + [self.step] * 4 + [self.send_reset] * 2
        moves += [self.reset, self.call, self.by_halves, self.take]
        moves += [self.ready, self.ready, self.snapshot, self.restore, self.collect, self.rebuild]
        try:
            with self.envs:
                self.reset()
                for turn in range(5 * turns):  # timing decides what gets through
                    if turn >= turns and not self.untried():
                        break
                    move = self.one_of(moves)
                    if move in (self.snapshot, self.restore, self.collect):
                        at_rest = move == self.collect or self.rng.random() < 0.6
                        while at_rest and self.expected:
                            self.attempt(self.recv)
                    self.attempt(move)
                    if move in (self.restore, self.collect) and self.rng.random() < 0.3:
                        self.risk = 0.3  # a lost row must repeat one that came in an unusual way
                        self.attempt(self.step)
        finally:
            signal.signal(SIGUSR1, before)
        assert not self.untried(), self.counts
        return self.counts

    def untried(self):
        kinds = ["stack", "pool", "some", "one", "list", "a collector"]
        wanted = ["errors", "ready", "rebuilds", *(f"restores of {kind}" for kind in kinds)]
        wanted += [f"rollouts {way}" for way in self.ways]
        return [each for each in wanted if not self.counts[each]]

    def one_of(self, choices):
        return choices[self.rng.integers(len(choices))]

    def attempt(self, move):
        # How far into a move an interrupt may land.
        reach = {self.snapshot: 1000, self.restore: 1000, self.collect: 4000, self.rebuild: 1000}
        reach = reach.get(move, 200)
        was_expected, after = dict(self.expected), self.rng.integers(12.5 * reach)
        try:
            try:
                self.armed = True
                if after >= reach:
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
            if move in (self.restore, self.collect):
                self.core.set_attr("name", list(range(SIZE)))
            if move in (self.restore, self.collect, self.call):  # it may be half set
                self.core.set_attr("note", None)
            of_all = (self.step, self.reset, self.by_halves, self.restore, self.collect)
            if len(coming) > len(self.expected) or move in of_all:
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
        if move in (self.recv, self.ready) and not isinstance(caught, shmvec.StepTimeoutError):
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
            what = self.rng.choice(self.faults) if self.rng.random() < self.risk else what
            if self.hangs_left and self.rng.random() < 0.003:
                what, self.hangs_left = HANG, self.hangs_left - 1
            self.expected[env_id] = token = next(self.tokens)
            self.asked[env_id] = 10 * token + int(what)
            actions.append(self.asked[env_id])
        self.risk = 0.02
        return actions if self.rng.random() < 0.2 else np.array(actions, np.int64)

    def send(self, ids=None):
        ids = self.idle() if ids is None else ids
        actions = self.actions(ids)
        self.envs.send(actions, ids, extras={"token": np.array(actions, np.int64) // 10})

    def send_reset(self, ids=None):
        ids, token = ids or self.idle(), next(self.tokens)
        self.expected |= dict.fromkeys(ids, token)
        self.asked |= dict.fromkeys(ids)
        self.envs.send_reset(ids, options={"token": token})

    def recv(self):
        k = int(self.rng.integers(len(self.expected) + 1))
        timeout = 0.0 if self.rng.random() < 0.2 else None
        batch = self.envs.recv(k, timeout)
        assert len(batch.env_ids) == k or (timeout == 0 and len(batch.env_ids) < k)
        self.check_batch(batch)

    def ready(self):
        """Another task may send some of the k meanwhile, and an earlier wait may be cancelled."""
        ids = self.idle() if self.rng.random() < 0.3 else []
        k, cancels = int(self.rng.integers(len(self.expected) + len(ids) + 1)), self.rng.random()
        raised = []

        async def until_ready(k):
            try:
                await self.envs.ready(k)
            except (Exception, KeyboardInterrupt) as caught:
                raised.append(caught)  # asyncio would only log a cancelled task's

        async def wait():
            if cancels < 0.3:
                task = asyncio.create_task(until_ready(len(self.expected)))
                await asyncio.sleep(1e-4)
                task.cancel()
                await asyncio.wait([task])
            if raised:
                return
            task = asyncio.create_task(until_ready(k))
            try:
                if ids:
                    await asyncio.sleep(1e-4)
                    self.send(ids)
                await task
            finally:
                task.cancel()  # if the send was refused

        self.armed = False  # asyncio's own code does not survive an interrupt at every point
        try:
            asyncio.run(wait())
        finally:
            if raised:
                raise raised[0]
        self.armed = True
        batch = self.envs.recv(k, 0.0)
        assert len(batch.env_ids) == k, "ready returned too soon"
        self.counts["ready"] += 1
        self.check_batch(batch)

    def step(self):
        if not self.expected:
            actions = self.actions(range(SIZE))
            result = self.envs.step(actions, extras={"token": np.array(actions) // 10})
            self.check(range(SIZE), *result)

    def by_halves(self):
        """Beneath the wrappers, so a reset follows. The wait may time out, and be dropped."""
        if not self.expected:
            self.core.step_async(self.actions(range(SIZE)))
            faults = (ZeroDivisionError, TypeError, shmvec.StepTimeoutError)
            with contextlib.suppress(multiprocessing.TimeoutError, *faults):
                self.check(range(SIZE), *self.core.step_wait(self.one_of([None, 0])))
            self.reset()

    def reset(self):
        token = next(self.tokens)
        self.expected, self.asked = dict.fromkeys(range(SIZE), token), dict.fromkeys(range(SIZE))
        obs, infos = self.envs.reset(options={"token": token})
        assert (obs[:, TOKEN] == token).all() and infos.keys() == {"token", "_token"}
        self.check(range(SIZE), obs, np.zeros(SIZE), *np.zeros((2, SIZE), bool), infos)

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

    def rebuild(self):
        """Of an idle env, as it was or as another, or by a factory that fails."""
        if self.rng.random() < 0.7 or not (ids := self.idle()[:1]):
            return
        if self.expected and self.rng.random() < 0.3:
            must_refuse(error.AlreadyPendingCallError, self.envs.rebuild, [*self.expected])
        scene, notes = next(self.tokens), self.core.get_attr("note", ids)
        new = functools.partial(Stamped, ids[0], os.getpid(), scene)
        factory = self.one_of([None, new, functools.partial(int, "no scene")])
        self.last.pop(ids[0], None)
        try:
            self.envs.rebuild(ids, factory and [factory])
        except ValueError as caught:
            assert "no scene" in str(caught) and factory.func is int
        else:
            assert factory is None or self.core.get_attr("scene", ids) == (scene,)
        must_refuse(error.ResetNeeded, self.core.send, [PLAIN], ids)
        assert self.core.get_attr("note", ids) == notes, "a lost attribute"
        self.counts["rebuilds"] += 1
        self.changes += 1
        self.send_reset(ids)

    def take(self):
        steps = self.envs.take()
        self.counts["transitions"] += len(steps)
        if len(steps):
            assert (steps.obs[:, NAME] == steps.env_ids).all()
            assert (steps.next_obs[:, TOKEN] == steps.actions // 10).all()
            assert (steps.next_obs[:, TOKEN] == steps.extras["token"]).all()
            assert (steps.next_obs[:, BEFORE] == steps.obs[:, TOKEN]).all()
            assert (steps.rewards == steps.extras["token"] % 7).all()

    def snapshot(self):
        """Of the whole stack, or beneath it of the whole pool, of some envs or of one."""
        kind = self.one_of(["stack", "pool", "some", "one", "one"])
        count = {"some": self.rng.integers(2, SIZE), "one": 1}.get(kind)
        ids = self.rng.permutation(SIZE)[:count].tolist() if count else list(range(SIZE))
        envs, chosen = self.envs if kind == "stack" else self.core, ids if count else None
        if set(envs.in_flight.tolist()) & set(ids):
            must_refuse((error.AlreadyPendingCallError, error.ResetNeeded), envs.snapshot, chosen)
        elif self.last.keys() - self.expected.keys() >= set(ids):
            self.states[kind].append((envs.snapshot(chosen), self.saved(ids)))

    def saved(self, ids):
        notes = self.core.get_attr("note", ids)
        return [
            Saved(self.last[each], self.over[each], note, each in self.bypassed)
            for each, note in zip(ids, notes, strict=True)
        ]

    def restore(self):
        kind = self.one_of(["stack", "pool", "some", "one", "list"])
        if not (states := self.states["one" if kind == "list" else kind]):
            return
        state, saved = self.one_of(states)
        envs, ids = self.envs if kind == "stack" else self.core, list(range(SIZE))
        if kind == "some":
            ids = self.rng.permutation(SIZE)[: len(saved)].tolist()
        elif kind in ("one", "list"):
            ids = self.rng.permutation(SIZE)[: self.rng.integers(1, SIZE + 1)].tolist()
            chosen = [self.one_of(states) if kind == "list" else (state, saved) for _ in ids]
            state = [each[0] for each in chosen] if kind == "list" else state
            saved = [each[1][0] for each in chosen]
        chosen = None if kind in ("stack", "pool") else ids
        if set(envs.in_flight.tolist()) & set(ids):
            must_refuse(error.AlreadyPendingCallError, envs.restore, state, chosen)
        if self.expected.keys() & ids:  # a wrapper may hold back a row that the pool has given
            return
        obs, infos = envs.restore(state, chosen, self.one_of([None, 7]))
        assert same(obs, [each.obs for each in saved]), "a wrong restored row"
        for row, each in enumerate(saved):
            info = row_of(infos, row)
            is_a_wrappers = kind == "stack" and each.bypassed  # then it is the last that it gave
            if not is_a_wrappers:
                assert info.get("token") == each.obs[TOKEN] or "restarted" in info, "a stale info"
        self.go_back(ids, saved, bypassed=kind != "stack")
        self.counts[f"restores of {kind}"] += 1

    def go_back(self, ids, saved, bypassed):
        notes = tuple(each.note for each in saved)
        assert self.core.get_attr("note", ids) == notes, "an attribute was not restored"
        self.core.set_attr("name", ids, ids)  # or a copy's rows could pass for its original's
        for env_id, each in zip(ids, saved, strict=True):
            self.stand_at(env_id, each.obs, each.over, bypassed or each.bypassed)
            self.names[env_id] = each.obs[NAME]

    def stand_at(self, env_id, obs, over, bypassed):
        self.last[env_id], self.over[env_id] = obs.copy(), over
        (self.bypassed.add if bypassed else self.bypassed.discard)(env_id)
        self.changes += 1

    def collect(self):
        """A few rollouts in one way, over the wrappers that can run in workers or beneath them."""
        way, envs = self.one_of(list(self.ways)), self.one_of([self.core, self.scaled])
        key = way, envs, self.one_of(["obs", "batch"])
        if key not in self.collectors:
            options = {"policy_input": key[2], "memory": np.int64(0), **self.ways[way]}
            self.collectors[key] = shmvec.Collector(envs, Policy(0, []), seed=0, **options)
        collector = self.collectors[key]
        if self.left_at.pop(key, self.changes) != self.changes:
            must_refuse(error.ResetNeeded, collector.collect, 1)
        tally = self.begin(collector, envs)
        for _ in range(self.rng.integers(1, 4)):
            faults = self.faults if self.rng.random() < 0.3 else []
            if self.core.num_workers and self.rng.random() < 0.01:
                faults = [HANG]
            collector.policy = Policy(self.rng.integers(1 << 30), faults)
            steps = int(self.rng.integers(1, 7))
            try:
                if way == "in workers" and self.rng.random() < 0.5:
                    collector.send(steps)
                    must_refuse(error.AlreadyPendingCallError, envs.reset)
                    rollout = collector.recv()
                else:
                    rollout = collector.collect(steps)
            except (ZeroDivisionError, shmvec.ShmvecError) as caught:
                assert faults and not isinstance(caught, error.Error), f"no fault gave {caught!r}"
                self.counts["errors in rollouts"] += 1
                collector.policy, faults = Policy(self.rng.integers(1 << 30), []), []
                rollout, tally = collector.collect(steps), self.after_reset(envs)
            assert rollout.valid.shape == (steps, SIZE)
            assert rollout.valid[1:].all() or faults, "an episode was lost without a fault"
            assert (rollout.first == (rollout.obs[..., STEP] == 0)).all(), "a wrong first"
            self.check_rollout(rollout, tally, envs)
            self.counts[f"rollouts {way}"] += 1
            if self.rng.random() < 0.2:
                state = collector.snapshot(), self.saved(list(range(SIZE))), copy.deepcopy(tally)
                self.states[envs].append(state)
        self.left_at[key] = self.changes

    def begin(self, collector, envs):
        """From any collector's snapshot, from where the envs stand, or with a reset."""
        everyone, draw = list(range(SIZE)), self.rng.random()
        if draw < 0.25 and self.states[envs]:
            state, saved, tally = self.one_of(self.states[envs])
            collector.restore(state)
            self.go_back(everyone, saved, bypassed=envs is self.core)
            self.counts["restores of a collector"] += 1
            return copy.deepcopy(tally)
        if draw < 0.6 and len(self.last) == SIZE and not (envs is self.scaled and self.bypassed):
            collector.restore(envs.snapshot())
            for env_id in everyone:
                obs = start_of(env_id) if self.over[env_id] else self.last[env_id]
                self.stand_at(env_id, obs, False, envs is self.core)
            return Tally(joined=True, from_reset=False)
        collector.reset()
        return self.after_reset(envs)

    def after_reset(self, envs):
        for env_id in range(SIZE):
            self.stand_at(env_id, start_of(env_id), False, envs is self.core)
        return Tally()

    def check_rollout(self, rollout, tally, envs):
        extras, ends = rollout.extras, itertools.count()
        assert same(extras["action"], rollout.actions), "not the policy's actions"
        assert same(extras["obs"], rollout.obs[:-1]), "not what the policy saw"
        assert same(extras["memory"], rollout.memory[:-1]), "not the memory that the policy got"
        for t, env_id in np.ndindex(rollout.valid.shape):
            at, obs, valid = (t, env_id), self.last[env_id], rollout.valid[t, env_id]
            assert same(rollout.obs[at], obs), "a wrong observation in a rollout"
            assert rollout.memory[at] == tally.lengths[env_id], "a wrong memory"
            if "first" in extras:
                assert extras["env_id"][at] == env_id
                assert extras["token"][at] == obs[TOKEN], "a stale info"
                # A state of the envs alone has no rewards.
                paid = obs[TOKEN] % 7 if obs[STEP] and not (tally.joined and t == 0) else 0
                assert extras["first"][at] == (obs[STEP] == 0), "a wrong first"
                assert extras["reward"][at] == paid or obs[RETURN] == -np.inf
            assert valid or self.restarts, "a step was voided"
            after, reward, terminated = (
                outcome_of(env_id, obs, rollout.actions[at]) if valid else (obs, 0, False)
            )
            assert same(rollout.rewards[at], reward), "a wrong reward in a rollout"
            assert (rollout.terminated[at], rollout.truncated[at]) == (terminated, not valid)
            tally.returns[env_id] += reward
            tally.lengths[env_id] += valid
            if terminated or not valid:
                self.check_ending(rollout, next(ends), at, after, tally, envs)
                after, tally.returns[env_id], tally.lengths[env_id] = start_of(env_id), 0, 0
            self.stand_at(env_id, after, False, envs is self.core)
        assert same(rollout.obs[-1], [self.last[each] for each in range(SIZE)]), "a wrong last row"
        assert same(rollout.memory[-1], tally.lengths), "a wrong memory"
        assert len(rollout.final_obs) == len(rollout.episode_returns) == next(ends)
        tally.joined = False
        self.held.append((rollout.obs, rollout.obs.copy()))
        assert all(same(*each) for each in self.held), "a kept rollout changed"

    def check_ending(self, rollout, end, at, obs, tally, envs):
        info, valid = row_of(rollout.final_infos, end), rollout.valid[at]
        assert same(rollout.final_obs[end], obs), "a wrong final observation"
        assert rollout.final_memory[end] == rollout.memory[at] + 1, "a wrong final memory"
        assert same(rollout.episode_returns[end], tally.returns[at[1]]), "a wrong return"
        assert rollout.episode_lengths[end] == tally.lengths[at[1]], "a wrong length"
        assert info["token"] == obs[TOKEN] if valid else info["restarted"], "a wrong final info"
        if envs is self.scaled and tally.from_reset:
            assert "episode" in info, "an episode was left out"
        if "episode" in info and (tally.from_reset or self.mode != "Disabled"):
            self.check_episode(info["episode"], obs)

    def check_episode(self, episode, obs):
        self.counts["episodes"] += 1
        total = np.nan_to_num(episode["r"], nan=-np.inf)
        assert (total, episode["l"]) == (obs[RETURN], obs[STEP])

    def check_batch(self, batch):
        flags = batch.terminated, batch.truncated
        self.check(batch.env_ids, batch.obs, batch.rewards, *flags, batch.infos, batch.first)

    def check(self, env_ids, batch, rewards, terminated, truncated, infos, first=None):
        for row, env_id in enumerate(env_ids):
            token, info, obs = self.expected.pop(env_id), row_of(infos, row), batch[row]
            last, was_over = self.last.get(env_id), self.over.get(env_id)
            action, ended = self.asked[env_id], bool(terminated[row] or truncated[row])
            self.counts["rows"] += 1
            resets_at_once = ended and self.mode == "SameStep"
            self.stand_at(env_id, obs, ended and not resets_at_once, False)
            name = self.names.get(env_id) if truncated[row] else None
            assert obs[NAME] in (env_id, name), "another env's row"
            assert truncated[row] == ("restarted" in info) and (self.restarts or not truncated[row])
            assert ("final_obs" in info) == ("final_info" in info) == resets_at_once
            assert not resets_at_once or same(obs, start_of(env_id)), "no autoreset"
            stepped, own = info.get("final_obs", obs), info.get("final_info", info)
            starts = not truncated[row] and stepped[STEP] == 0
            assert first is None or first[row] == starts, "a wrong first"
            if action is not None and last is not None:
                assert starts == (was_over and self.mode == "NextStep"), "a wrong autoreset"
            if truncated[row]:
                assert last is None or (stepped == last).all(), "a wrong lost row"
                assert action is not None and (rewards[row], terminated[row]) == (0, False)
                continue
            if stepped[TOKEN] == -1:
                assert self.mode == "NextStep" and rewards[row] == 0, "a step was skipped"
            else:
                assert stepped[TOKEN] == token, "a stale row"
            assert own["token"] == stepped[TOKEN], "a stale info"
            assert own.get("text", str(token) * 200) == str(token) * 200, "a stale info"
            if starts or action is None:
                assert same(stepped, start_of(env_id, token if action is None else -1))
                assert (rewards[row], terminated[row]) == (0, False)
            else:
                after, reward, ends = outcome_of(env_id, stepped if last is None else last, action)
                assert last is None or same(stepped, after), "a step in between was hidden"
                assert same(rewards[row], reward) and terminated[row] == ends
                assert ("text" in own) == (action % 10 == TALK)
            if "episode" in info and self.mode != "Disabled":
                self.check_episode(info["episode"], stepped)
