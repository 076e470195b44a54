"""What must be the same whoever gives the rows.

`Promises` holds for every vector env of ours, and a subclass gives `source` as a fixture.
`Conformance` adds what holds for a pool on every back end, and a subclass gives `options`.
"""

import asyncio
import copy
import dataclasses
import functools
import multiprocessing
import threading
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces
from gymnasium.vector import SyncVectorEnv

import shmvec
from shmvec.wrappers import BatchWrapper, NormalizeObservation
from tests.support.compare import assert_same, assert_same_run, row_of
from tests.support.envs import (
    GATE,
    HANG,
    KILL,
    RAISE,
    Faulty,
    Gate,
    Sampler,
    Scripted,
    counters,
)

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi"))
SIZE, HORIZON = 6, 4
EVERYONE = list(range(SIZE))


@dataclasses.dataclass(frozen=True)
class Source:
    """How to build a vector env from `Walk`s, and each way in which it differs from a pool."""

    build: Callable  # takes the factories and the autoreset mode
    first_k: bool = True  # or else it is refused
    unit: int = 1  # the rows that are sent and received together
    mask_unit: int = 1  # the rows that a mask resets together
    labels: tuple[str, ...] = ()  # the keys that it adds to the infos
    reward_scale: float = 1
    obs_type: type = np.float64
    steps_envs: bool = True  # or else a step has no info, and cannot be slow
    waits_apart: bool = True  # a slow env does not hold up the caller
    holds_up: int = 1  # how many rows wait for the last env, if more than its unit
    limits_k: bool = False  # `recv` gives fewer rows, where a pool refuses too large a k
    steps_when_closed: bool = False


def has_ended(name, steps):
    """Envs 0 and 1 end after two steps, 2 and 3 after three, and the others never."""
    return (name < 4) & (steps >= 2 + name // 2)


class Walk(Faulty):
    """All that decides its next row is in its observation, so a model of it can be exact."""

    self_contained = True

    def __init__(self, name, width=4, **kwargs):
        super().__init__(name, **kwargs)
        self.observation_space = spaces.Box(-1e9, 1e9, (width,), np.float64)

    def observe(self, action):
        return np.resize(super().observe(action), self.observation_space.shape)

    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        return obs, reward, has_ended(self.name, self.steps), self.steps >= HORIZON, info


class Reference:
    """What each env's next row must be, with the three autoresets in plain Python."""

    def __init__(self, source, mode):
        self.source, self.mode = source, mode
        self.envs, self.over = [Walk(name) for name in EVERYONE], [False] * SIZE
        self.latest = [None] * SIZE

    def reset(self, env_id):
        obs, info = self.envs[env_id].reset()
        self.over[env_id], self.latest[env_id] = False, obs.tolist()
        flags = {"terminated": False, "truncated": False, "first": True}
        return {"obs": obs.tolist(), "reward": 0, **flags, "info": info}

    def step(self, env_id, action):
        if self.over[env_id]:
            assert self.mode == "NextStep", "the test has forgotten a reset"
            return self.reset(env_id)
        obs, reward, terminated, truncated, info = self.envs[env_id].step(action)
        self.over[env_id], self.latest[env_id] = terminated or truncated, obs.tolist()
        row = {"obs": obs.tolist(), "info": info if self.source.steps_envs else {}}
        if self.over[env_id] and self.mode == "SameStep":
            final = {"final_obs": row["obs"], "final_info": row["info"]}
            row = self.reset(env_id)
            row["info"] |= final
        flags = {"terminated": terminated, "truncated": truncated, "first": False}
        return row | flags | {"reward": reward * self.source.reward_scale}

    def check(self, batch, expected):
        """`expected` has a row for each env that may be in the batch. Those that are, leave it."""
        count = len(batch.env_ids)
        assert (batch.obs.dtype, batch.obs.shape) == (self.source.obs_type, (count, 4))
        assert (batch.rewards.dtype, batch.rewards.shape) == (np.float64, (count,))
        for flags in (batch.terminated, batch.truncated, batch.first):
            assert (flags.dtype, flags.shape) == (np.bool_, (count,))
        for row, env_id in enumerate(batch.env_ids.tolist()):
            info = self.own(row_of(batch.infos, row))
            if "final_obs" in info:
                info["final_obs"] = info["final_obs"].tolist()
                info["final_info"] = self.own(info["final_info"])
            ours = {"obs": batch.obs[row].tolist(), "reward": batch.rewards[row], "info": info}
            ours |= {x: getattr(batch, x)[row] for x in ("terminated", "truncated", "first")}
            assert ours == expected.pop(env_id), f"env {env_id}"

    def own(self, info):
        return {key: value for key, value in info.items() if key not in self.source.labels}


class Witness(BatchWrapper):
    """A lock-step has no `first`, but a wrapper is told it."""

    def process_batch(self, batch):
        self.first = np.isin(np.arange(self.num_envs), batch.env_ids[batch.first])
        return batch


def action_of(env_id, turn):
    return (7 * env_id + 3 * turn) % 50 + 1


def arrays_in(value):
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value]
    if isinstance(value, dict | tuple | list | np.ndarray):
        parts = value.values() if isinstance(value, dict) else value
        return [array for each in parts for array in arrays_in(each)]
    return []


