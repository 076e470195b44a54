"""The tests that use JAX in their own process. test_jax.py runs them, all in one."""

import contextlib
import dataclasses
import gc
import importlib.util
import os
import signal
import threading
import time
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from jax.experimental import io_callback
from jax.interpreters import mlir

import shmvec
from shmvec import wrappers
from shmvec.adapters import envpool as adapter
from shmvec.adapters._jax import primitive
from shmvec.adapters.jax import step_function
from tests.support import leaks
from tests.support.envs import (
    GATE,
    KILL,
    NAP,
    RAISE,
    Counter,
    Faulty,
    Frames,
    Gate,
    Sampler,
    Scripted,
    counters,
)

pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:.*precision lowered")
x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
ONES = np.ones(2, np.int32)
NESTED = spaces.Dict(
    z=spaces.Box(-1, 1, (2, 3), np.float64),
    a=spaces.Tuple([spaces.Discrete(9, start=-4), spaces.MultiBinary(3)]),
    m=spaces.Dict(frame=spaces.Box(0, 255, (4,), np.uint8), dice=spaces.MultiDiscrete([5, 6])),
)


def scan(step):
    return jax.jit(lambda actions: jax.lax.scan(lambda _, x: (None, step(x)), None, actions)[1])


def stacked(results):
    return jax.tree.map(lambda *each: np.stack(each), *results)


