"""A policy in the workers: what travels, what is refused, faults, and `send` and `recv`."""

import collections
import dataclasses
import functools
import gc
import logging
import os
import pickle
import random
import signal
import types
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import shmvec
from shmvec import wrappers
from tests.support import scripts
from tests.support.compare import assert_same
from tests.support.envs import GATE, KILL, NAP, RAISE, Counter, Faulty, Frames, Gate, counters
from tests.support.rollouts import fields, zeros

CALLS = 0
RESTART = {"on_error": "restart", "num_workers": 2}


@pytest.fixture(scope="module", params=[0, 1], ids=["here", "in a worker"])
def workers(request):
    return request.param


def in_workers(envs, policy, **options):
    return shmvec.Collector(envs, policy, in_workers=True, **options)


class Agent:
    total = 0

    def __init__(self, change, **state):
        self.change = change
        vars(self).update(state)

    def __call__(self, obs):
        self.change(self)
        return zeros(obs)


@dataclasses.dataclass(slots=True)
class Schedule:
    left: float = 1.0


class Dice(random.Random):
    pass


def count_in_a_global(_agent):
    global CALLS
    CALLS += 1


def count_in_a_closure():
    seen = 0

    def count(_agent):
        nonlocal seen
        seen += 1

    return count


def test_what_a_policy_changes_in_itself_is_refused_by_name(workers):
    nested = {"a": [types.SimpleNamespace(mean=np.zeros(3))]}
    policies = {
        r"policy\.calls": Agent(lambda x: setattr(x, "calls", 1)),
        r"policy\.by\['a'\]\[0\]\.mean": Agent(lambda x: x.by["a"][0].mean.fill(1), by=nested),
        r"policy\.plan\.left": Agent(lambda x: setattr(x.plan, "left", 0.5), plan=Schedule()),
        r"policy\.last": Agent(lambda x: x.last.append(0), last=collections.deque(maxlen=1)),
        r"policy\.seen": Agent(lambda x: x.seen.add(0), seen=set()),
        r"policy\.order": Agent(lambda x: next(x.order), order=iter(range(99))),
        r"policy\.dice.*": Agent(lambda x: x.dice.random(), dice=Dice()),
        r"policy\.now": Agent(lambda x: setattr(x, "now", x.b), a=(a := []), b=[], now=a),
        r"policy\.session": Lazy(lambda x: setattr(x, "session", np.random.default_rng(0))),
        r"Agent\.total": Agent(lambda x: setattr(Agent, "total", Agent.total + 1)),
        "CALLS": Agent(count_in_a_global),
        "seen": Agent(count_in_a_closure()),
    }
    with shmvec.AsyncVectorEnv(counters(2), num_workers=workers) as envs:
        for name, policy in policies.items():
            with pytest.raises(shmvec.ShmvecError, match=f"the policy changes {name}, which"):
                in_workers(envs, policy).collect(2)
    assert (Agent.total, CALLS) == (0, 0)


class Lazy(Agent):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "session"}


def test_what_loses_nothing_is_not_refused(workers):
    square = functools.cache(lambda x: x * x)
    policies = [
        Agent(lambda x: x.rng.random() + random.random(), rng=np.random.default_rng(0)),
        Agent(lambda x: vars(x).update(w=x.w.copy(), nan=float("nan")), w=np.ones(2), nan=np.nan),
        Agent(lambda x: x.log.debug("acting") or square(3), log=logging.getLogger("agent")),
        Agent(lambda x: x.space.sample(), space=spaces.Dict(a=spaces.Discrete(2))),
        Lazy(lambda x: setattr(x, "session", object())),
    ]
    with shmvec.AsyncVectorEnv(counters(2), num_workers=workers) as envs:
        for policy in policies:
            assert in_workers(envs, policy).collect(2).valid.all()


