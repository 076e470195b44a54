"""A collector's policy in `evaluate`, chunks and seeds, against a plain loop over one env."""

import asyncio
import collections
import dataclasses
import gc
import json
import os
import time
import weakref
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec import Decision
from shmvec.wrappers import FiniteEpisodes, NormalizeObservation, NormalizeReward
from tests.features.test_finite import MODES, pool, turns, zeros
from tests.support.envs import KILL, RAISE, Counter, misbehave

State = collections.namedtuple("State", "calls total")
FRESH = State(np.int64(0), {"obs": np.ones(2)})


class Arm(gymnasium.Env):
    """Its seed decides its start and its length. A sample is None, or a fault and its step."""

    self_contained = True
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Dict(
        move=spaces.Box(-np.inf, np.inf, (2,), np.float64),
        tool=spaces.Tuple([spaces.Discrete(99), spaces.Text(9)]),
    )

    def __init__(self, nap=0.0):
        self.nap = nap

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.length = self.np_random.normal(size=2), self.np_random.integers(1, 30)
        self.steps, self.fault, self.name = 0, (options or {}).get("sample"), f"struck-{seed}"
        self.strike()
        return self.at, {}

    def strike(self):
        if self.fault and self.fault[1] == self.steps and not os.path.exists(self.name):
            if self.fault[0] == KILL:  # only once
                Path(self.name).touch()
            misbehave(self.fault[0])

    def step(self, action):
        if self.nap:
            time.sleep(self.nap)
        self.at, self.steps = self.at / 2 + action["move"], self.steps + 1
        self.strike()
        number, text = action["tool"]
        return self.at, self.at[0] + number + len(text), self.steps == self.length, False, {}


def recurrent(obs, memory, chunk=None):
    ahead = np.arange(chunk or 1)
    move = np.sin(obs + memory.total["obs"])[:, None] + ahead[:, None]
    numbers = memory.calls[:, None] + ahead
    texts = [["x" * (number % 5) for number in row] for row in numbers]
    if chunk is None:
        move, numbers, texts = move[:, 0], numbers[:, 0], [row[0] for row in texts]
    extras = {"seen": State(memory.calls, obs), "word": [f"call {x}" for x in memory.calls]}
    after = State(memory.calls + 1, {"obs": memory.total["obs"] + obs})
    return Decision({"move": move, "tool": (numbers, texts)}, extras, after)


def awaited(policy):
    async def ask(*arguments):
        await asyncio.sleep(0)
        return policy(*arguments)

    return ask


def by_hand(seed, chunk, max_steps=None):
    """Return each step's reward, move, and the count and the observation of its call."""
    env, steps = Arm(), []
    obs, memory = env.reset(seed=seed)[0], State(np.zeros(1, int), {"obs": np.ones((1, 2))})
    while True:
        answer, call = recurrent(obs[None], memory, chunk or 1), (memory.calls[0], obs)
        memory, (numbers, texts) = answer.memory, answer.actions["tool"]
        for move, *tool in zip(answer.actions["move"][0], numbers[0], texts[0], strict=True):
            obs, reward, is_over, *_ = env.step({"move": move, "tool": tool})
            steps.append((reward, move, *call))
            if is_over or len(steps) == max_steps:
                return [np.array(column) for column in zip(*steps, strict=True)]


def check(result, chunk, max_steps=None):
    rewards, moves, calls, seen = by_hand(result.seed, chunk, max_steps)
    steps, extras = result.steps, result.steps.extras
    assert result.length == len(rewards) and result.episode_return == pytest.approx(sum(rewards))
    assert steps.actions["move"] == pytest.approx(moves) and steps.rewards == pytest.approx(rewards)
    assert extras["seen"].calls.tolist() == calls.tolist()
    assert extras["seen"].total == pytest.approx(seen)
    assert extras["word"].tolist() == [f"call {x}" for x in calls]
    assert set(steps.env_ids) == {result.env_id}


def in_a_loop(*arguments, **options):
    return asyncio.run(shmvec.evaluate_async(*arguments, **options))


WAYS = {
    "plain": shmvec.evaluate,
    "async": lambda envs, policy, *x, **y: shmvec.evaluate(envs, awaited(policy), *x, **y),
    "async unawares": lambda envs, policy, *x, **y: in_a_loop(
        envs, lambda *given: awaited(policy)(*given), *x, **y
    ),
    "plain in a loop": in_a_loop,
}