def assert_as_jax_holds(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        expected = other.astype(jax.dtypes.canonicalize_dtype(other.dtype))
        assert isinstance(one, jax.Array)
        np.testing.assert_array_equal(np.asarray(one), expected, strict=True)


def needs(module):
    """As `require`, but for one test."""
    is_strict = os.environ.get("CI") or os.environ.get("SHMVEC_NO_SKIPS")
    return pytest.mark.skipif(not (is_strict or importlib.util.find_spec(module)), reason=module)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert "shmvec-jax" not in [each.name for each in threading.enumerate()]


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def pools(gate):
    factories = counters(2, Faulty, gate=gate.path, length=10**9)
    make = partial(shmvec.AsyncVectorEnv, factories)
    with make() as apart, make(num_workers=0) as here:
        yield {"in workers": apart, "in this process": here}


@pytest.fixture
def envs(pools, request):
    chosen = pools[getattr(request, "param", "in workers")]
    chosen.reset()
    return chosen


both_ways = pytest.mark.parametrize("envs", ["in workers", "in this process"], indirect=True)


def steps_of(envs):
    return list(envs.get_attr("steps"))


# Values.


@pytest.fixture
def way(request):
    """jaxlib has the GPU's handler for the CPU too, so that way is tested without a GPU."""
    register = partial(mlir.register_lowering, primitive._primitive, platform="cpu")
    if request.param == "by copies":
        register(partial(primitive._lower, "xla_ffi_python_cpu_callback", primitive._by_copies))
    yield
    register(primitive._on_the_cpu)


@pytest.mark.parametrize(
    ("mode", "is_wide", "way"),
    [("NextStep", False, "usual"), ("SameStep", True, "usual"), ("NextStep", True, "by copies")],
    indirect=["way"],
)
def test_nested_values_under_wrappers_are_those_of_a_plain_loop(mode, is_wide, way):
    factories = [partial(Sampler, NESTED, NESTED)] * 3
    clipped = partial(gymnasium.wrappers.vector.ClipReward, max_reward=0.5)
    theirs = clipped(SyncVectorEnv(factories, autoreset_mode=mode))
    theirs.reset(seed=3), theirs.action_space.seed(0)
    actions = [theirs.action_space.sample() for _ in range(12)]
    expected = stacked([theirs.step(each)[:4] for each in actions])
    options = {"autoreset_mode": mode, "num_workers": 2 * (mode == "SameStep")}
    with shmvec.AsyncVectorEnv(factories, **options) as pool, x64(is_wide):
        ours = clipped(wrappers.RecordEpisodeStatistics(pool))
        ours.reset(seed=3)
        assert_as_jax_holds(scan(step_function(ours))(stacked(actions)), expected)
    assert expected[2].any()


def test_a_policy_in_the_loop_and_resets_by_mask_between_calls():
    factories = [partial(gymnasium.make, "CartPole-v1", max_episode_steps=7)] * 3
    theirs = SyncVectorEnv(factories, autoreset_mode="Disabled")
    with shmvec.AsyncVectorEnv(factories, autoreset_mode="Disabled") as ours:
        step = step_function(ours)
        act = jax.jit(lambda obs: step((obs[:, 2] > 0).astype(int)))
        obs, seen = ours.reset(seed=1)[0], theirs.reset(seed=1)[0]
        for _ in range(16):
            result, expected = act(obs), theirs.step((seen[:, 2] > 0).astype(int))[:4]
            assert_as_jax_holds(result, expected)
            obs, seen = result[0], expected[0]
            if (ended := expected[2] | expected[3]).any():
                obs, seen = (x.reset(options={"reset_mask": ended})[0] for x in (ours, theirs))


def test_nested_and_bfloat16_actions_reach_the_envs():
    space = spaces.Dict(push=spaces.Box(-9, 9, (1,)), keys=spaces.Tuple([spaces.Discrete(9)]))
    heard = []

    class Listening(Sampler):
        def step(self, action):
            heard.append(action)
            return 0, 0.0, False, False, {}

    factory = partial(Listening, spaces.Discrete(2), space)
    with shmvec.AsyncVectorEnv([factory], num_workers=0) as envs:
        envs.reset()
        push = jnp.array([[[1.5]], [[-0.25]], [[3]]], jnp.bfloat16)
        scan(step_function(envs))({"push": push, "keys": (jnp.array([[4], [5], [6]]),)})
    assert [(x["push"][0], *x["keys"]) for x in heard] == [(1.5, 4), (-0.25, 5), (3, 6)]
    assert heard[0]["push"].dtype == np.float32


def test_results_are_not_the_pools_memory():
    with shmvec.AsyncVectorEnv(counters(2, Frames), copy=False) as envs:
        envs.reset()
        step = step_function(envs)
        kept = [each(ONES)[0] for each in (step, jax.jit(step)) for _ in range(7)]
    assert [np.unique(each).tolist() for each in kept] == [[at] for at in range(1, 15)]


@needs("pettingzoo")
def test_a_game_has_a_reward_for_each_agent():
    from pettingzoo.classic import tictactoe_v3

    from shmvec.adapters.pettingzoo import TurnVectorEnv

    with TurnVectorEnv([tictactoe_v3.env] * 2, num_workers=0) as games:
        games.reset(seed=0)
        moves = np.array([[0, 0], [3, 3], [1, 1], [4, 4], [2, 8], [0, 5]])
        obs, rewards, terminated, _ = scan(step_function(games))(moves)
    assert obs["agent"][:4, 0].tolist() == [1, 0, 1, 0]
    assert rewards.shape == (6, 2, 2) and np.argwhere(terminated).tolist() == [[4, 0], [5, 1]]
    assert (rewards[4, 0].tolist(), rewards[5, 1].tolist()) == ([1, -1], [-1, 1])


def test_an_integer_that_does_not_fit_is_an_error():
    factory = partial(Scripted, spaces.Box(0, 2**40, (), np.int64), np.int64(2**32 + 5))
    with shmvec.AsyncVectorEnv([factory] * 2, num_workers=0) as envs:
        step = step_function(envs)
        for each in step, jax.jit(step):
            envs.reset()
            with pytest.raises(ValueError, match=r"observation holds 4294967301.*x64"):
                each(ONES)
            with pytest.raises(shmvec.ShmvecError, match=r"call reset\(\) first"):
                envs.step(ONES)
        envs.reset()
        with pytest.raises(ValueError, match="actions holds 4294967297"):
            step(np.full(2, 2**32 + 1))
        with x64(True):
            assert jax.jit(step)(ONES)[0].tolist() == [2**32 + 5] * 2


def test_what_has_no_fixed_shape_is_refused_by_name(envs):
    talking = SyncVectorEnv([partial(Sampler, spaces.Dict(said=spaces.Text(5)))])
    with pytest.raises(TypeError, match=r"observation\['said'\] is a Text"):
        step_function(talking)
    with pytest.raises(ValueError, match=r"has shape \(3,\); expected \(2,\)"):
        jax.jit(step_function(envs))(np.ones(3, int))


# Order.


@both_ways
def test_no_step_is_dropped_merged_swapped_or_repeated(envs):
    step, other = step_function(envs), step_function(envs)

    @jax.jit
    def run(count):
        slow = jax.lax.fori_loop(0, 9999, lambda _, x: (x * 5 + 1) % 7, count) * 0 + 7
        first, second = step(slow * ONES), other(ONES)
        step(ONES), step(ONES)
        jax.lax.scan(lambda *_: (step(ONES), (None, None))[1], None, None, 3)
        jax.lax.fori_loop(0, count, lambda *_: (step(ONES), None)[1], None)
        jax.lax.cond(count == 2, lambda: step(ONES)[1], lambda: jnp.zeros(2))
        jax.lax.cond(count == 5, lambda: step(ONES)[1], lambda: jnp.zeros(2))
        jax.lax.while_loop(lambda _: step(ONES)[0][0, 2] % 12 > 0, lambda _: None, None)
        return first[0][0, 2:], second[0][0, 2:], step(ONES)[0][0, 2:]

    assert np.array(run(2)).tolist() == [[1, 7], [2, 1], [13, 1]]
    assert np.array(run(2)).tolist() == [[14, 7], [15, 1], [25, 1]]
    jax.jit(lambda: (step(ONES), None)[1])()
    jax.jit(step).lower(ONES).compile()(ONES)
    with jax.disable_jit():
        scan(step)(np.ones((2, 2), int))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax.jit(lambda: jnp.log(-step(ONES)[1]))()
    assert steps_of(envs) == [30, 30]


def test_a_call_returns_only_once_its_steps_are_done(envs):
    """JAX would return at once here, as the actions are still being computed."""
    run, wheel = scan(step_function(envs)), jnp.eye(300)
    late = jax.jit(lambda x: jnp.ones((50, 2), int) * (x @ x @ x @ x)[0, 0].astype(int))
    for _ in range(3):
        obs = run(late(wheel))[0]
        assert steps_of(envs) == [50, 50]
        envs.reset()
        assert obs[:, 0, 2].tolist() == list(range(1, 51))


def test_the_users_own_ordered_effects_keep_their_order_and_survive_an_error(envs):
    step, heard = step_function(envs), []
    tell = partial(io_callback, lambda x: heard.append(int(x)), None, ordered=True)
    alone, beside = jax.jit(tell), jax.jit(lambda x, actions: (tell(x), step(actions)))
    alone(1), beside(2, ONES), alone(3)
    with pytest.raises(ZeroDivisionError):
        beside(4, ONES * RAISE)
    alone(5), jax.effects_barrier()
    assert [each for each in heard if each != 4] == [1, 2, 3, 5]


def test_transformations_are_right_or_refused(envs):
    step = step_function(envs)

    def in_a_scan(weight):
        return jax.lax.scan(lambda x, _: (x * step(2 * ONES)[1][0], None), weight, None, 3)[0]

    def if_true(chosen):
        return jax.lax.cond(chosen, lambda: step(ONES)[1], lambda: jnp.zeros(2))

    for mapped, argument in (step, np.ones((3, 2), int)), (if_true, np.zeros(3, bool)):
        with pytest.raises(TypeError, match="vmap cannot map"):
            jax.vmap(mapped)(argument)
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda x: step(x * ONES)[1].sum())(1.0)
    with pytest.raises((TypeError, NotImplementedError), match=r"[Ee]ffects|differentiated"):
        jax.grad(jax.checkpoint(lambda x: x * x * step(ONES)[1][0]))(1.0)
    assert steps_of(envs) == [0, 0]
    try:
        assert (jax.grad(in_a_scan)(1.0), steps_of(envs)) == (8, [3, 3])
    except TypeError as error:
        assert "cannot be differentiated" in str(error) and steps_of(envs) == [0, 0]


