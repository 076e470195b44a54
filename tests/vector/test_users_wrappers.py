"""A user's own `BatchWrapper`: its names, its final observations, and its copies in the workers."""

import copy
import dataclasses
import gc
from collections import deque

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec import wrappers
from shmvec.wrappers import BatchWrapper
from tests.support import leaks
from tests.support.compare import assert_same
from tests.support.envs import KILL, RAISE, Counter, counters
from tests.support.rollouts import WAYS, FailsOnce, fields, zeros


def pool(mode="NextStep", count=4, **options):
    factories = [lambda name=name: Counter(name, 2 + name) for name in range(count)]
    return shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, **{"num_workers": 2} | options)


def private_names(obj):
    return {name for name in dir(obj) if name.startswith("_") and not name.endswith("__")}


class Scaled(BatchWrapper):
    def process_batch(self, batch):
        return dataclasses.replace(batch, obs=batch.obs * 10)


class ScaledInPlace(BatchWrapper):
    def process_batch(self, batch):
        batch.obs[:] *= 10
        return batch


class ScaledWithFinals(Scaled):
    def process_batch(self, batch):
        for row in np.flatnonzero(batch.infos.get("_final_obs", ())):
            batch.infos["final_obs"][row] = batch.infos["final_obs"][row] * 10
        return super().process_batch(batch)


class ScaledInPlaceWithFinals(ScaledInPlace):
    def process_batch(self, batch):
        for row in np.flatnonzero(batch.infos.get("_final_obs", ())):
            batch.infos["final_obs"][row] *= 10
        return super().process_batch(batch)


class Reversed(BatchWrapper):
    """It changes no observation, but gives the rows in another order."""

    def process_batch(self, batch):
        def reverse(value):
            if isinstance(value, dict):
                return {key: reverse(each) for key, each in value.items()}
            return value[::-1]

        return shmvec.Batch(*(reverse(getattr(batch, x.name)) for x in dataclasses.fields(batch)))


class ReversedAndScaled(Reversed):
    def process_batch(self, batch):
        return super().process_batch(dataclasses.replace(batch, obs=batch.obs * 10))


class Tenfold(wrappers.NormalizeObservation):
    def process_batch(self, batch):
        batch = super().process_batch(batch)
        return dataclasses.replace(batch, obs=batch.obs * 10)


class Late(BatchWrapper):
    def process_batch(self, batch):
        return dataclasses.replace(batch, obs=np.minimum(batch.obs, 12))


def test_our_wrappers_leave_every_private_name_to_their_subclasses():
    with pool(num_workers=0) as envs:
        theirs = private_names(plain := gymnasium.vector.VectorWrapper(envs))
        for wrapper in (
            Scaled(envs),
            wrappers.NormalizeObservation(envs),
            wrappers.NormalizeReward(envs),
            wrappers.RecordEpisodeStatistics(envs),
            wrappers.RecordTransitions(envs),
        ):
            wrapper.reset()
            wrapper.step([0] * 4)
            spaces_of_theirs = {"_observation_space", "_single_observation_space"}
            assert private_names(wrapper) <= theirs | spaces_of_theirs
    del plain


def test_a_wrapper_keeps_its_own_private_names_through_a_snapshot():
    class Mine(BatchWrapper):
        def __init__(self, envs):
            super().__init__(envs)
            self._repeats, self._latest = 3, 0

        def _resize(self, frames):
            return frames[:, ::2]

        def process_batch(self, batch):
            self._latest += self._repeats
            return dataclasses.replace(batch, obs=self._resize(batch.obs))

    with Mine(pool(num_workers=0)) as envs:
        assert envs.reset()[0].shape == (4, 2)
        state = envs.snapshot()
        envs.reset(options={"reset_mask": np.array([True, False, False, False])})
        assert (envs._repeats, envs._latest) == (3, 6)
        envs.restore(state)
        assert (envs._repeats, envs._latest) == (3, 3)


def test_dropping_a_wrapper_ends_its_pool_without_the_garbage_collector():
    before = leaks.descriptors()
    gc.disable()
    try:
        Scaled(wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(pool()))).reset()
        assert leaks.descriptors() <= before
    finally:
        gc.enable()


def transitions(wrap, mode):
    with wrappers.RecordTransitions(wrap(pool(mode, num_workers=0))) as envs:
        envs.reset()
        for _ in range(24):
            envs.step([1] * 4)
        steps = envs.take()
    return [steps.next_obs[steps.env_ids == env_id][:10] for env_id in range(4)]


@pytest.mark.parametrize("wrap", [ScaledWithFinals, ScaledInPlaceWithFinals])
def test_final_observations_are_changed_once(wrap):
    plain = transitions(lambda envs: envs, "NextStep")
    assert_same(transitions(wrap, "SameStep"), [each * 10 for each in plain])