class Promises:
    @pytest.mark.parametrize(
        "mode", ["NextStep", "SameStep", pytest.param("Disabled", marks=pytest.mark.slow)]
    )
    def test_each_envs_rows_are_the_same_by_every_way(self, source, mode):
        reference = Reference(source, mode)
        with Witness(envs := source.build(counters(SIZE, Walk), mode)) as witness:
            assert envs.num_envs == SIZE and envs.metadata["autoreset_mode"].value == mode
            self.in_lock_step(envs, reference)
            self.in_lock_step(witness, reference)
            if source.first_k:
                self.by_first_k(envs, reference)
                self.in_lock_step(envs, reference, goes_on=True)

    def in_lock_step(self, envs, reference, goes_on=False):
        def check(expected, obs, rewards, terminated, truncated, infos):
            first = np.array([expected[each]["first"] for each in EVERYONE])
            first = envs.first if isinstance(envs, Witness) else first
            flags = terminated, truncated, first
            reference.check(shmvec.Batch(np.arange(SIZE), obs, rewards, *flags, infos), expected)

        def reset(mask=None):
            obs, infos = envs.reset(options=None if mask is None else {"reset_mask": mask})
            no = {"reward": 0, "terminated": False, "truncated": False, "first": False, "info": {}}
            expected = {
                x: reference.reset(x) if mask is None or mask[x] else {"obs": latest, **no}
                for x, latest in enumerate(reference.latest)
            }
            check(expected, obs, np.zeros(SIZE), *np.zeros((2, SIZE), bool), infos)

        if not goes_on:
            reset()
        for turn in range(11):
            if reference.mode == "Disabled" and any(reference.over):
                reset(np.array(reference.over))
            if turn in (2, 6):  # amid an episode or after its end, and beside pending autoresets
                unit = reference.source.mask_unit
                reset(np.arange(SIZE) // unit == (5 if turn == 2 else 2) // unit)
            actions = np.array([action_of(env_id, turn) for env_id in EVERYONE])
            expected = {x: reference.step(x, actions[x]) for x in EVERYONE}
            check(expected, *envs.step(actions))

    def by_first_k(self, envs, reference):
        unit, rng = reference.source.unit, np.random.default_rng(0)
        envs.send_reset()
        expected = {env_id: reference.reset(env_id) for env_id in EVERYONE}
        for turn in range(30):
            assert envs.in_flight.tolist() == sorted(expected)
            k = int(rng.integers(1, len(expected) + 1))
            if turn % 5 == 0:
                asyncio.run(envs.ready(k))
            batch = envs.recv(k, 0.0 if turn % 5 == 0 else None)
            assert len(batch.env_ids) == -(-k // unit) * unit
            reference.check(batch, expected)
            units = np.sort(batch.env_ids).reshape(-1, unit)[::-1]
            is_due = np.array(reference.over)[units[:, 0]] & (reference.mode == "Disabled")
            is_due |= turn % 7 == 6
            if len(ids := units[is_due].ravel()):
                envs.send_reset(ids)
                expected |= {env_id: reference.reset(env_id) for env_id in ids.tolist()}
            if len(ids := units[~is_due].ravel()):
                envs.send(action_of(ids, turn), ids if turn % 2 else ids.tolist())
                expected |= {x: reference.step(x, action_of(x, turn)) for x in ids.tolist()}
        reference.check(envs.recv(), expected)
        if reference.mode == "Disabled":
            envs.send_reset(ids := np.flatnonzero(reference.over))
            expected |= {env_id: reference.reset(env_id) for env_id in ids.tolist()}
            reference.check(envs.recv(), expected)
        assert not expected and not len(envs.in_flight)

    @pytest.mark.slow
    def test_a_masked_reset_repeats_the_others_latest_rows(self, source):
        with source.build(counters(SIZE, Walk), "NextStep") as envs:
            envs.reset()
            if source.first_k:
                envs.send([9] * SIZE)
                envs.recv()
            else:
                envs.step(np.full(SIZE, 9))
            obs, _ = envs.reset(options={"reset_mask": np.arange(SIZE) < 2})
            assert obs.tolist() == [[x, 2, 0, 0] if x < 2 else [x, 1, 1, 9] for x in EVERYONE]

    def test_misuse_is_refused_and_changes_nothing(self, source):
        reference, unit = Reference(source, "NextStep"), source.unit
        busy, idle = EVERYONE[2 : 2 + unit], EVERYONE[:unit]
        with source.build(counters(SIZE, Walk), "NextStep") as envs:
            envs.reset()
            for env_id in EVERYONE:
                reference.reset(env_id)
            if not source.first_k:
                for call in (lambda: envs.send([1] * SIZE), envs.send_reset, envs.recv):
                    with pytest.raises(TypeError, match="first-k"):
                        call()
                self.in_lock_step(envs, reference, goes_on=True)
                return
            envs.send([5] * unit, busy)
            for ids, complaint in [
                (idle + busy, "busy"),
                (idle + idle, "repeated"),
                ([*idle, SIZE], "unknown"),
                ([*idle, -1], "unknown"),
                *[([0], "whole")] * (unit > 1),
            ]:
                for form in (list, np.array):
                    with pytest.raises(ValueError, match=complaint):
                        envs.send([1] * len(ids), form(ids))
                    with pytest.raises(ValueError, match=complaint):
                        envs.send_reset(form(ids))
            for ids in ([0.0], [True], np.arange(SIZE) == 0, "0"):
                with pytest.raises(TypeError, match="integers"):
                    envs.send([1], ids)
            with pytest.raises(ValueError):
                envs.send([1] * (unit + 1), idle)
            too_many = [] if source.limits_k else [(unit + 1, None), (unit + 1, 5.0)]
            for k, timeout in [*too_many, (-1, None), (1.0, None), (1, -1)]:
                with pytest.raises(ValueError):
                    envs.recv(k, timeout)
            for k in [SIZE + 1, -1, *[unit + 1] * (not source.limits_k)]:
                # `ready` would wait for a thread such as Ray's, which could send the rest.
                with pytest.raises(ValueError), mock.patch("threading.enumerate", list):
                    asyncio.run(envs.ready(k))
            with pytest.raises(shmvec.ShmvecError, match="in flight"):
                envs.step([1] * SIZE)
            assert envs.in_flight.tolist() == busy and not len(envs.recv(0).env_ids)
            batch = envs.recv(unit + 1 if source.limits_k else None)
            assert batch.env_ids.tolist() == busy
            reference.check(batch, {env_id: reference.step(env_id, 5) for env_id in busy})
            with pytest.raises(dataclasses.FrozenInstanceError):
                batch.obs = None
            self.in_lock_step(envs, reference, goes_on=True)
            envs.send([1] * SIZE)
            assert not envs.reset()[0][:, 2].any() and not len(envs.in_flight)

    def test_a_held_result_never_changes_not_even_by_close(self, source, tmp_path):
        def hold(result):
            held.append((result, copy.deepcopy(result)))

        # Wide enough for a batch to be lent.
        factories, held = counters(SIZE, Walk, width=1400, closed_folder=tmp_path), []
        with source.build(factories, "SameStep") as envs:
            hold(envs.reset())
            for turn in range(12):
                actions = np.full(SIZE, turn)
                if source.first_k and turn % 3 == 2:
                    envs.send(actions)
                    hold(vars(envs.recv(2)))
                    hold(vars(envs.recv()))
                else:
                    hold(envs.step(actions))
            for array in arrays_in(envs.step(actions)):  # nor does what the user writes come back
                array[...] = 1
            assert envs.step(actions)[0][:, 0].tolist() == EVERYONE
        envs.close()
        for result, copied in held:
            assert_same(result, copied)
            assert all(each.flags.writeable for each in arrays_in(result))
        assert [Path(tmp_path, f"closed-{each}").read_text() for each in EVERYONE] == ["x"] * SIZE
        assert envs.closed
        for call in () if source.steps_when_closed else (lambda: envs.step(actions), envs.reset):
            with pytest.raises(error.ClosedEnvironmentError):
                call()

    @pytest.mark.slow
    def test_a_timeout_and_a_cancel_lose_nothing(self, source, tmp_path):
        async def wait_for_all():
            waiting = asyncio.create_task(envs.ready(len(slow)))
            assert not (await asyncio.wait([waiting], timeout=0.01))[0]
            waiting.cancel()
            await asyncio.to_thread(gate.open)
            await envs.ready(len(slow))

        gate, reference = Gate(tmp_path), Reference(source, "NextStep")
        can_be_slow = source.first_k and source.steps_envs and source.waits_apart
        slow = EVERYONE[-max(source.unit, source.holds_up) :] if can_be_slow else []
        with source.build(counters(SIZE, Walk, gate=gate.path), "NextStep") as envs:
            envs.reset()
            if not source.first_k:
                with pytest.raises(TypeError, match="first-k"):
                    asyncio.run(envs.ready())
                return
            expected = {x: reference.reset(x) and reference.step(x, 1) for x in EVERYONE}
            envs.send([1] * (SIZE - 1) + [GATE if slow else 1])
            reference.check(envs.recv(SIZE - len(slow), 20.0), expected)
            assert sorted(expected) == envs.in_flight.tolist() == slow
            if slow:
                reference.check(envs.recv(1, timeout=0.01), {})
                asyncio.run(wait_for_all())
                expected[SIZE - 1]["obs"][3] = GATE
                expected[SIZE - 1]["reward"] *= GATE
                reference.check(envs.recv(len(slow), 0.0), expected)
                assert not expected


class Conformance(Promises):
    @pytest.fixture
    def source(self, options):
        return Source(
            lambda fns, mode: shmvec.AsyncVectorEnv(fns, autoreset_mode=mode, **options),
            waits_apart=options["num_workers"] > 0 and options.get("threaded") != "loop",
            # An actor without threads answers for all the envs of a request at once.
            holds_up=3 if options.get("backend") == "ray" and "threaded" not in options else 1,
        )

    @pytest.mark.parametrize(
        ("env_id", "mode"),
        [("CartPole-v1", "NextStep"), (TAXI, "SameStep"), ("Pendulum-v1", "Disabled")],
    )
    def test_results_equal_a_plain_loop(self, options, env_id, mode):
        factory = functools.partial(gymnasium.make, env_id, max_episode_steps=11)
        theirs = SyncVectorEnv([factory] * 5, autoreset_mode=mode)
        with shmvec.AsyncVectorEnv([factory] * 5, autoreset_mode=mode, **options) as ours:
            assert assert_same_run(ours, theirs, 30) >= 10

    def test_mixed_spaces(self, options):
        # One letter: in Gymnasium 1.1, which letters a seed draws differs between processes.
        def factory():
            space = spaces.Dict(
                text=spaces.Text(9, charset="a"),
                pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
            )
            return Sampler(space, spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(2)))

        with shmvec.AsyncVectorEnv([factory] * 3, **options) as envs:
            assert_same_run(envs, SyncVectorEnv([factory] * 3), 10)

    def test_first_k_calls_and_close(self, options, tmp_path):
        with shmvec.AsyncVectorEnv(
            counters(5, length=99, closed_folder=tmp_path), **options
        ) as envs:
            envs.set_attr("notes", list("abcde"))
            envs.send_reset()
            steps = np.zeros(5)
            for _ in range(30):
                batch = envs.recv(2)
                assert batch.obs[:, 0].tolist() == batch.env_ids.tolist()
                assert batch.obs[:, 2].tolist() == steps[batch.env_ids].tolist()
                steps[batch.env_ids] += 1
                envs.send([1, 1], batch.env_ids)
            assert envs.get_attr("notes") == tuple("abcde")
            assert envs.reset()[0][:, 2].tolist() == [0] * 5
        assert len(list(tmp_path.glob("closed-*"))) == 5

    def test_a_run_time_registration_with_render_wrappers_and_evaluate(self, options, monkeypatch):
        class Local(gymnasium.Env):
            metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012
            observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)
            render_mode = "ansi"

            def reset(self, *, seed=None, options=None):
                self.value = super().reset(seed=seed) or seed
                return np.zeros(1, np.float32), {}

            def step(self, action):
                return np.ones(1, np.float32), self.value, True, False, {}

            def render(self):
                return "drawn"

        monkeypatch.setitem(
            gymnasium.registry, "Local-v0", gymnasium.envs.registration.EnvSpec("Local-v0", Local)
        )
        inner = shmvec.AsyncVectorEnv([lambda: gymnasium.make("Local-v0")] * 3, **options)
        with NormalizeObservation(inner) as envs:
            results = shmvec.evaluate(envs, lambda obs: [0] * len(obs), 7, seed=10)
            assert [each.episode_return for each in results] == list(range(10, 17))
            assert envs.render() == ("drawn",) * 3

    def test_errors_leave_the_pool_usable(self, options):
        with shmvec.AsyncVectorEnv(counters(3, Faulty), **options) as envs:
            envs.reset()
            with pytest.raises(ZeroDivisionError, match="simulator") as caught:
                envs.step([0, RAISE, 0])
            assert "env 1" in caught.value.__notes__[0]
            with pytest.raises(AttributeError):
                envs.get_attr("nothing")
            with pytest.raises(shmvec.ShmvecError, match="pickled"):
                envs.call("run", lambda _: threading.Lock())
            envs.reset()
            assert envs.step([1, 2, 3])[1].tolist() == [1, 2, 3]

    def test_a_wrong_shape_is_refused(self, options):
        with shmvec.AsyncVectorEnv(
            [lambda: Scripted(spaces.Box(0, 1, (2,)), [[0, 0]])], **options
        ) as envs:
            envs.reset()
            with pytest.raises(ValueError, match="env 0: observation has shape"):
                envs.step([0])

    def test_an_env_that_raised_is_rebuilt(self, options):
        with shmvec.AsyncVectorEnv(counters(3, Faulty), on_error="restart", **options) as envs:
            last = envs.reset()[0]
            obs, _, _, truncated, infos = envs.step([0, RAISE, 0])
            assert truncated.tolist() == infos["restarted"].tolist() == [False, True, False]
            assert_same(obs[1], last[1])