@pytest.mark.parametrize("chunk", [None, 1, 4])
@pytest.mark.parametrize(("way", "mode"), list(zip(WAYS, MODES * 2, strict=False)))
def test_results_are_those_of_a_plain_loop(way, mode, chunk):
    options = {"memory": FRESH, "chunk": chunk, "keep_steps": True, "max_steps": 18, "repeats": 2}
    with shmvec.AsyncVectorEnv([Arm] * 3, autoreset_mode=mode) as envs:
        results = WAYS[way](envs, partial(recurrent, chunk=chunk), 5, seed=7, **options)
    assert [each.seed for each in results[::2]] == [7, 8, 9, 10, 11]
    assert {each.truncated for each in results} == {True, False}
    for each in results:
        check(each, chunk, 18)


@pytest.mark.parametrize(("way", "chunk"), [("plain", None), ("plain", 4), ("async", 4)])
def test_a_retry_starts_afresh_and_a_failure_keeps_its_steps(way, chunk):
    dataset = [(KILL, 6), None, (RAISE, 7), None, (KILL, 0), (RAISE, 0), None]
    options = {"memory": FRESH, "chunk": chunk, "keep_steps": True, "on_failure": "record"}
    with shmvec.AsyncVectorEnv([Arm] * 3, num_workers=2, on_error="restart") as envs:
        results = WAYS[way](envs, partial(recurrent, chunk=chunk), dataset, seed=0, **options)
    assert [(x.seed, x.length, len(x.steps)) for x in results if x.error] == [(2, 6, 6), (5, 0, 0)]
    assert results[0].attempts > 1 and {each.env_id for each in results} <= {0, 1, 2}
    assert results[2].steps.extras["seen"].calls.tolist() == by_hand(2, chunk)[2][:6].tolist()
    for each in results:
        if not each.error:
            check(each, chunk)


def test_one_policy_serves_a_collector_and_an_evaluation():
    def policy(batch, memory):
        assert (memory.calls == 0).tolist() == batch.first.tolist()
        return recurrent(batch.obs, memory)

    options = {"memory": FRESH, "policy_input": "batch", "seed": 3}
    with NormalizeReward(NormalizeObservation(shmvec.AsyncVectorEnv([Arm] * 2))) as envs:
        shmvec.Collector(envs, policy, **options).collect(20)
        results = shmvec.evaluate(envs, policy, 2, keep_steps=True, **options)
        rollout = shmvec.Collector(envs, policy, **options).collect(30)
    for env_id, each in enumerate(results):
        own = slice(each.length), env_id
        assert each.steps.actions["tool"][0].tolist() == rollout.actions["tool"][0][own].tolist()
        assert each.steps.extras["seen"].total.tolist() == each.steps.obs.tolist()


def test_extras_that_change_their_kind_keep_their_values():
    said = iter([1, 2.5, "three", None, 5])
    with shmvec.AsyncVectorEnv([Counter], num_workers=0) as envs:
        (result,) = shmvec.evaluate(
            envs, lambda _: Decision([0], {"said": [next(said)]}), 1, keep_steps=True
        )
    assert result.steps.extras["said"].tolist() == [1, 2.5, "three", None, 5]


@pytest.mark.parametrize("way", ["plain", "plain in a loop"])
def test_a_batch_of_chunks_has_every_env_that_has_an_episode(way):
    def policy(batch, memory):
        assert len(batch.env_ids) == min(4, 12 - len(finished))
        return recurrent(batch.obs, memory, 4)

    finished, options = [], {"memory": FRESH, "chunk": 4, "policy_input": "batch"}
    with shmvec.AsyncVectorEnv(
        [partial(Arm, nap) for nap in (0, 0, 0.001, 0.01)], num_workers=4
    ) as envs:
        WAYS[way](envs, policy, 12, on_result=finished.append, **options)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["plain", "plain in a loop"])
def test_a_very_slow_reset_holds_up_no_batch(way):
    class Building(Counter):
        def reset(self, *, seed=None, options=None):
            while seed == 1 and not os.path.exists("built"):
                time.sleep(0.01)
            return super().reset(seed=seed)

    def on_result(result):
        if result.index == 5:
            Path("built").touch()

    with shmvec.AsyncVectorEnv([Building] * 2, num_workers=2) as envs:
        results = WAYS[way](envs, lambda x: [[1, 2]] * len(x), 6, chunk=2, on_result=on_result)
    assert [each.episode_return for each in results] == [7] * 6