@pytest.mark.parametrize("wrap", [Scaled, ScaledInPlace, Tenfold, Late, ReversedAndScaled])
def test_a_wrapper_that_leaves_final_observations_raw_is_refused(wrap):
    with wrap(pool("SameStep", num_workers=0)) as envs:
        envs.reset()
        with pytest.raises(shmvec.ShmvecError, match=rf"{wrap.__name__}.*final_obs"):
            for _ in range(40):
                envs.send([1] * 4)
                envs.recv()


def test_a_wrapper_that_need_not_change_final_observations_is_not_refused():
    class Narrows(BatchWrapper):
        def process_batch(self, batch):
            return dataclasses.replace(batch, obs=batch.obs.astype(np.float16))

    class Pays(wrappers.NormalizeObservation):
        def process_batch(self, batch):
            return dataclasses.replace(super().process_batch(batch), rewards=-batch.rewards)

    class Clips(BatchWrapper):
        """Only first observations are out of its range."""

        def process_batch(self, batch):
            for row in np.flatnonzero(batch.infos.get("_final_obs", ())):
                batch.infos["final_obs"][row] = batch.infos["final_obs"][row].clip(-1)
            return dataclasses.replace(
                batch, obs=batch.obs.clip(np.where(batch.first, 0.5, -1)[:, None])
            )

    assert_same(transitions(Narrows, "SameStep"), transitions(Narrows, "NextStep"))
    assert_same(
        transitions(Pays, "SameStep"), transitions(wrappers.NormalizeObservation, "SameStep")
    )
    assert_same(transitions(Clips, "SameStep"), transitions(Clips, "NextStep"))
    with Reversed(pool("SameStep", num_workers=0)) as envs:
        envs.reset()
        for _ in range(2):
            envs.send([1] * 4)
            batch = envs.recv()
    assert batch.infos["_final_obs"].tolist() == (batch.env_ids == 0).tolist()


def test_a_collector_passes_final_observations_through_a_wrapper_as_rows():
    with pool("SameStep") as envs, Scaled(pool("SameStep")) as scaled:
        plain, found = (shmvec.Collector(each, zeros).collect(9) for each in (envs, scaled))
    assert len(plain.final_obs)
    assert_same(found.final_obs, plain.final_obs * 10)


class Kinds(Counter):
    self_contained = True
    observation_space = spaces.Dict(number=spaces.Discrete(9), row=spaces.Box(0, 9, (1,)))

    def observe(self, action):
        return {"number": self.steps, "row": np.float32([self.steps])}


@pytest.mark.parametrize("form", ["leaf", "list", "tuple", "stacked"])
def test_any_way_of_replacing_final_observations_counts(form):
    class AtLeastOne(BatchWrapper):
        def process_batch(self, batch):
            if form == "leaf":
                for final in batch.infos.get("final_obs", ()):
                    final["row"] = final["row"].clip(1)
            elif "final_obs" in batch.infos:
                make = {
                    "list": list,
                    "tuple": tuple,
                    "stacked": lambda x: {"row": x[0]["row"][None]},
                }
                batch.infos["final_obs"] = make[form](batch.infos["final_obs"])
            return dataclasses.replace(batch, obs=batch.obs | {"row": batch.obs["row"].clip(1)})

    inner = shmvec.AsyncVectorEnv(
        counters(1, Kinds, length=2), num_workers=0, autoreset_mode="SameStep"
    )
    with AtLeastOne(inner) as envs:
        envs.reset()
        finals = [envs.step([0])[4] for _ in range(2)][-1]["final_obs"]
    assert (finals["row"][0] if form == "stacked" else finals[0]["row"]).tolist() == [2]


def test_a_method_may_be_replaced_until_something_relies_on_it():
    def paying(actions):
        return shmvec.AsyncVectorEnv.step(envs, np.add(actions, 1))

    with pool(num_workers=0) as envs, pool(num_workers=0) as others:
        envs.step = paying
        outer = wrappers.RecordEpisodeStatistics(envs)
        outer.reset()
        assert outer.step([1] * 4)[1].tolist() == [2] * 4
        with pytest.raises(TypeError, match="cannot replace `process_actions`"):
            outer.process_actions = print
        shmvec.Collector(others, zeros)
        with pytest.raises(TypeError, match="cannot replace `step`"):
            others.step = paying


def test_a_change_that_a_stack_would_pass_by_is_refused():
    with pool(num_workers=0) as envs, pool(num_workers=0) as others:
        outer = wrappers.NormalizeReward(inner := wrappers.NormalizeObservation(envs))
        for layer, name in (envs, "step"), (envs, "step_wait"), (inner, "process_batch"):
            with pytest.raises(TypeError, match=f"cannot replace `{name}`"):
                setattr(layer, name, print)
        with pytest.raises(TypeError, match="cannot replace `env`"):
            outer.env = others
        with pytest.raises(TypeError, match="Wrap the envs again"):
            copy.copy(outer)


