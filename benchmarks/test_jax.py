"""A `scan` over `step_function`, against a Python loop with a jitted policy."""

from functools import partial

import numpy as np

import shmvec
from benchmarks.workloads import WORKLOADS
from shmvec._bench.measure import timed

STEPS = 128


def subject(way):
    workload = WORKLOADS["cartpole-8"]
    with shmvec.AsyncVectorEnv(workload.factories) as envs:
        import jax  # only in the subject's own process

        from shmvec.adapters.jax import step_function

        rng, sizes = np.random.default_rng(0), [(4, 64), (64, 64), (64, 2)]
        layers = jax.device_put([rng.normal(0, 0.2, size).astype("f4") for size in sizes])
        obs, step = envs.reset(seed=0)[0], step_function(envs)

        @jax.jit
        def policy(layers, hidden):
            for layer in layers:
                hidden = jax.numpy.tanh(hidden @ layer)
            return hidden.argmax(1)

        def act(step, layers, obs, _=None):
            next_obs, *results = step(actions := policy(layers, obs))[:4]
            return next_obs, (obs, actions, *results)

        def loop(layers, obs):
            rows = []
            for _ in range(STEPS):
                obs, row = act(lambda actions: envs.step(np.asarray(actions)), layers, obs)
                rows.append(row)
            return obs, rows

        @jax.jit
        def scan(layers, obs):
            return jax.lax.scan(partial(act, step, layers), obs, None, STEPS)

        def collect():
            nonlocal obs
            obs = (loop if way == "loop" else scan)(layers, obs)[0]
            return STEPS * envs.num_envs

        collect(), collect()  # to compile
        yield timed(collect)


def test_a_scan_against_a_python_loop(race):
    ratio = race({way: partial(subject, way) for way in ("loop", "scan")})
    assert ratio("scan", "loop") >= 1.1
