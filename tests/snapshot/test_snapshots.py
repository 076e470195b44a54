"""After a restore, the same actions give the same bits as the run that never stopped."""

import dataclasses
import os
import random
import signal
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import error

import shmvec
from shmvec import wrappers
from tests.stress.test_rows import pool_of
from tests.support import scripts
from tests.support.compare import assert_same
from tests.support.envs import RAISE, Counter, Faulty, Frames, Sampler, counters

MODES = ["NextStep", "SameStep", "Disabled"]
SAMPLE = Path(__file__).parents[1] / "formats/samples/snapshot-v1.bin"


def run(envs, steps, seed=1):
    """Return what some seeded steps give, and the latest rows."""
    envs.action_space.seed(seed)
    seen = []
    for _ in range(steps):
        obs, *_, infos = result = envs.step(envs.action_space.sample())
        infos.get("episode", {}).pop("t", None)
        seen.append(result)
        if (over := result[2] | result[3]).any() and envs.metadata[
            "autoreset_mode"
        ].value == "Disabled":
            obs, infos = envs.reset(options={"reset_mask": over})
    return seen, (obs, infos)


def assert_resumes(make, make_other=None, before=(3, 4, 1, 1, 1), after=12):
    with make() as envs, (make_other or make)() as other:
        envs.reset(seed=0)
        for steps in before:
            latest, state = run(envs, steps)[1], envs.snapshot()
            restored = other.restore(state)
            restored[1].get("episode", {}).pop("t", None)
            assert_same(restored, latest)
            assert_same(run(other, after), run(envs, after))


class Noisy(Sampler):
    self_contained = True

    def step(self, action):
        obs, reward, *rest, info = super().step(action)
        info = info if reward < 0.5 else {"number": reward, "grid": np.full(2, reward)}
        return obs, reward + np.random.normal() + random.gauss(0, 1), *rest, info


SPACES = gymnasium.spaces
NESTED = SPACES.Dict(text=SPACES.Text(5), pair=SPACES.Tuple([SPACES.Discrete(3), SPACES.Box(0, 1)]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", [SPACES.Box(0, 1, (3,)), NESTED], ids=["box", "nested"])
def test_from_any_step_on_other_workers(space, mode):
    make = partial(shmvec.AsyncVectorEnv, [partial(Noisy, space)] * 3, autoreset_mode=mode)
    assert_resumes(partial(make, num_workers=1), partial(make, num_workers=3, shared_memory=False))


@pytest.mark.parametrize(
    "options", [{"threaded": True}, {"num_workers": 0}, {"context": "forkserver"}], ids=str
)
@pytest.mark.slow
def test_on_every_local_back_end(options):
    stack = [
        gymnasium.wrappers.NormalizeObservation,
        partial(gymnasium.wrappers.FrameStackObservation, stack_size=3),
    ]
    make = partial(shmvec.make_vec, "CartPole-v1", 3, wrappers=stack, max_episode_steps=6)
    assert_resumes(partial(make, **options), make)
    assert_resumes(make, partial(make, **options), before=[4])


def test_lent_batches_that_the_caller_has_changed():
    with shmvec.AsyncVectorEnv(counters(2, Frames)) as envs:
        envs.reset()
        envs.step([0, 0])[0].fill(9)
        assert (envs.restore(envs.snapshot())[0] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *["Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "Blackjack-v1", "FrozenLake-v1"],
        *["Ant-v5", "Humanoid-v5", "Hopper-v5", "Reacher-v5"],
    ],
)
def test_usual_envs_need_nothing(name):
    assert_resumes(partial(shmvec.make_vec, name, 2, max_episode_steps=9), before=[5, 3])


def test_an_env_that_has_rendered():
    with shmvec.make_vec("FrozenLake-v1", 1, render_mode="rgb_array") as envs:
        envs.reset(seed=0)
        frame, state = envs.render(), envs.snapshot()
        run(envs, 5)
        envs.restore(state)
        assert_same(envs.render(), frame)


@pytest.mark.slow
def test_atari_with_sticky_actions_needs_replayable():
    make = partial(shmvec.make_vec, "ALE/Breakout-v5", 2, max_episode_steps=40)
    with make() as envs, pytest.raises(shmvec.ShmvecError, match=r"AtariEnv\.ale.*Replayable"):
        envs.reset()
        envs.snapshot()
    assert_resumes(partial(make, wrappers=[wrappers.Replayable]), before=[7, 13, 1, 2, 9], after=30)


class Stacks(wrappers.BatchWrapper):
    def __init__(self, envs):
        super().__init__(envs)
        self.total = np.zeros((envs.num_envs, 4), np.float32)

    def process_batch(self, batch):
        for row in np.flatnonzero(batch.infos.get("_final_obs", ())):
            batch.infos["final_obs"][row] += self.total[batch.env_ids[row]]
        self.total[batch.env_ids] += batch.obs
        return dataclasses.replace(batch, obs=self.total[batch.env_ids])


def stacked(mode="NextStep", workers=2):
    envs = shmvec.make_vec("CartPole-v1", 4, workers, autoreset_mode=mode, max_episode_steps=7)
    envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))
    return wrappers.RecordTransitions(wrappers.NormalizeReward(envs))