def test_a_deep_copy_of_a_stack_over_gymnasiums_envs_is_apart():
    envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    envs = wrappers.RecordEpisodeStatistics(ScaledWithFinals(wrappers.NormalizeObservation(envs)))
    envs.reset(seed=0)
    twin = copy.deepcopy(envs)
    ahead = [twin.step(np.ones(2, int))[0] for _ in range(20)]
    assert (envs.episode_count, envs.env.env.statistics.count) == (0, 2) and twin.episode_count
    assert_same([envs.step(np.ones(2, int))[0] for _ in range(20)], ahead)


class Frames(Counter):
    self_contained = True
    observation_space = spaces.Box(0, 255, (84, 84), np.float32)

    def observe(self, action):
        return np.full((84, 84), 200, np.float32)


@pytest.mark.parametrize("wrap", [lambda envs: envs, Scaled, wrappers.RecordEpisodeStatistics])
def test_a_batch_that_was_changed_in_place_is_restored_as_it_was_given(wrap):
    with wrap(shmvec.AsyncVectorEnv(counters(4, Frames), num_workers=2)) as envs:
        envs.reset()
        obs, *_, infos = envs.step([0] * 4)
        given = obs.copy(), {key: each.copy() for key, each in infos.items()}
        obs /= 255
        infos["steps"] += 5
        assert_same(envs.restore(envs.snapshot()), given)


class ForEachEnv(BatchWrapper):
    """Keeps an entry for each env, in each form that comes back from a worker."""

    __slots__ = ("paid",)

    def __init__(self, envs):
        super().__init__(envs)
        self.paid, self.seen = np.zeros(envs.num_envs), {}
        self.actions = [deque(maxlen=2) for _ in range(envs.num_envs)]

    def process_actions(self, actions, env_ids):
        for env_id, action in zip(env_ids, actions, strict=True):
            self.actions[env_id].append(int(action))
        return actions + 1

    def process_batch(self, batch):
        self.paid[batch.env_ids] += batch.rewards
        for env_id in batch.env_ids.tolist():
            self.seen[env_id] = self.seen.get(env_id, 0) + 1
        obs = batch.obs + self.paid[batch.env_ids, None] / self.num_envs
        return dataclasses.replace(batch, obs=obs, rewards=-batch.rewards)


class Clipped(wrappers.NormalizeObservation):
    def __init__(self, envs):
        super().__init__(envs, clip=5.0)


def twos(obs):
    return np.full(len(obs), 2)


@pytest.mark.filterwarnings("ignore:this run will not go on exactly")
def test_wrappers_give_the_same_rollouts_and_keep_the_same_state_in_the_workers():
    def run(way):
        with wrappers.RecordEpisodeStatistics(Clipped(mine := ForEachEnv(pool()))) as envs:
            collector = shmvec.Collector(envs, twos, **way)
            rollouts = [collector.collect(6) for _ in range(2)]
            collector.restore(envs.snapshot())
            rollouts.append(collector.collect(3))
            state = mine.paid, sorted(mine.seen.items()), list(map(list, mine.actions))
            return [(x.obs, x.rewards, x.episode_returns) for x in rollouts], state

    expected = run({})
    assert expected[1][0].tolist() == [45] * 4
    assert_same(run({"in_workers": True}), expected)


@pytest.mark.parametrize("fault", [RAISE, KILL])
def test_a_wrappers_noise_in_the_workers_is_what_the_policy_saw_after_a_restart(fault, tmp_path):
    class Noisy(BatchWrapper):
        def process_batch(self, batch):
            return dataclasses.replace(batch, obs=batch.obs + np.random.random(batch.obs.shape))

    def policy(obs):
        return shmvec.Decision(
            zeros(obs), {"seen": obs.copy(), "noise": np.random.random(len(obs))}
        )

    factories = [lambda: FailsOnce(1, fault, tmp_path), lambda: Counter(0)]
    with Noisy(shmvec.AsyncVectorEnv(factories, num_workers=1, on_error="restart")) as envs:
        rollout = shmvec.Collector(envs, policy, in_workers=True).collect(9)
    assert not rollout.valid.all()
    assert_same(rollout.extras["seen"], rollout.obs[:-1])
    assert len(np.unique(rollout.obs % 1)) == rollout.obs.size