class ConformanceWithWorkers(Conformance):
    """The part that needs other processes. `options` must ask for two workers."""

    def test_a_slow_worker_holds_up_no_other(self, options, tmp_path):
        gate = Gate(tmp_path)
        with shmvec.AsyncVectorEnv(counters(2, Faulty, gate=gate.path), **options) as envs:
            envs.reset()
            envs.send([GATE, 1])
            assert envs.recv(1).env_ids.tolist() == [1]
            assert len(envs.recv(1, timeout=0.01).env_ids) == 0
            gate.open()
            assert envs.recv().env_ids.tolist() == [0]
            envs.step_async([GATE, 1])
            with pytest.raises(multiprocessing.TimeoutError):
                envs.step_wait(0.01)
            gate.open()
            assert envs.reset()[0][:, 2].tolist() == [0, 0]

    @pytest.mark.parametrize(
        ("fault", "kind", "ids"),
        [(KILL, shmvec.WorkerDiedError, (2, 3)), (HANG, shmvec.StepTimeoutError, (3,))],
    )
    def test_a_death_or_hang_is_named(self, options, fault, kind, ids):
        with shmvec.AsyncVectorEnv(counters(4, Faulty), step_timeout=1, **options) as envs:
            envs.reset()
            with pytest.raises(kind, match="step") as caught:
                envs.step([0, 0, 0, fault])
            assert caught.value.env_ids == ids

    @pytest.mark.parametrize("fault", [KILL, HANG])
    def test_a_lost_worker_is_replaced(self, options, fault):
        with shmvec.AsyncVectorEnv(
            counters(4, Faulty), on_error="restart", step_timeout=1, **options
        ) as envs:
            envs.set_attr("length", 50)
            envs.reset()
            last = envs.step([1, 2, 3, 4])[0]
            obs, _, _, truncated, _ = envs.step([0, 0, fault, 0])
            costs_the_neighbour = not (fault == HANG and options.get("threaded"))
            assert truncated.tolist() == [False, False, True, costs_the_neighbour]
            assert_same(obs[truncated], last[truncated])
            assert (envs.step([0] * 4)[0][:, 2] == np.where(truncated, 0, 3)).all()
            assert envs.get_attr("length") == (50,) * 4