def chunks_with(**changes):
    move, tool = np.zeros((1, 2, 2)), ([[0, 0]], [["a", "b"]])
    return {"move": move, "tool": tool} | changes


@pytest.mark.parametrize(
    ("answer", "options", "complaint"),
    [
        (chunks_with(move=np.zeros((1, 2))), {}, r"\['move'\] .* \(1, 2, 2\), not \(1, 2\)"),
        (chunks_with(move=np.zeros((1, 3, 2))), {}, r"chunk=2 .* not \(1, 3, 2\)"),
        (chunks_with(move=np.zeros((2, 1, 2))), {}, r"not \(2, 1, 2\)"),
        (chunks_with(move=[[[0, 0], [0]]]), {}, "uneven"),
        (chunks_with(tool=([[0, 0]], ["ab"])), {}, r"\['tool'\]\[1\] .* \(1, 2\), not \(1,\)"),
        (None, {}, "has no key 'move'"),
        (chunks_with(), {"chunk": 0}, "chunk must be an integer"),
        (chunks_with(), {"memory": "text"}, "memory must be an array"),
        (chunks_with(), {"memory": 0}, "if, and only if"),
        (Decision(chunks_with(), memory=[0]), {}, "if, and only if"),
        (Decision(chunks_with(), memory={"h": np.zeros(1)}), {"memory": 0}, "not nested like"),
        (Decision(chunks_with(), memory=np.zeros(2)), {"memory": 0}, "memory must have a row"),
        (Decision(chunks_with(), memory=np.zeros((1, 3))), {"memory": 0}, "memory has the shape"),
        (Decision(chunks_with(), {"x": np.zeros(2)}), {}, "extras must have a row"),
    ],
)
def test_a_wrong_answer_is_refused(answer, options, complaint):
    options = {"chunk": 2, "keep_steps": True} | options
    with (
        shmvec.AsyncVectorEnv([Arm], num_workers=0) as envs,
        pytest.raises((TypeError, ValueError), match=complaint),
    ):
        shmvec.evaluate(envs, lambda *_: answer, 1, **options)


def test_only_its_result_holds_an_episodes_steps():
    def on_result(result):
        gc.collect()
        assert not any(each() for each in watched)
        watched.extend(map(weakref.ref, (result.steps.obs, result.steps.extras["obs"])))
        object.__setattr__(result, "steps", None)

    watched = []
    with shmvec.AsyncVectorEnv([Counter], num_workers=0) as envs:
        policy = lambda obs: Decision(zeros(obs), {"obs": obs})  # noqa: E731
        shmvec.evaluate(envs, policy, 3, keep_steps=True, on_result=on_result)
    assert len(watched) == 6


@pytest.mark.parametrize(
    ("seed", "own", "expected"),
    [(10, {}, 10), (10, {"seed": np.int64(4)}, 4), (None, {}, None), (10, {"seed": None}, None)],
)
def test_a_result_has_the_seed_that_its_env_got_and_a_state_keeps_it(seed, own, expected):
    def to_reset(sample):
        return {"options": {"sample": sample}} | own

    with FiniteEpisodes(pool(num_workers=0), range(4), to_reset=to_reset, repeats=2) as envs:
        collections.deque(turns(envs, 2, seed))
        results, started = envs.results, envs.unwrapped.get_attr("started")
        state = json.loads(json.dumps(envs.state_dict()))
        envs.load_state_dict(state)
        assert list(map(dataclasses.astuple, envs.results)) == list(
            map(dataclasses.astuple, results)
        )
    assert [each.seed for each in results] == [each.info["seed"] for each in results]
    assert results[0].seed == expected
    for env_id, samples in enumerate(started):
        assert [each.index for each in results if each.env_id == env_id] == samples


def test_a_state_of_format_version_2_resumes():
    state = json.loads((Path(__file__).parents[1] / "formats/samples/finite-v2.json").read_text())
    with FiniteEpisodes(pool(1, num_workers=0), [5, 6, 7]) as envs:
        envs.load_state_dict(state)
        collections.deque(turns(envs, None, None))
        assert [(each.seed, each.env_id) for each in envs.results] == [(100, 0), (101, 2), (102, 0)]