@pytest.mark.parametrize("mode", MODES)
def test_a_stack_of_wrappers(mode):
    assert_resumes(lambda: Stacks(stacked(mode)))
    with stacked(mode) as envs, stacked(mode) as other:
        envs.reset(seed=0)
        run(envs, 9)
        statistics = other.env.statistics
        other.restore(envs.snapshot())
        assert other.env.statistics is statistics and statistics.count == envs.env.statistics.count
        assert_same(vars(other.take()), vars(envs.take()))


def test_after_first_k_each_row_is_as_it_was_given():
    with stacked() as envs:
        envs.reset(seed=0)
        latest = np.zeros((4, 4), np.float32)
        for ids in ([0, 1, 2], [3, 1], [2]):
            envs.send(np.zeros(len(ids), int), ids)
            batch = envs.recv()
            latest[batch.env_ids] = batch.obs
            batch.obs.fill(9)
        assert_same(envs.restore(envs.snapshot())[0], latest)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("kind", ["shards", "games"])
def test_shards_and_games(kind, mode):
    def steps(envs, count):
        rng = np.random.default_rng(0)
        return [
            envs.step(10 * rng.integers(99, size=6) + rng.integers(2, size=6)) for _ in range(count)
        ]

    with pool_of(kind, mode) as envs, pool_of(kind, mode, num_workers=1) as other:
        envs.reset()
        obs = steps(envs, 5)[-1][0]
        assert_same(other.restore(envs.snapshot(check=False))[0], obs)
        assert_same(steps(other, 9), steps(envs, 9))
        with pytest.raises(TypeError, match="resets itself"):
            envs.set_reset_options({"level": 1})


def test_gymnasiums_batched_cartpole():
    assert_resumes(
        partial(shmvec.make_vec, "CartPole-v1", 5, 2, vectorization_mode="vector_entry_point")
    )


def test_one_state_goes_to_many_with_one_future_or_with_their_own():
    with shmvec.AsyncVectorEnv([partial(Noisy, SPACES.Box(0, 1))] * 4, num_workers=2) as envs:
        envs.reset(seed=0)
        state = envs.snapshot([2])
        envs.restore(state)
        assert len(set(envs.step([0] * 4)[1])) == 1
        envs.restore(state, [3, 1, 0, 2], seed=10)
        rewards = envs.step([0] * 4)[1]
    for seed, reward in enumerate(rewards, 10):
        env = Noisy(SPACES.Box(0, 1))
        env.np_random = np.random.default_rng(seed)
        np.random.seed(seed)
        random.seed(seed)
        assert env.step(0)[1] == reward


def test_a_scripts_classes_in_a_new_process():
    code = """
    import enum, gymnasium, pathlib, shmvec, sys
    from tests.support.envs import Counter
    class Mood(enum.Enum):
        CALM = 1
    UNSET = object()
    class Env(Counter):
        self_contained = True
        def __init__(self):
            super().__init__()
            self.mood, self.goal, self.bonus = Mood.CALM, UNSET, lambda: self.steps
        def is_itself(self):
            return self.mood is Mood.CALM and self.goal is UNSET, self.bonus()
    with shmvec.AsyncVectorEnv([Env] * 2, num_workers=1, context=sys.argv[1]) as envs:
        if (file := pathlib.Path("state")).exists():
            envs.restore(file.read_bytes())
        else:
            envs.reset()
        envs.step([0, 0])
        file.write_bytes(envs.snapshot())
        print(*envs.call("is_itself")[0])"""
    outputs = [scripts.output_of(code, context) for context in ("fork", "forkserver", "fork")]
    assert outputs == ["True 1", "True 2", "True 3"]