SCRIPT = """
    import dataclasses, enum, sys
    import numpy as np, shmvec
    from tests.support.envs import Counter

    class Phase(enum.Enum):
        DAY, NIGHT = 0, 1

    BONUS = 1

    @dataclasses.dataclass
    class Note:
        phase: Phase
        scale = 1

        def worth(self):
            return self.scale * BONUS

    class Told(Counter):
        def reset(self, **options):
            return super().reset(**options)[0], {"note": Note(Phase.DAY)}

        def step(self, action):
            Note.scale += 1000 * (self.name == 0)
            obs, _, *flags, _ = super().step(action)
            return obs, Note(Phase.DAY).worth(), *flags, {"note": Note(Phase.NIGHT)}

    def policy(batch):
        notes = batch.infos["note"]
        assert all(type(x) is Note and x == Note(x.phase) for x in notes)
        actions = [x.worth() + (x.phase is Phase.NIGHT) for x in notes]
        return shmvec.Decision(np.array(actions), {"note": list(notes)})

    if __name__ == "__main__":
        with shmvec.AsyncVectorEnv([Told], context=sys.argv[1], num_workers=1) as envs:
            collector = shmvec.Collector(envs, policy, policy_input="batch", in_workers=True)
            for BONUS, Note.scale in (2, 5), (3, 7):
                rollout = collector.collect(2)
                assert rollout.extras["note"][1, 0] == Note(Phase.NIGHT)
                print(*rollout.actions[:, 0], *rollout.rewards[:, 0].astype(int))
"""


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_the_scripts_classes_are_the_same_and_each_side_keeps_its_values(context):
    assert scripts.output_of(SCRIPT, context).split("\n") == ["10 11 1001 2001", "22 22 3001 4001"]


class Greedy:
    explores = False


class Curious(Greedy):
    explores = True

    def __call__(self, obs):
        return zeros(obs) + self.explores + Tallies.OFFSET


class Tallies(Counter):
    OFFSET = 0

    def step(self, action):
        Tallies.total = getattr(Tallies, "total", 0) + 1
        return super().step(action)


def test_an_attribute_that_is_gone_or_the_envs_own_is_not_the_policys(monkeypatch):
    with shmvec.AsyncVectorEnv([Tallies], num_workers=1) as envs:
        collector = in_workers(envs, Curious())
        assert collector.collect(2).actions.all()
        monkeypatch.setattr(Curious, "explores", False)
        assert not collector.collect(2).actions.any()
        monkeypatch.delattr(Curious, "explores")
        assert not collector.collect(2).actions.any() and envs.get_attr("total") == (6,)


def test_beside_a_librarys_envs_too_each_call_has_the_class_as_it_is(monkeypatch):
    with shmvec.make_vec("CartPole-v1", 2, 1) as envs:
        collector = in_workers(envs, Curious(), seed=0)
        rollout = collector.collect(30)
        monkeypatch.setattr(Curious, "explores", False)
        assert rollout.actions.all() and not collector.collect(2).actions.any()
        monkeypatch.undo()
        assert_same(fields(shmvec.Collector(envs, Curious(), seed=0).collect(30)), fields(rollout))


def bonus(_reward):
    return Tallies.OFFSET


def test_a_librarys_env_that_gets_the_users_code_keeps_its_classes(monkeypatch):
    wrap = functools.partial(gymnasium.wrappers.TransformReward, func=abs)
    with shmvec.make_vec("CartPole-v1", 1, 1, wrappers=[wrap]) as envs:
        collector = in_workers(envs, lambda obs: zeros(obs) + Tallies.OFFSET)
        assert collector.collect(2).rewards.all()
        envs.set_attr("func", bonus)
        monkeypatch.setattr(Tallies, "OFFSET", 1)
        rollout = collector.collect(2)
    assert rollout.actions.all() and not rollout.rewards.any()


WEIGHTS = np.zeros(0)


def weight():
    return WEIGHTS[0]


def test_earlier_weights_do_not_pile_up_in_a_worker(monkeypatch):
    monkeypatch.setitem(globals(), "WEIGHTS", np.ones(1 << 21, int))  # 16 MB
    with shmvec.AsyncVectorEnv([Counter], num_workers=1) as envs:
        collector = in_workers(envs, lambda obs: zeros(obs) + weight())
        collector.collect(1)
        worker = psutil.Process(int(envs.stats().pids[0]))
        before = worker.memory_info().rss
        assert all(collector.collect(1).actions.all() for _ in range(20))
        assert worker.memory_info().rss - before < 10 * WEIGHTS.nbytes


class Flaky(Counter):
    """Env 0 fails in each third step, and in its first reset after every other rebuild."""

    def reset(self, **options):
        if self.name == 0 and not self.episode and Path("armed").exists():
            Path("armed").unlink()
            raise ConnectionError("not up yet")
        return super().reset(**options)

    def step(self, action):
        if (self.name, self.steps) == (0, 2):
            Path("armed").touch()
            raise ZeroDivisionError("the simulator broke")
        return super().step(action)