def test_what_cannot_run_in_the_workers_is_refused_by_name():
    class Counts(BatchWrapper):
        rows = 0

        def process_batch(self, batch):
            self.rows += len(batch.env_ids)
            return batch

    class Reaches(BatchWrapper):
        def process_actions(self, actions, env_ids):
            return actions + self.env.get_attr("name")[0]

    class Sends(BatchWrapper):
        def send(self, actions, env_ids=None):
            super().send(actions, env_ids)

    class InItsClass(BatchWrapper):
        rows = np.zeros(4)

        def process_batch(self, batch):
            self.rows[batch.env_ids] += 1
            return batch

    class Logs(BatchWrapper):
        def process_batch(self, batch):
            paid.append(batch.rewards.sum())
            return batch

    class CallsBack(BatchWrapper):
        def __init__(self, envs):
            super().__init__(envs)
            self.note = lambda total: paid.append(total)

        def process_batch(self, batch):
            self.note(batch.rewards.sum())
            return batch

    paid = []
    with pool() as envs:
        for wrap, error, words in [
            (Logs, shmvec.ShmvecError, "a vector wrapper changes paid"),
            (CallsBack, (TypeError, shmvec.ShmvecError), "changes (paid|its `note`)"),
            (InItsClass, TypeError, "changes its `rows`"),
            (Counts, TypeError, "Counts cannot run in the workers, as it changes its `rows`"),
            (Reaches, AttributeError, "cannot reach `get_attr`"),
            (Sends, TypeError, "Sends cannot run in the workers"),
            (wrappers.RecordTransitions, TypeError, "RecordTransitions cannot run in the workers"),
        ]:
            with pytest.raises(error, match=words):
                shmvec.Collector(wrap(envs), zeros, in_workers=True).collect(2)


@pytest.mark.parametrize("way", ["lock-step", "first-k"])
def test_a_wrappers_own_methods_are_called_and_cost_no_fact(way):
    class Own(BatchWrapper):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, np.negative(rewards, out=rewards), *rest

        def recv(self, k=None, timeout=None):
            batch = super().recv(k, timeout)
            return dataclasses.replace(batch, rewards=np.negative(batch.rewards, out=batch.rewards))

    with pool("SameStep") as envs, pool("SameStep") as others:
        expected = fields(shmvec.Collector(others, twos).collect(9))
        found = fields(shmvec.Collector(Own(envs), twos, **WAYS[way]).collect(9))
    assert_same(found, expected | {"rewards": -expected["rewards"]})


def test_a_second_base_cannot_take_the_place_of_a_normaliser():
    class Both(wrappers.NormalizeObservation, Scaled):
        pass

    with pool(num_workers=0) as envs, pytest.raises(TypeError, match="Name Scaled as a base"):
        Both(envs)


@pytest.mark.parametrize(
    "base",
    [wrappers.NormalizeObservation, wrappers.NormalizeReward, wrappers.RecordEpisodeStatistics],
)
def test_a_subclass_with_hooks_keeps_the_state_of_its_base(base):
    class Mine(base):
        note = None

        def save_state(self):
            return self.note

        def load_state(self, state):
            self.note = state

    def future(envs):
        steps = [envs.step([action] * 4) for action in range(9)]
        returns = [infos.get("episode", {}).get("r") for *_, infos in steps]
        return [x[:2] for x in steps], returns, envs.note, list(getattr(envs, "return_queue", ()))

    with Mine(pool(num_workers=0)) as envs, Mine(pool(num_workers=0)) as other:
        envs.reset()
        future(envs)
        envs.note, envs.frozen = "kept", True
        other.restore(envs.snapshot())
        assert_same(future(other), future(envs))


@pytest.mark.parametrize("way", ["lock-step", "first-k"])
def test_a_collector_starts_every_episode_by_a_wrappers_own_send_reset(way):
    class Level(Counter):
        self_contained = True

        def observe(self, action):
            return super().observe((self.options or {}).get("level", 0))

    class Hard(BatchWrapper):
        def send_reset(self, env_ids=None, seed=None, options=None):
            super().send_reset(env_ids, seed, {**(options or {}), "level": 2})

    with Hard(shmvec.AsyncVectorEnv(counters(4, Level, length=2), num_workers=2)) as envs:
        rollout = shmvec.Collector(envs, zeros, seed=5, **WAYS[way]).collect(4)
        assert envs.get_attr("seeds") == tuple([5 + x, None, None] for x in range(4))
    assert (rollout.obs[..., 3] == 2).all() and (rollout.obs[..., 0] == range(4)).all()


def test_a_collector_in_lock_step_refuses_to_bypass_a_wrappers_recv():
    class Own(BatchWrapper):
        def recv(self, k=None, timeout=None):
            return super().recv(k, timeout)

    with Own(pool(num_workers=0)) as envs, pytest.raises(TypeError, match=r"bypass Own\.recv"):
        shmvec.Collector(envs, zeros)