# Faults.


@both_ways
def test_an_error_is_the_envs_own_and_ends_the_scan(envs):
    run, actions = scan(step_function(envs)), np.ones((9, 2), int)
    actions[3, 1] = RAISE
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="the simulator broke") as caught:
            run(actions)
        assert caught.value.env_ids == (1,) and "env 1" in " ".join(caught.value.__notes__)
        assert steps_of(envs)[1] == 3 and steps_of(envs)[0] == 4
        with pytest.raises(gymnasium.error.ResetNeeded, match="envs 0, 1"):
            run(np.ones((9, 2), int))
        envs.reset()
    assert run(np.ones((9, 2), int))[0][-1, :, 2].tolist() == [9, 9]


def test_a_worker_is_restarted_inside_a_scan_of_a_pool_whose_thread_has_ended():
    made, factories = [], counters(2, Faulty, length=99)
    maker = threading.Thread(
        target=lambda: made.append(shmvec.AsyncVectorEnv(factories, on_error="restart"))
    )
    maker.start(), maker.join()
    with made[0] as envs:
        envs.reset()
        obs, _, _, truncated = scan(step_function(envs))(np.array([[1, 1], [1, KILL], ONES, ONES]))
    assert truncated[:, 1].tolist() == [False, True, False, False] and obs[-1, 1, 2] == 1


