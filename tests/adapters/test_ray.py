"""The Ray back end, on a real Ray."""

import asyncio
import os
import signal
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import pytest

import shmvec
from shmvec._engine.wire import messages
from tests.adapters import require
from tests.engine.test_placement import Unknown, noting
from tests.engine.test_threads import HungThreads, Limited, Threads
from tests.snapshot.test_snapshots import Noisy, assert_resumes
from tests.support import closing, leaks, rebuilding, scripts
from tests.support.conformance import ConformanceWithWorkers
from tests.support.envs import GATE, HANG, KILL, NAP, RAISE, Counter, Faulty, Gate, counters
from tests.support.rollouts import Rollouts, by_row

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # loopback
ray = require("ray")


def node_of(_):
    return ray.get_runtime_context().get_node_id()


@pytest.fixture(scope="class")
def ray_running():
    """A head node, to which a test may add others."""
    from ray.cluster_utils import Cluster

    before = leaks.live_descendants()
    head = {"num_cpus": 2, "resources": {"licence": 2}, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head | {"object_store_memory": 10**8})
    assert cluster.address.startswith("127.0.0.1:")
    ray.init(cluster.address, runtime_env={"env_vars": {"PYTHONPATH": str(scripts.ROOT)}})
    yield cluster
    ray.shutdown()
    cluster.shutdown()
    assert not leaks.wait_until_gone([each.pid for each in leaks.live_descendants() - before], 30)