class Hidden(Counter):
    """Keeps its position where no pickle looks."""

    positions = {}  # noqa: RUF012

    def step(self, action):
        Hidden.positions[id(self)] = position = Hidden.positions.get(id(self), 0) + 1
        return super().step(position)


class Hooked(Hidden):
    def save_state(self):
        return Hidden.positions.get(id(self), 0), self.episode, self.steps

    def load_state(self, state):
        assert self.seeds, "it was never reset"
        if state[0] == 99:
            raise OSError("no such level")
        Hidden.positions[id(self)], self.episode, self.steps = state


@pytest.mark.parametrize("options", [{}, {"threaded": True}, {"num_workers": 0}], ids=str)
def test_hidden_state_is_refused_and_the_env_is_unchanged(options):
    with shmvec.AsyncVectorEnv([Counter, Hidden], **options) as envs:
        envs.reset()
        before = envs.step([0, 0])[1][1]
        cures = r"env 1 .*Hidden.*self_contained.*save_state.*Replayable.*check=False"
        with pytest.raises(shmvec.SnapshotError, match=cures) as caught:
            envs.snapshot()
        assert caught.value.env_ids == (1,) and envs.step([0, 0])[1][1] == before + 1
        assert envs.snapshot(check=False) and envs.snapshot([0])


def test_two_hooks_are_enough():
    assert_resumes(partial(shmvec.AsyncVectorEnv, counters(2, Hooked)))


def test_an_attribute_that_does_not_pickle_is_named():
    with shmvec.AsyncVectorEnv(counters(2)) as envs:
        envs.reset()
        envs.call_on([1], "run", lambda env: setattr(env, "parts", {"reader": [(x for x in "")]}))
        with pytest.raises(shmvec.ShmvecError, match=r"env 1 .*Counter\.parts\['reader'\]\[0\]"):
            envs.snapshot()


def test_the_pools_word_counts_for_every_layer_above_the_hooks():
    def limited():
        return gymnasium.wrappers.TimeLimit(Hooked(), 9)

    with shmvec.AsyncVectorEnv([Hidden], self_contained=True) as envs:
        envs.reset()
        assert envs.snapshot()
    with shmvec.AsyncVectorEnv([limited]) as envs:
        envs.reset()
        assert envs.snapshot()
    with shmvec.AsyncVectorEnv([Hooked, Counter], self_contained=False) as envs:
        envs.reset()
        with pytest.raises(shmvec.SnapshotError, match=r"^env 1 .*self_contained=False.*Counter"):
            envs.snapshot()


def test_a_replay_that_goes_astray_is_an_error():
    with shmvec.AsyncVectorEnv([lambda: wrappers.Replayable(Hidden())]) as envs:
        envs.reset()
        envs.step([0])
        with pytest.raises(shmvec.ShmvecError, match=r"env 0 .*did not arrive"):
            envs.restore(envs.snapshot(check=False))


def test_an_env_that_fails_to_load_needs_a_reset_and_no_other_does():
    with shmvec.AsyncVectorEnv(counters(2, Hooked), num_workers=1) as envs:
        envs.reset()
        envs.call_on([1], "run", lambda env: Hidden.positions.update({id(env): 99}))
        with pytest.raises(shmvec.ShmvecError, match=r"env 1 .*no such level"):
            envs.restore(envs.snapshot(check=False))
        envs.send([0], [0])
        with pytest.raises(error.ResetNeeded, match="env 1"):
            envs.send([0], [1])
        with pytest.raises(error.AlreadyPendingCallError, match="env 0"):
            envs.snapshot([0])


def test_what_does_not_fit_is_refused_before_any_env_changes():
    def state_of(envs):
        with envs:
            envs.reset()
            return envs.snapshot(check=False)

    cartpoles = partial(shmvec.make_vec, "CartPole-v1", num_workers=0)
    good = state_of(cartpoles(3))
    states = {
        "cut short": good[:-1],
        "checksum": good[:200] + bytes([good[200] ^ 1]) + good[201:],
        "newer": good[:16] + b"\3" + good[17:],
        "not a shmvec": b"text",
        "holds 2 envs": state_of(cartpoles(2)),
        "autoreset": state_of(cartpoles(3, autoreset_mode="SameStep")),
        "observation space": state_of(shmvec.make_vec("Acrobot-v1", 3, 0)),
        "stack of wrappers": state_of(cartpoles(3, wrappers=[gymnasium.wrappers.NormalizeReward])),
        "vector wrappers": state_of(wrappers.NormalizeReward(cartpoles(3))),
    }
    with cartpoles(3) as envs, cartpoles(3) as untouched:
        envs.reset(seed=0), untouched.reset(seed=0)
        for words, state in states.items():
            with pytest.raises(ValueError, match=words):
                envs.restore(state)
        assert_same(run(envs, 30), run(untouched, 30))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda envs: wrappers.NormalizeReward(gymnasium.wrappers.vector.ClipReward(envs, 0, 1)),
        lambda envs: wrappers.FiniteEpisodes(envs, [0]),
    ],
)
def test_another_kind_of_wrapper_is_refused_by_name(wrap):
    with wrap(shmvec.AsyncVectorEnv([Counter], num_workers=0)) as envs:
        envs.reset()
        with pytest.raises(shmvec.ShmvecError, match=r"ClipReward|FiniteEpisodes"):
            envs.snapshot()


