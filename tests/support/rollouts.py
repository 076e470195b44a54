"""What a collector must do on every back end, against a plain loop over each env."""

import contextlib
import dataclasses
import random
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec import wrappers
from tests.support.compare import assert_same
from tests.support.envs import (
    GATE,
    HANG,
    KILL,
    NAP,
    RAISE,
    Counter,
    Faulty,
    Gate,
    Sampler,
    counters,
    misbehave,
)

WAYS = {"lock-step": {}, "first-k": {"batch_size": 2}, "in-workers": {"in_workers": True}}


class Uneven(Counter):
    """Draws from the global generators, and ends in both manners."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
            random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        obs, reward, done, _, info = super().step(action)
        obs[3] += np.random.random() + random.random()
        return obs, reward + 0.5, done, self.np_random.random() < 0.2, info


def by_row(obs, memory=None):
    actions = (obs[:, 0] * 7 + obs[:, 2] * 3).astype(int) % 50
    extras = {"value": obs.sum(1), "both": {"head": obs[:, :2].astype(np.float32)}}
    if memory is None:
        return shmvec.Decision(actions, extras)
    return shmvec.Decision(actions + memory["sum"][:, 0] % 5, extras, {"sum": memory["sum"] + 1})


def tree_map(function, *trees):
    if isinstance(trees[0], dict):
        return {key: tree_map(function, *(each[key] for each in trees)) for key in trees[0]}
    return None if trees[0] is None else function(*trees)


def stacked(rows):
    return tree_map(lambda *leaves: np.array(leaves), *rows)


def plain_loop(factories, policy, steps, seed, memory=None):
    """Return the fields of one long rollout."""
    columns, ends = [], []
    as_batch, first_row = partial(tree_map, lambda x: x[None]), partial(tree_map, lambda x: x[0])
    for env_id, factory in enumerate(factories):
        rows, state, total, length = [], memory, 0.0, 0
        env = factory()
        obs = env.reset(seed=seed + env_id)[0]
        for t in range(steps):
            decision = policy(obs[None], *([] if memory is None else [as_batch(state)]))
            after, reward, terminated, truncated, info = env.step(decision.actions[0])
            row = {"obs": obs, "memory": state, "actions": decision.actions[0]}
            row |= {"extras": first_row(decision.extras), "rewards": reward}
            rows.append(row | {"terminated": terminated, "truncated": truncated})
            obs, state = after, first_row(decision.memory)
            total, length = total + reward, length + 1
            if terminated or truncated:
                end = {"final_obs": obs, "final_memory": state, "steps": info["steps"]}
                ends.append(
                    (t, env_id, end | {"episode_returns": total, "episode_lengths": length})
                )
                obs, state, total, length = env.reset()[0], memory, 0.0, 0
        columns.append(stacked([*rows, rows[-1] | {"obs": obs, "memory": state}]))
    whole = tree_map(lambda *leaves: np.stack(leaves, 1), *columns)
    return whole, sorted(ends, key=lambda end: end[:2])


def assert_is_part_of(rollout, expected, start):
    whole, ends = expected
    stop = start + len(rollout.valid)
    for name, value in whole.items():
        own = tree_map(lambda x, name=name: x[start : stop + (name in ("obs", "memory"))], value)
        assert_same(getattr(rollout, name), own, name)
    assert rollout.valid.all()
    ends = [end for t, _, end in ends if start <= t < stop]
    assert len(rollout.final_obs) == len(rollout.episode_returns) == len(ends)
    for name, value in stacked(ends).items() if ends else ():
        ours = rollout.final_infos[name] if name == "steps" else getattr(rollout, name)
        assert_same(ours, value, name)
    return stop


def forward_sums(rollout, values, final_values, gamma, lam):
    """GAE by its definition: each row's discounted errors, up to its episode's end."""
    ends = np.argwhere(rollout.terminated | rollout.truncated).tolist()
    finals = dict(zip(map(tuple, ends), final_values, strict=True))
    found = np.zeros(rollout.valid.shape)
    for start, env in np.argwhere(rollout.valid).tolist():
        for t in range(start, len(found)):
            if not rollout.valid[t, env]:
                break
            after = 0 if rollout.terminated[t, env] else finals.get((t, env), values[t + 1, env])
            error = rollout.rewards[t, env] + gamma * after - values[t, env]
            found[start, env] += (gamma * lam) ** (t - start) * error
            if (t, env) in finals:
                break
    return found


def fields(rollout):
    rollout.final_infos.get("episode", {}).pop("t", None)
    return {each.name: getattr(rollout, each.name) for each in dataclasses.fields(rollout)}


def zeros(obs):
    return np.zeros(len(obs), int)


class FailsOnce(Counter):
    """Env 1 misbehaves in the third step of an episode, once in all its lives."""

    def __init__(self, name, what, folder):
        super().__init__(name)
        self.what, self.mark = what, Path(folder, "failed")

    def step(self, action):
        if (self.name, self.steps) == (1, 2) and not self.mark.exists():
            self.mark.touch()
            misbehave(self.what)
        return super().step(action)


class Rollouts:
    """A subclass gives `options`, for two workers, and `way`."""

    @pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
    def test_it_equals_a_plain_loop(self, options, way, mode):
        factories, memory = counters(5, Uneven), {"sum": np.array([2, 3])}
        with shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, **options) as envs:
            collector = shmvec.Collector(envs, by_row, seed=3, memory=memory, **way)
            rollouts = [collector.collect(steps) for steps in (1, 4, 13, 2)]
            assert envs.stats().steps.sum() >= 5 * 20
        expected, start = plain_loop(factories, by_row, 20, 3, memory), 0
        for rollout in rollouts:
            start = assert_is_part_of(rollout, expected, start)

    def test_a_policy_that_draws_as_it_loads_leaves_the_envs_their_draws(self, options, way):
        class Policy:
            def __reduce__(self):
                return lambda: (np.random.random(), random.random(), by_row)[-1], ()

            __call__ = staticmethod(by_row)

        factories = counters(4, Uneven)
        with shmvec.AsyncVectorEnv(factories, **options) as envs:
            rollout = shmvec.Collector(envs, Policy(), seed=3, **way).collect(6)
        assert_is_part_of(rollout, plain_loop(factories, by_row, 6, 3), 0)

    def test_nested_and_variable_spaces(self, options):
        space = spaces.Dict(
            text=spaces.Text(5),
            list=spaces.Sequence(spaces.Discrete(3)),
            pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1)]),
        )
        actions = spaces.Dict(word=spaces.Text(5), number=spaces.Discrete(3))

        def policy(obs):
            return {"word": obs["text"], "number": obs["pair"][0]}

        found = []
        with shmvec.AsyncVectorEnv([partial(Sampler, space, actions)] * 3, **options) as envs:
            for way in WAYS.values():
                collector = shmvec.Collector(envs, policy, seed=1, **way)
                found.append([fields(collector.collect(steps)) for steps in (6, 3)])
        assert_same(found[1], found[0])
        assert_same(found[2], found[0])
        rollout, env, finals = found[0][0], Sampler(space, actions), []
        obs, _ = env.reset(seed=3)
        for t in range(6):
            assert rollout["obs"]["text"][t, 2] == rollout["actions"]["word"][t, 2] == obs["text"]
            assert rollout["obs"]["list"][t, 2] == obs["list"]
            obs, _, ended, *_ = env.step(None)
            if ended:
                finals.append(obs["text"])
                obs, _ = env.reset()
        of_env = rollout["terminated"].nonzero()[1] == 2
        assert finals and rollout["final_obs"]["text"][of_env].tolist() == finals

    def test_the_normalisers_stand_still_and_take_each_row_once(self, options, way):
        factories = counters(4, Uneven)
        whole, ends = plain_loop(factories, lambda obs: shmvec.Decision(zeros(obs), {}), 16, 0)
        recorded = wrappers.RecordEpisodeStatistics(shmvec.AsyncVectorEnv(factories, **options))
        inner = wrappers.NormalizeObservation(recorded)
        with wrappers.NormalizeReward(inner, gamma=0.9) as envs:
            collector, seen = shmvec.Collector(envs, zeros, seed=0, **way), whole["obs"][0]
            for start in (0, 8):
                rollout, raw = collector.collect(8), whole["obs"][start : start + 9]
                scaled = (raw - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-8)
                if start == 0:  # after only a reset, no value is magnified
                    scaled = (raw - seen.mean(0)) / np.maximum(seen.std(0), 1)
                assert np.allclose(rollout.obs, scaled.clip(-10, 10), rtol=1e-3, atol=1e-3)
                seen = np.concatenate([seen, *raw[1:]])
                assert inner.statistics.count == len(seen)
                assert np.allclose(inner.statistics.mean, seen.mean(0))
        returns, running = [], 0
        for t in range(16):
            returns.append(running := running * 0.9 + whole["rewards"][t])
            running = running * ~(whole["terminated"][t] | whole["truncated"][t])
        assert envs.statistics.count == 64
        assert np.allclose(rollout.rewards, 0.5 / np.std(returns[:8]))
        own = [end["episode_returns"] for t, _, end in ends if t >= 8]
        assert rollout.episode_returns.tolist() == own
        assert rollout.final_infos["episode"]["r"].tolist() == own
        assert sorted(recorded.return_queue) == sorted(end["episode_returns"] for *_, end in ends)

    @pytest.mark.parametrize("what", [RAISE, KILL, HANG])
    def test_a_lost_episode_ends_in_a_row_that_is_not_valid(self, options, way, what, tmp_path):
        options |= {"on_error": "restart", "step_timeout": 1 if what == HANG else None}
        factories = counters(4, FailsOnce, what=what, folder=tmp_path)
        with shmvec.AsyncVectorEnv(factories, **options) as envs:
            collector = shmvec.Collector(envs, by_row, **way)
            rollout, later = collector.collect(9), collector.collect(3)
        lost = ~rollout.valid
        assert lost[:, 1].sum() == 1 and lost[:, 0].sum() == (what != RAISE)
        assert not lost[:, 2:].any() and later.valid.all()
        assert (rollout.truncated == lost).all() and not rollout.rewards[lost].any()
        ended, steps = rollout.terminated | lost, rollout.obs[..., 2]
        assert (steps[1:] == np.where(ended, 0, steps[:-1] + 1)).all()
        assert (rollout.final_obs[lost[ended]] == rollout.obs[:-1][lost]).all()
        assert (rollout.episode_lengths == rollout.final_obs[:, 2]).all()
        assert (
            rollout.actions == by_row(np.concatenate(rollout.obs[:-1])).actions.reshape(9, 4)
        ).all()

    def test_faults_are_raised_and_reset_recovers(self, options, way):
        def broken(obs):
            raise KeyError("no such layer")

        with shmvec.AsyncVectorEnv(counters(4, Faulty), **options) as envs:
            collector = shmvec.Collector(envs, broken, **way)
            with pytest.raises(KeyError, match="no such layer") as caught:
                collector.collect(3)
            assert "in broken" in str(caught.getrepr(style="native"))
            collector.policy = lambda obs: np.where(obs[:, 0] * obs[:, 2] == 6, RAISE, 1)
            collector.reset()
            with pytest.raises(ZeroDivisionError, match="simulator broke"):
                collector.collect(10_000)
            collector.policy = zeros
            collector.reset()
            assert (collector.collect(3).obs[..., 2].T == [0, 1, 2, 3]).all()

    def test_recovery_uses_no_seed_and_no_noise_again(self, options, way, tmp_path):
        def policy(obs):
            with open(tmp_path / "noise", "a") as file:
                file.write(f"{np.random.random()}\n")
            return zeros(obs) + action

        with shmvec.AsyncVectorEnv(counters(2, Faulty), **options) as envs:
            collector = shmvec.Collector(envs, policy, seed=3, **way)
            for action in (RAISE, 0, RAISE, RAISE, 0):
                with pytest.raises(ZeroDivisionError) if action else contextlib.nullcontext():
                    collector.collect(2)
            collector.reset()
            collector.collect(2)
            assert envs.get_attr("seeds") == ([3, *[None] * 4], [4, *[None] * 4])
        noise = (tmp_path / "noise").read_text().split()
        assert len(set(noise)) == len(noise)

    def test_step_timeout_counts_one_step(self, options):
        with shmvec.AsyncVectorEnv(counters(2, Faulty), step_timeout=0.5, **options) as envs:
            collector = shmvec.Collector(envs, lambda obs: zeros(obs) + NAP, in_workers=True)
            assert collector.collect(100).valid.all()
            collector.policy = lambda obs: zeros(obs) + HANG
            with pytest.raises(shmvec.StepTimeoutError):
                collector.collect(100)

    def test_each_call_sends_the_policy_as_it_is(self, options, tmp_path, monkeypatch):
        Path(tmp_path, "my_agent.py").write_text(
            "import numpy as np\nWEIGHT = np.ones(1, int)\n"
            "class Agent:\n"
            "    bias = 0\n"
            "    def __call__(self, obs):\n"
            "        return np.full(len(obs), WEIGHT[0] + Agent.bias)\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        import my_agent

        try:
            with shmvec.AsyncVectorEnv(counters(4), **options) as envs:
                collector = shmvec.Collector(envs, my_agent.Agent(), in_workers=True)
                assert (collector.collect(2).actions == 1).all()
                my_agent.WEIGHT += 2
                my_agent.Agent.bias = 10
                assert (collector.collect(2).actions == 13).all()
        finally:
            del sys.modules["my_agent"]

    def test_send_takes_the_policy_as_it_is_and_returns_at_once(self, options, tmp_path):
        gate, weight = Gate(tmp_path), np.array([1])

        def policy(obs):
            return np.where(obs[:, :3].sum(1) == 1, GATE, weight)

        with shmvec.AsyncVectorEnv(counters(4, Faulty, gate=gate.path), **options) as envs:
            collector = shmvec.Collector(envs, policy, in_workers=True)
            collector.send(3)
            with gate.hold():
                weight += 1
                assert envs.stats().steps[0] == 0
            assert collector.recv().actions.tolist() == [[GATE, 1, 1, 1], [1] * 4, [1] * 4]
            collector.send(1)
            assert (collector.recv().actions == 2).all()
            collector.policy = lambda obs: zeros(obs) + NAP
            collector.send(100_000)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                envs.close()

    def test_noise_differs_and_repeats(self, options):
        own = np.random.default_rng(0)

        def policy(obs):
            noise = [np.random.random(), random.random(), own.random()]
            return shmvec.Decision(zeros(obs), {"noise": np.tile(noise, (len(obs), 1))})

        with shmvec.AsyncVectorEnv(counters(2, Uneven), **options) as envs:
            runs = []
            for seed in (1, 1, 2):
                collector = shmvec.Collector(envs, policy, seed=seed, in_workers=True)
                runs.append([collector.collect(3) for _ in range(2)])
            quiet = shmvec.Collector(envs, zeros, seed=1).collect(3)
        noise = np.array([[each.extras["noise"] for each in run] for run in runs])
        assert (noise[0] == noise[1]).all() and len(np.unique(noise[1:])) == noise[1:].size
        assert (quiet.obs[..., 2:] == runs[0][0].obs[..., 2:]).all()

    def test_a_snapshot_goes_on_exactly(self, options, way):
        def make():
            envs = shmvec.make_vec("CartPole-v1", 4, max_episode_steps=7, **options)
            envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))
            return wrappers.NormalizeReward(envs)

        def policy(obs, memory):
            noise = np.random.normal(size=len(obs)) if "in_workers" in way else 0
            return shmvec.Decision((obs[:, 2] + memory + noise > 0) * 1, memory=obs[:, 0] + memory)

        with make() as envs, make() as others:
            one = shmvec.Collector(envs, policy, memory=np.float64(0), seed=0, **way)
            other = shmvec.Collector(others, policy, memory=np.float64(0), **way)
            for steps in (3, 4):
                one.collect(steps)
                other.restore(one.snapshot())
                for _ in range(2):
                    assert_same(fields(other.collect(6)), fields(one.collect(6)))