@pytest.mark.usefixtures("ray_running")
class TestOnRay(ConformanceWithWorkers):
    @pytest.fixture
    def options(self):
        return {"backend": "ray", "num_workers": 2}

    @pytest.mark.parametrize(
        ("kinds", "actors", "builds"),
        [([Counter] * 3, 2, 3), ([Unknown] * 3, 3, 3), ([Counter, Unknown, Unknown], 3, None)],
    )
    def test_only_self_contained_envs_share_an_actor(self, kinds, actors, builds, tmp_path):
        factories = [partial(noting, kind, 0, tmp_path) for kind in kinds]
        with shmvec.AsyncVectorEnv(factories, backend="ray") as envs:
            envs.reset()
            assert envs.step([1, 2, 3])[1].tolist() == [1, 2, 3]
            assert len(set(envs.call("pid"))) == actors
        assert builds in (None, len((tmp_path / "builds").read_text().split()))

    def test_rebuild_every_and_rebuild(self):
        options = {"backend": "ray", "autoreset_mode": "SameStep", "rebuild_every": 1}
        with shmvec.AsyncVectorEnv(rebuilding.tasks(1), **options) as envs:
            rebuilding.assert_follows(rebuilding.play(envs, 4, seed=0)[0], 0, 1, 0)
            envs.rebuild(0, [partial(rebuilding.Task, 7)])
            collector = shmvec.Collector(envs, lambda obs: [0], in_workers=True)
            assert collector.collect(4).obs[:, 0, :3].tolist() == [[7, 1, x % 3] for x in range(5)]

    def test_more_actors_than_fit_are_refused(self):
        with pytest.raises(shmvec.ShmvecError, match=r"num_workers.*Unknown is not known"):
            shmvec.AsyncVectorEnv([Unknown] * 100_000, backend="ray")

    def test_close_waits_for_work_and_jobs_and_no_longer(self, options, tmp_path, monkeypatch):
        monkeypatch.setattr(messages, "PATIENCE_SECONDS", closing.PATIENCE)
        closing.close(closing.computes, tmp_path, options)
        closing.close(closing.job("(sleep 1; touch video) &", tmp_path), tmp_path, options)
        assert (tmp_path / "closed-0").read_text() == "xx" and (tmp_path / "video").exists()
        with pytest.warns(RuntimeWarning, match="env 0 did not finish closing"):
            closing.close(closing.polls, tmp_path, options)

    @pytest.mark.parametrize("more", [{}, {"step_timeout": 60}])
    def test_close_waits_for_a_thread_that_it_starts(self, more, options, tmp_path):
        closing.close(closing.upload(2, tmp_path), tmp_path, options | more)
        assert (tmp_path / "video").exists()

    def test_resources_and_runtime_env(self):
        backend = shmvec.RayBackend(resources={"licence": 2}, runtime_env={"env_vars": {"A": "b"}})
        with shmvec.AsyncVectorEnv(counters(4), backend=backend) as envs:
            assert envs.num_workers == 1
            assert envs.call("run", lambda _: os.environ["A"]) == ("b",) * 4
        assert ray.is_initialized()

    def test_an_impossible_request_says_what_was_asked_and_what_is_free(self):
        backend = shmvec.RayBackend(num_gpus=1, schedule_timeout=1)
        with pytest.raises(shmvec.ShmvecError, match=r"1 s.*'GPU': 1.*Free.*'GPU': 0"):
            shmvec.AsyncVectorEnv([Counter], backend=backend)

    def test_a_snapshot_moves_between_back_ends(self, options):
        make = partial(shmvec.AsyncVectorEnv, [partial(Noisy, gymnasium.spaces.Discrete(9))] * 3)
        assert_resumes(make, partial(make, **options), before=[3, 2])
        assert_resumes(partial(make, **options), make, before=[3, 2])

    def test_the_adapters(self):
        from shmvec.adapters import envpool, sb3, tianshou

        factories = [lambda: gymnasium.make("CartPole-v1")] * 3
        expected = gymnasium.vector.SyncVectorEnv(factories).reset(seed=5)[0]
        with envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=5, backend="ray") as envs:
            assert (envs.reset()[0] == expected).all()
        envs = sb3.SubprocVecEnv(factories, backend="ray")
        envs.seed(5)
        assert (envs.reset() == expected).all()
        assert envs.step(np.zeros(3, int))[1].tolist() == [1, 1, 1]
        envs.close()
        envs = tianshou.RayVectorEnv(factories)
        assert (envs.reset([1, 2], seed=5)[0] == expected[0]).all()
        assert [info["env_id"] for info in envs.step([0, 1], [2, 1])[4]] == [2, 1]
        envs.close()

    def test_actors_that_reserve_nothing_go_where_they_are_placed(self, ray_running):
        def nodes(count, **options):
            backend = shmvec.RayBackend(**options)
            with shmvec.AsyncVectorEnv(counters(count), backend=backend, num_workers=count) as envs:
                return envs.call("run", node_of)

        strategies = ray.util.scheduling_strategies
        large = ray_running.add_node(num_cpus=8, object_store_memory=10**8)
        try:
            assert nodes(5).count(large.node_id) == 4
            assert len(set(nodes(4, placement="pack"))) == 1
            preferred = strategies.NodeAffinitySchedulingStrategy(large.node_id, soft=True)
            assert nodes(4, placement=preferred) == (large.node_id,) * 4
            group = ray.util.placement_group([{"CPU": 3}])
            in_group = strategies.PlacementGroupSchedulingStrategy(group)
            assert nodes(2, placement=in_group) == (large.node_id,) * 2
            ray.util.remove_placement_group(group)
        finally:
            ray_running.remove_node(large)

    def test_evaluate_survives_the_loss_of_a_node(self, ray_running):
        doomed = ray_running.add_node(num_cpus=2, object_store_memory=10**8)
        ray_running.wait_for_nodes()
        calls = []

        def policy(obs):
            calls.append(len(obs))
            if len(calls) == 20:
                ray_running.remove_node(doomed, allow_graceful=False)
                assert not leaks.wait_until_gone(pids, 30)  # its actors take a moment to follow
            return np.full(len(obs), 2)

        with shmvec.AsyncVectorEnv(counters(8), backend="ray", on_error="restart") as envs:
            before = envs.call("run", node_of)
            assert (envs.num_workers, before.count(doomed.node_id), len(set(before))) == (4, 4, 2)
            pairs = zip(envs.call("pid"), before, strict=True)
            pids = {pid for pid, node in pairs if node == doomed.node_id}
            results = shmvec.evaluate(envs, policy, range(60))
            assert set(envs.call("run", node_of)) == set(before) - {doomed.node_id}
        assert [(each.index, each.episode_return) for each in results] == [
            (i, 10) for i in range(60)
        ]