def once_at(gate, action):
    """Act from another thread while an env is inside a step. Join the result."""

    def act():
        with gate.hold():
            action()

    (thread := threading.Thread(target=act, daemon=True)).start()
    return thread


@both_ways
def test_ctrl_c_ends_an_endless_loop(envs, gate):
    step, main = step_function(envs), threading.get_ident()

    def play(at):
        step(jnp.array([jnp.where(at == 1, GATE, 0), 0]))
        return at + 1

    thread = once_at(gate, lambda: signal.pthread_kill(main, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        jax.lax.while_loop(lambda at: at >= 0, play, 0)
    thread.join()
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(ONES)
    envs.reset()
    assert jax.jit(step)(3 * ONES)[0][0, 2:].tolist() == [1, 3]


def test_no_step_goes_on_beside_a_signal_handler(envs, gate):
    main, counts = threading.get_ident(), []

    def handler(*_):
        while len(counts) < 9:
            time.sleep(0.01)
            with contextlib.suppress(shmvec.ShmvecError):  # while the step at the gate lasts
                counts.append(steps_of(envs)[0])

    before = signal.signal(signal.SIGUSR1, handler)
    thread = once_at(gate, lambda: signal.pthread_kill(main, signal.SIGUSR1))
    # The first step may be taken by this thread, and a handler beneath it is always refused.
    obs = scan(step_function(envs))(np.array([[0, 0], [GATE, 0]] + [[NAP, 0]] * 19))[0]
    thread.join(), signal.signal(signal.SIGUSR1, before)
    assert len(set(counts)) == 1 and obs[:, 0, 2].tolist() == list(range(1, 22))


@pytest.mark.filterwarnings("ignore:When the pool closed")
def test_another_thread_is_refused_during_a_step_but_may_close():
    gate, refusals = Gate("."), []
    with shmvec.AsyncVectorEnv([partial(Faulty, gate=gate.path)]) as envs:
        envs.reset()
        run, actions = scan(step_function(envs)), np.array([[1], [GATE], [1]])
        run(actions * 0)  # or JAX itself has another thread wait for its first call

        def meddle():
            for call in envs.reset, envs.snapshot, partial(run, actions):
                try:
                    call()
                except shmvec.ShmvecError as error:
                    refusals.append(type(error).__name__)
            envs.close(timeout=0)

        thread = once_at(gate, meddle)
        with pytest.raises(gymnasium.error.ClosedEnvironmentError):
            run(actions)
        thread.join()
    assert refusals == ["ReentryError"] * 3


def test_the_users_code_runs_on_the_callers_thread_and_may_use_jax(envs):
    threads, double = set(), jax.jit(lambda x: (jnp.eye(200) @ jnp.eye(200))[0, 0] * 2 * x)

    class Doubling(wrappers.BatchWrapper):
        def process_batch(self, batch):
            threads.add(threading.get_ident())
            return dataclasses.replace(batch, rewards=np.asarray(double(batch.rewards)))

    (doubled := Doubling(envs)).reset()
    late = jax.jit(lambda x: jnp.ones((5, 2), int) * (x @ x @ x @ x)[0, 0].astype(int))
    run = scan(step_function(doubled))
    for _ in range(2):
        assert run(late(jnp.eye(300)))[1].tolist() == [[2, 2]] * 5
    assert threads == {threading.get_ident()}


def test_jax_keeps_no_pool_alive():
    envs = shmvec.AsyncVectorEnv(counters(2, Faulty))
    envs.reset()
    pids, compiled = set(envs.call("pid")), jax.jit(step_function(envs)).lower(ONES).compile()
    step = step_function(envs)
    compiled(ONES), step(ONES), scan(step)(np.ones((2, 2), int))
    with pytest.raises(ZeroDivisionError):
        compiled(ONES * RAISE)
    del envs, step
    gc.collect()
    assert not leaks.wait_until_gone(pids, 30)
    with pytest.raises(gymnasium.error.ClosedEnvironmentError, match="was dropped"):
        compiled(ONES)


# EnvPool's interface.


def in_lock_step(envs):
    handle, _, _, step = envs.xla()
    actions = np.zeros((9, 3), np.int32)
    return jax.jit(lambda: jax.lax.scan(step, handle, actions))()


def first_k(envs, steps=30):
    handle, recv, send, step = envs.xla()
    envs.async_reset()

    def body(carry, _):
        handle, env_id = carry
        handle, result = step(handle, env_id % 2, env_id)
        return (handle, result[4]["env_id"]), result

    @jax.jit
    def run(handle):
        handle, first = recv(handle)
        handle = send(handle, {"action": first[4]["env_id"] % 2, "env_id": first[4]["env_id"]})
        handle, second = recv(handle)
        (handle, _), rest = jax.lax.scan(body, (handle, second[4]["env_id"]), None, steps)
        return handle, jax.tree.map(
            lambda *x: jnp.vstack([x[0][None], x[1][None], x[2]]), first, second, rest
        )

    return run(handle)


@needs("envpool")
@pytest.mark.parametrize(
    ("task", "batch_size", "play"), [("CartPole-v1", 3, in_lock_step), ("Pong-v5", 2, first_k)]
)
def test_xla_has_the_forms_and_the_counts_of_the_real_envpool(task, batch_size, play):
    import envpool

    options = {"num_envs": 3, "batch_size": batch_size, "max_episode_steps": 4}
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = play(envpool.make_gymnasium(task, **options))
    ours = play(envs := adapter.make_gymnasium(task, **options))
    envs.close()
    forms = partial(jax.tree.map, lambda x: (x.shape, x.dtype))
    assert forms(ours) == forms(theirs)
    if play is in_lock_step:
        assert_as_jax_holds(ours[1][1:], theirs[1][1:])


def test_xla_gives_each_env_the_rows_of_a_plain_loop():
    envs = adapter.make_gymnasium(Counter, num_envs=3, batch_size=2)
    obs, rewards, terminated, _, info = jax.tree.map(np.asarray, first_k(envs)[1])
    assert envs.reset()[1].keys() == info.keys()
    envs.close()
    for env_id in range(3):
        own, theirs = info["env_id"] == env_id, SyncVectorEnv([Counter])
        expected = [(theirs.reset()[0][0], 0, False, 0)]
        for _ in range(own.sum() - 1):
            seen, reward, ended, _, told = theirs.step([env_id % 2])
            expected.append((seen[0], reward[0], ended[0], told.get("steps", [0])[0]))
        found = obs[own], rewards[own], terminated[own], info["steps"][own]
        assert all(map(np.array_equal, found, stacked(expected))) or not own.any()


def test_xla_takes_no_step_of_its_own_in_an_unknown_env():
    def count(observation):
        with open("rows", "a") as file:
            file.write("x")
        return observation

    def make():
        return gymnasium.wrappers.TransformObservation(Counter(), count, None)

    envs = adapter.make_gymnasium(make, num_envs=2, num_workers=0)
    handle, recv, send, step = envs.xla()
    envs.reset()
    _, (obs, *_, info) = jax.jit(step)(handle, np.array([[7]]), np.array([1]))
    later = jax.jit(lambda handle: recv(send(handle, 2 * ONES)))(handle)[1][0]
    envs.close()
    assert (obs.tolist(), later[:, 2:].tolist()) == ([[0, 1, 1, 7]], [[1, 2], [2, 2]])
    assert os.path.getsize("rows") == 5
    assert info.keys() == {"env_id", "players", "elapsed_step", "episode_number"}


def test_xla_takes_an_info_that_starts_as_an_integer():
    class Halves(gymnasium.Wrapper):
        def reset(self, **arguments):
            return self.env.reset(**arguments)[0], {"gain": 0}

        def step(self, action):
            return *self.env.step(action)[:4], {"gain": 0.5}

    envs = adapter.make_gymnasium(lambda: Halves(Counter()), num_envs=2, num_workers=0)
    with contextlib.closing(envs):
        envs.reset()
        envs.step(ONES)
        handle, *_, step = envs.xla()
        assert jax.jit(step)(handle, ONES)[1][4]["gain"].tolist() == [0.5, 0.5]