def test_a_living_worker_keeps_its_run_across_rebuilds(workers, caplog):
    def policy(obs):
        with open("calls", "a") as file:
            file.write(".")
        return zeros(obs)

    caplog.set_level(logging.ERROR, "shmvec")
    factories = counters(2, Flaky, length=99)
    with shmvec.AsyncVectorEnv(factories, num_workers=workers, on_error="restart") as envs:
        rollout = in_workers(envs, policy).collect(30)
        assert envs.stats().restarts.tolist() == [20, 0]
    assert Path("calls").read_text() == "." * 30
    assert rollout.obs[..., 2].T.tolist() == [[0, 1, 2] * 10 + [0], [*range(31)]]
    assert rollout.valid.T.tolist() == [[True, True, False] * 10, [True] * 30]
    assert (rollout.final_obs[:, 2] == 2).all()


def test_a_worker_that_always_dies_before_the_end_is_given_up():
    def policy(obs):
        return np.where(obs[:, 2] == 2 + 2 * obs[:, 0], np.where(obs[:, 0], KILL, RAISE), 0)

    with shmvec.AsyncVectorEnv(counters(2, Faulty), num_workers=1, on_error="restart") as envs:
        with pytest.raises(shmvec.WorkerDiedError) as caught:
            in_workers(envs, policy).collect(9)
        assert "Ask for fewer steps" in str(caught.getrepr(style="native"))


def test_a_lost_workers_replacement_draws_other_noise():
    def policy(obs):
        draw = repr(np.random.random())
        if not Path("fatal").exists():
            Path("fatal").write_text(draw)
        return zeros(obs) + KILL * (draw == Path("fatal").read_text())

    with shmvec.AsyncVectorEnv([Faulty], num_workers=1, on_error="restart") as envs:
        collector = in_workers(envs, policy)
        rollout = collector.collect(2)
    assert rollout.valid.tolist() == [[False], [True]] and not rollout.actions.any()


def test_a_worker_that_dies_after_its_part_keeps_it_and_its_last_observation(tmp_path):
    gate = Gate(tmp_path)
    with shmvec.AsyncVectorEnv(counters(2, Faulty, gate=gate.path), **RESTART) as envs:
        collector = in_workers(envs, lambda obs: np.where(obs[:, 0] * obs[:, 2] == 2, GATE, 1))
        collector.send(3)
        with gate.hold():
            worker = psutil.Process(int(envs.stats().pids[0]))
            while envs.stats().steps[0] < 3 or worker.status() != psutil.STATUS_SLEEPING:
                pass
            worker.kill()
            worker.wait()
        rollout = collector.recv()
        obs, _, _, truncated, _ = envs.step([0, 0])
    assert rollout.valid.all() and truncated.tolist() == [True, False]
    assert obs[0].tolist() == rollout.obs[-1, 0].tolist() == [0, 1, 3, 1]


def test_restarts_need_no_large_file():
    code = """
    import resource, numpy as np, shmvec
    from tests.support.envs import Frames
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 26, 1 << 26))
    with shmvec.AsyncVectorEnv([Frames] * 2, num_workers=2, on_error="restart") as envs:
        collector = shmvec.Collector(envs, lambda obs: np.zeros(len(obs), int), in_workers=True)
        print(collector.collect(40).obs[-1].max())
    """
    assert scripts.output_of(code) == "40"


def test_other_calls_say_why_they_must_wait(workers):
    with shmvec.AsyncVectorEnv(counters(2), num_workers=workers) as pool:
        envs = wrappers.NormalizeReward(pool)
        with pytest.raises(TypeError, match="in_workers=True"):
            shmvec.Collector(envs, zeros).send(1)
        collector = in_workers(envs, zeros)
        with pytest.raises(shmvec.ShmvecError, match=r"needs a call to the collector's send\(\)"):
            collector.recv()
        collector.reset()
        state, step = collector.snapshot(), functools.partial(envs.step, [0, 0])
        collector.send(3)
        for call in [
            *(collector.reset, collector.snapshot, functools.partial(collector.restore, state)),
            *(functools.partial(x, 1) for x in (collector.send, collector.collect, envs.recv)),
            *(step, envs.reset, envs.snapshot, pool.step_wait, lambda: envs.get_attr("steps")),
            *(in_workers(envs, zeros).reset, lambda: shmvec.evaluate(envs, zeros, 1)),
        ]:
            with pytest.raises(shmvec.ShmvecError, match=r"workers are collecting.*recv\(\)"):
                call()
        assert (collector.recv().obs[..., 2].T == [0, 1, 2, 3]).all()
        assert (collector.collect(1).obs[..., 2].T == [3, 4]).all()