@pytest.mark.usefixtures("ray_running")
class TestRolloutsOnRay(Rollouts):
    """Of the ways, that in the workers is the one with code of its own for Ray."""

    @pytest.fixture
    def options(self):
        return {"backend": "ray", "num_workers": 2}

    @pytest.fixture
    def way(self):
        return {"in_workers": True}

    def test_ctrl_c_ends_a_long_rollout(self, options, tmp_path):
        gate = Gate(tmp_path)
        thread = threading.Thread(target=lambda: gate.open() or os.kill(os.getpid(), signal.SIGINT))
        factories = counters(2, Faulty, gate=gate.path, length=10**9)
        with shmvec.AsyncVectorEnv(factories, **options) as envs:
            collector = shmvec.Collector(
                envs, lambda obs: np.where(obs[:, 0] + obs[:, 2] == 0, GATE, NAP), in_workers=True
            )
            with pytest.raises(KeyboardInterrupt):
                thread.start()
                collector.collect(100_000)
            thread.join()
            collector.policy = by_row
            collector.reset()
            assert (collector.collect(2).obs[..., 2].T == [0, 1, 2]).all()

    def test_a_rollout_survives_the_loss_of_a_node(self, ray_running, tmp_path):
        """The last test on this cluster, as Ray lists a lost node as alive for a while."""
        doomed = ray_running.add_node(num_cpus=2, object_store_memory=10**8)
        ray_running.wait_for_nodes()
        gate, factories = Gate(tmp_path), counters(4, Faulty, gate=str(tmp_path / "gate"))

        def remove_the_node():
            with gate.hold():
                ray_running.remove_node(doomed, allow_graceful=False)
                leaks.wait_until_gone(np.array(pids)[is_doomed].tolist(), 30)

        def policy(obs):
            is_held = (obs[:, 0] == is_doomed.argmax()) & (obs[:, 2] == 2) & (os.getpid() in pids)
            return np.where(is_held, GATE, by_row(obs).actions)

        with shmvec.AsyncVectorEnv(factories, backend="ray", on_error="restart") as envs:
            is_doomed, pids = (
                np.array(envs.call("run", node_of)) == doomed.node_id,
                envs.call("pid"),
            )
            thread = threading.Thread(target=remove_the_node)
            thread.start()
            collector = shmvec.Collector(envs, policy, in_workers=True)
            rollouts = [collector.collect(12), collector.collect(12)]
            thread.join()
            assert doomed.node_id not in envs.call("run", node_of) and is_doomed.sum() == 2
        lost = sum((~each.valid).sum(0) for each in rollouts)
        assert lost.tolist() == is_doomed.tolist()
        for rollout in rollouts:
            ended, steps = rollout.terminated | ~rollout.valid, rollout.obs[..., 2]
            assert (steps[1:] == np.where(ended, 0, steps[:-1] + 1)).all()
            assert (rollout.truncated == ~rollout.valid).all()


@pytest.mark.usefixtures("ray_running")
class TestConformanceOfThreadsOnRay(ConformanceWithWorkers):
    @pytest.fixture
    def options(self):
        return {"backend": "ray", "num_workers": 2, "threaded": True}


@pytest.mark.usefixtures("ray_running")
class TestThreadsOnRay(Threads, HungThreads):
    @pytest.fixture
    def options(self):
        return {"backend": "ray", "num_workers": 1, "threaded": True}

    def test_an_async_policy_with_envs_on_one_loop(self):
        async def policy(obs):
            return await asyncio.sleep(0, [3])

        with shmvec.AsyncVectorEnv([Limited] * 4, backend="ray", threaded="loop") as envs:
            assert [each.episode_return for each in shmvec.evaluate(envs, policy, 9)] == [15] * 9

    def test_faults_and_stats(self, options):
        options |= {"on_error": "restart", "step_timeout": 1}
        with shmvec.AsyncVectorEnv(counters(2, Faulty), **options) as envs:
            for fault, lost in [(RAISE, [False, True]), (KILL, [True] * 2), (HANG, [False, True])]:
                envs.reset()
                assert envs.step(np.array([1, fault]))[3].tolist() == lost
            assert envs.stats().restarts.tolist() == [1, 3]

    def test_shards_and_a_slow_close(self, tmp_path):
        class Saves(Counter):
            def close(self):
                time.sleep(3.5)
                super().close()

        factories = counters(1, Saves, closed_folder=tmp_path)
        shards = [lambda: gymnasium.vector.SyncVectorEnv(factories)] * 2
        backend = shmvec.RayBackend(schedule_timeout=np.inf, num_cpus=np.int64(1))
        with shmvec.ShardedVectorEnv(shards, backend=backend) as envs:
            envs.reset()
            assert envs.step(np.array([3, 4]))[1].tolist() == [3, 4]
            assert envs.stats().steps.tolist() == [1, 1]
        assert (tmp_path / "closed-0").read_text() == "xx"


def test_shmvec_starts_its_own_ray_and_stops_only_that(tmp_path):
    code = """
    import os, ray, shmvec, signal
    from tests.support.envs import counters
    first = shmvec.AsyncVectorEnv(counters(2), backend="ray", num_workers=1)
    second = shmvec.AsyncVectorEnv(counters(1, closed_folder=os.getcwd()), backend="ray")
    try:
        shmvec.AsyncVectorEnv(counters(1), backend=shmvec.RayBackend(num_cpus=9999))
    except shmvec.ShmvecError as error:
        print("9999" in str(error))
    first.close()
    print(ray.nodes()[0]["NodeManagerAddress"], signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
    print(second.reset()[0].shape)
    second.close()
    print(ray.is_initialized())
    left_open = shmvec.AsyncVectorEnv(counters(1, closed_folder=os.getcwd()), backend="ray")
    """
    with scripts.start(code) as script:
        assert script.communicate(timeout=100)[0].splitlines()[-4:] == [
            "True",
            "127.0.0.1 True",
            "(1, 4)",
            "False",
        ]
    assert (tmp_path / "closed-0").read_text() == "xx"
    assert not leaks.wait_until_gone([each.pid for each in leaks.live_descendants()], 30)