def test_what_envs_have_alike_is_stored_once_and_stays_their_own():
    rng = np.random.default_rng(0)
    held = rng.random(300_000), [{"task": rng.random()} for _ in range(5000)]
    with shmvec.AsyncVectorEnv([lambda: Counter(held)] * 8, num_workers=2) as envs:
        envs.call("run", lambda env: vars(env).update(data=env.name, name=0))
        envs.reset()
        state = envs.snapshot()
        assert len(state) < 1.1 * len(envs.snapshot([0]))
        envs.restore(state)
        envs.call_on([0], "run", lambda env: env.data[0].fill(7))
        assert envs.call("run", lambda env: env.data[0][0]) == (7, *[held[0][0]] * 7)


@pytest.mark.parametrize("mode", MODES[:2])
def test_reset_options_last_through_autoresets_restarts_and_snapshots(mode):
    make = partial(
        shmvec.AsyncVectorEnv,
        counters(2, Faulty, length=1),
        autoreset_mode=mode,
        on_error="restart",
    )
    with make() as envs, make() as other:
        envs.set_reset_options([{"level": 1, "size": 2}, {"level": 3}])
        envs.set_attr("note", "kept")
        envs.reset(options={"size": 5})
        assert envs.get_attr("options") == ({"level": 1, "size": 5}, {"level": 3, "size": 5})
        other.restore(envs.snapshot(check=False))
        for pool in (envs, other):
            for actions in ([RAISE, 0], [0, 0], [0, 0]):
                pool.step(actions)
            assert pool.get_attr("options") == ({"level": 1, "size": 2}, {"level": 3})
            assert pool.get_attr("note") == ("kept",) * 2
        envs.set_reset_options(None, [1])
        envs.reset()
        assert envs.get_attr("options") == ({"level": 1, "size": 2}, None)


@pytest.mark.parametrize("mode", MODES[:2])
def test_restart_mode_goes_on_alike(mode):
    class Crashes(Noisy):
        self_contained = True

        def step(self, action):
            if self.np_random.random() < 0.2:
                raise OSError
            return super().step(action)

    factories = [partial(Crashes, SPACES.Box(0, 1))] * 3
    make = partial(shmvec.AsyncVectorEnv, factories, autoreset_mode=mode, on_error="restart")
    assert_resumes(make, before=[1] * 6)


def test_an_env_whose_worker_died_meanwhile_is_saved_as_lost():
    with shmvec.AsyncVectorEnv([Counter], on_error="restart") as envs:
        obs = envs.reset(seed=0)[0]
        os.kill(int(envs.stats().pids[0]), signal.SIGKILL)
        assert_same(envs.restore(envs.snapshot())[0], obs)
        assert envs.step([0])[3].all()


def sample_pool():
    envs = shmvec.AsyncVectorEnv(counters(2), autoreset_mode="SameStep")
    envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))
    return wrappers.RecordTransitions(wrappers.NormalizeReward(envs))


def sample_run(envs):
    envs.set_attr("length", 3)
    envs.set_reset_options({"level": 1})
    envs.reset(seed=0)
    for action in range(4):
        obs = envs.step([action] * 2)[0]
    return obs


def test_version_1_of_the_format():
    with sample_pool() as envs, sample_pool() as restored:
        np.testing.assert_allclose(restored.restore(SAMPLE.read_bytes())[0], sample_run(envs))
        for _ in range(3):
            np.testing.assert_allclose(*(each.step([5, 6])[1] for each in (envs, restored)))
        assert restored.get_attr("options") == ({"level": 1},) * 2
        assert len(restored.take()) == len(envs.take()) == 14
