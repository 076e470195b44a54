"""`group_by`: an env stays on one group while that has samples."""

import collections
import itertools

import numpy as np
import pytest

import shmvec
from tests.features.test_agents import Risky
from tests.features.test_finite import pool, zeros
from tests.support import scripts
from tests.support.envs import KILL

SCENES, ENVS = 10, 16
ORDERS = {"interleaved": lambda sample: sample % SCENES, "sorted": lambda sample: sample // 20}


def scenes_built(envs, scene_of):
    return [[x for x, _ in itertools.groupby(own, scene_of)] for own in envs.get_attr("started")]


@pytest.mark.parametrize("options", [{}, {"repeats": 3}, {"rank": 1, "world_size": 3}], ids=str)
@pytest.mark.parametrize("scene_of", ORDERS.values(), ids=ORDERS)
def test_few_scenes_are_built_and_the_results_are_the_same(scene_of, options):
    def policy(obs):
        sizes.append(len(obs))
        return zeros(obs)[:, None]

    sizes, options = [], options | {"seed": 1, "chunk": 1}
    with pool(ENVS, num_workers=0) as envs:
        results = shmvec.evaluate(envs, policy, iter(range(200)), group_by=scene_of, **options)
        built = scenes_built(envs, scene_of)
        assert set(sizes[:-4]) == {ENVS}  # no episode is longer, so none was idle beside work
        assert results == shmvec.evaluate(envs, policy, range(200), **options)
    assert all(len(set(own)) == len(own) for own in built)
    assert sum(map(len, built)) <= 2 * ENVS + SCENES // 2


def test_an_env_leaves_only_a_group_that_is_spent():
    def to_reset(sample):
        order.append(sample)
        return {"options": {"sample": sample}}

    scenes, order = np.random.default_rng(0).geometric(0.2, 150).tolist(), []
    with pool(4, num_workers=2) as envs:
        results = shmvec.evaluate(envs, zeros, 150, group_by=scenes.__getitem__, to_reset=to_reset)
    left, last = collections.Counter(scenes), {}
    for sample in order:
        scene, env_id = scenes[sample], results[sample].env_id
        assert last.get(env_id, scene) == scene or not left[last[env_id]]
        left[scene], last[env_id] = left[scene] - 1, scene
    assert sorted(order) == list(range(150))


def test_a_resumed_run_groups_what_is_missing():
    def stop(result):
        if next(count) == 30:
            raise KeyboardInterrupt

    count, options = itertools.count(), {"group_by": lambda x: x % 3, "repeats": 3, "log": "log"}
    with pool(2, num_workers=0) as envs, pytest.raises(KeyboardInterrupt) as caught:
        shmvec.evaluate(envs, zeros, range(24), on_result=stop, **options)
    done = collections.Counter(each.index for each in caught.value.results)
    assert set(done.values()) > {3}
    with pool(3, num_workers=0) as envs:
        assert len(shmvec.evaluate(envs, zeros, range(24), **options)) == 72
        started = collections.Counter(itertools.chain(*envs.get_attr("started")))
        assert sum(map(len, scenes_built(envs, options["group_by"]))) <= 6
    assert done + started == dict.fromkeys(range(24), 3)


def test_a_sample_that_kills_its_worker_costs_no_other():
    dataset = [(at, KILL if at == 5 else None, False) for at in range(12)]
    with shmvec.AsyncVectorEnv([Risky] * 4, num_workers=2, on_error="restart") as envs:
        options = {"group_by": lambda sample: sample[0] % 2, "on_failure": "record"}
        results = shmvec.evaluate(envs, zeros, dataset, **options)
    assert [each.error is None for each in results] == [at != 5 for at in range(12)]


def test_a_bad_group_by_is_refused_before_any_episode():
    with pool(1, num_workers=0) as envs:
        with pytest.raises(TypeError, match="group_by must be a function"):
            shmvec.evaluate(envs, zeros, [1], group_by="scene")
        with pytest.raises(TypeError, match=r"group_by gave \(\[2\],\) for sample 1"):
            shmvec.evaluate(envs, zeros, [1, [2]], group_by=lambda sample: (sample,))
        with pytest.raises(ZeroDivisionError) as caught:
            shmvec.evaluate(envs, zeros, [1, 2, 0], group_by=lambda sample: 1 / sample)
        assert "group_by for sample 2" in caught.value.__notes__[0]
        assert envs.get_attr("started") == ([],)
        assert shmvec.evaluate(envs, zeros, [], group_by=str) == []


@pytest.mark.slow
def test_the_robot_example():
    done = scripts.python(scripts.ROOT / "examples/evaluate_robot.py")
    first, *_, last = done.stdout.splitlines()
    assert done.stderr == "" and int(first.split()[0]) < 50
    assert last.startswith("200 tasks") and 0.5 < float(last.split()[-1]) < 1
