"""What must be the same on every back end. A subclass gives `options` as a fixture."""

import functools
import multiprocessing
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import shmvec
from shmvec.wrappers import NormalizeObservation
from tests.support.compare import assert_same, assert_same_run
from tests.support.envs import (
    GATE,
    HANG,
    KILL,
    RAISE,
    Faulty,
    Frames,
    Gate,
    Sampler,
    Scripted,
    counters,
)

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi"))


class Conformance:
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

    def test_results_are_writable_and_never_change(self, options):
        with shmvec.AsyncVectorEnv(counters(3, Frames), **options) as envs:
            envs.reset()
            kept = [envs.step([0] * 3) for _ in range(8)]
        for step, (obs, *arrays, infos) in enumerate(kept, 1):
            assert (obs == step).all() and (infos["steps"] == step).all()
            assert all(each.flags.writeable for each in (obs, *arrays, *infos.values()))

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