def test_a_dropped_collector_frees_its_pool_and_its_file():
    with shmvec.AsyncVectorEnv(counters(2, Frames), num_workers=2) as envs:
        envs.reset()
        before = psutil.Process().num_fds()
        collector = in_workers(envs, lambda obs: __import__("time").sleep(1) or zeros(obs))
        collector.send(1000)
        del collector
        gc.collect()
        assert not envs.reset()[0].any() and psutil.Process().num_fds() == before


def test_an_env_that_crashed_for_a_dropped_collector_is_rebuilt():
    with shmvec.AsyncVectorEnv([Faulty], num_workers=0, on_error="restart") as envs:
        in_workers(envs, lambda obs: [RAISE]).send(2)
        gc.collect()
        assert envs.reset()[0].tolist() == [[0, 1, 0, 0]] and envs.stats().restarts == [1]


def test_an_error_comes_from_recv_and_the_next_call_begins_anew():
    with shmvec.AsyncVectorEnv(counters(2, Faulty), num_workers=2) as envs:
        collector = in_workers(envs, lambda obs: np.where(obs[:, 0], RAISE, NAP))
        collector.send(100_000)
        with pytest.raises(ZeroDivisionError):
            collector.recv()
        collector.policy = zeros
        collector.send(2)
        assert (collector.recv().obs[..., 2].T == [0, 1, 2]).all()


def test_a_run_one_update_behind_repeats_and_resumes_to_the_bit():
    def train(saved=None):
        weights, states, rollouts = np.zeros(4), [], []

        def policy(obs):
            return (obs @ weights + np.random.normal(size=len(obs)) > 0).astype(int)

        with wrappers.NormalizeObservation(shmvec.make_vec("CartPole-v1", 4, 2)) as envs:
            collector = in_workers(envs, policy, seed=None if saved else 0)
            if saved:
                state, weights[:], rollout = pickle.loads(saved)
                collector.restore(state)
            else:
                rollout = collector.collect(16)
            for _ in range(2 if saved else 4):
                states.append(pickle.dumps((collector.snapshot(), weights, rollout)))
                collector.send(16)
                weights += rollout.obs.mean((0, 1))
                rollouts.append(fields(rollout := collector.recv()))
        return states, rollouts

    states, rollouts = train()
    assert_same(train()[1], rollouts)
    assert_same(train(states[2])[1], rollouts[2:])


def test_a_restore_that_cannot_be_exact_says_so():
    def make(count, **way):
        return shmvec.Collector(pools[count], zeros, **way)

    with (
        shmvec.AsyncVectorEnv(counters(2), num_workers=1) as one,
        shmvec.AsyncVectorEnv(counters(2), num_workers=2) as two,
    ):
        pools = {1: one, 2: two}
        (saver := make(2, in_workers=True)).collect(1)
        for collector, state, words in [
            (make(1, in_workers=True), saver.snapshot(), "in 2 workers, and now runs in 1 "),
            (make(2), saver.snapshot(), "and now runs in the caller"),
            (make(1, in_workers=True), two.snapshot(), "lacks the position of the workers' noise"),
            (make(1, memory=np.zeros(1)), two.snapshot(), "lacks the policy's memory"),
        ]:
            with pytest.warns(RuntimeWarning, match=words) as said:
                collector.restore(state)
            assert said[0].filename == __file__
        (saver := make(2)).collect(1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            make(1).restore(saver.snapshot())


@pytest.mark.parametrize("way", [{}, {"in_workers": True}], ids=str)
def test_a_snapshot_from_a_signal_handler_is_told_the_pattern(way):
    def save(*_):
        with pytest.raises(shmvec.ShmvecError, match=r"collect\(\) is under way.*set a flag"):
            collector.snapshot()
        Path("told").touch()

    def policy(obs):
        if not Path("told").exists():
            os.kill(caller, signal.SIGUSR1)
        while not Path("told").exists():
            pass
        return zeros(obs)

    caller, earlier = os.getpid(), signal.signal(signal.SIGUSR1, save)
    try:
        with shmvec.AsyncVectorEnv(counters(2), num_workers=1) as envs:
            collector = shmvec.Collector(envs, policy, **way)
            assert collector.collect(2).valid.all() and collector.snapshot()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
