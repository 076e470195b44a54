"""Games with a row each, against PettingZoo's own loops."""

import dataclasses
import os
import pickle
import signal
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec.wrappers import (
    BatchWrapper,
    FiniteEpisodes,
    ModelRollout,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    RecordTransitions,
    Statistics,
)
from tests.adapters import require
from tests.support import scripts
from tests.support.compare import assert_same

require("pettingzoo"), require("mpe2"), require("rlcard")
from mpe2.simple import simple
from mpe2.simple_adversary import simple_adversary
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.rlcard_envs import leduc_holdem
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import conversions

from shmvec.adapters.pettingzoo import JointVectorEnv, ParallelVectorEnv, TurnVectorEnv
from tests.adapters.games import Crowd, Table, moves_in, steps_in

SEED, GAMES = 5, 3
MODES = ["NextStep", "SameStep", "Disabled"]
WAYS = {"lock-step": {}, "first-k": {"batch_size": 2}, "in-workers": {"in_workers": True}}
FLAGS = "active", "agent_terminated", "agent_truncated"


def table(**changes):
    return type("Changed", (Table,), {"self_contained": True, **changes})


def turns(factory=Table, games=GAMES, **options):
    return TurnVectorEnv([factory] * games, **options)


def legal(obs):
    """A move for each row. `Table` has its mask in the infos, and allows 0 and 1."""
    mask = obs.get("action_mask", np.ones((len(obs["agent"]), 2)))
    return (np.random.random(mask.shape) * mask).argmax(1)


def of_a_crowd(obs):
    size = len(obs["a"])
    pushes = np.random.uniform(-1, 1, (size, 2)).astype(np.float32)
    return {"a": pushes, "b": np.random.randint(3, size=size), "c": np.random.randint(3, size=size)}


def at(tree, *index):
    return {key: leaf[index] for key, leaf in tree.items()} if type(tree) is dict else tree[index]


def assert_close(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key in ours:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-6)


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


class Play:
    """Drives a `RecordTransitions` as a user would, and keeps each game's real actions."""

    def __init__(self, envs, policy=legal, first_k=False):
        self.envs, self.policy, self.first_k = envs, policy, first_k
        self.actions, self.taken = [[] for _ in range(envs.num_envs)], []
        self.obs, infos = envs.reset(seed=SEED)
        self.over = ~infos["active"].any(1)

    def steps(self, count):
        envs, everyone = self.envs, np.arange(self.envs.num_envs)
        for _ in range(count):
            actions = self.policy(self.obs)
            extras = {"t": np.array([len(each) for each in self.actions])}
            for game in everyone[~self.over]:
                self.actions[game].append(at(actions, game))
            if self.first_k:
                infos = self._by_first_k(actions, extras)
            else:
                self.obs, rewards, _, _, infos = envs.step(actions, extras)
                assert rewards.shape == infos["active"].shape
            self.over = ~infos["active"].any(1)
            if self.over.any() and envs.autoreset_mode.value == "Disabled":
                self.obs, infos = envs.reset(options={"reset_mask": self.over})
                self.over = ~infos["active"].any(1)
                assert not self.over.any()
            if np.random.random() < 0.2:
                self.taken.append(envs.take())
        return self

    def _by_first_k(self, actions, extras):
        active = np.zeros((self.envs.num_envs, len(self.envs.unwrapped.possible_agents)), bool)
        self.obs = {key: leaf.copy() for key, leaf in self.obs.items()}
        for ids in np.array_split(np.random.permutation(len(active)), 2):
            self.envs.send(at(actions, ids), ids, at(extras, ids))
        while len(self.envs.in_flight):
            batch = self.envs.recv(min(2, len(self.envs.in_flight)))
            active[batch.env_ids] = batch.infos["active"]
            for key, leaf in batch.obs.items():
                self.obs[key][batch.env_ids] = leaf
        return {"active": active}

    def transitions(self, game):
        """Return this game's, each as its batch and its row, by the time of the action."""
        self.taken.append(self.envs.take())
        found = [(x, row) for x in self.taken for row in np.flatnonzero(x.env_ids == game)]
        return sorted(found, key=lambda each: each[0].extras["t"][each[1]])

    def check(self, factory, view=lambda obs: obs):
        for game, actions in enumerate(self.actions):
            moves = moves_in(factory(), SEED + game, actions)
            assert any(move.terminated or move.truncated for move in moves)
            for move, (taken, row) in zip(moves, self.transitions(game), strict=True):
                assert (taken.extras["t"][row], taken.actions[row]) == (move.t, move.action)
                assert taken.rewards[row] == pytest.approx(move.reward, abs=1e-12)
                assert taken.terminated[row] == move.terminated
                assert taken.truncated[row] == move.truncated
                assert_close(at(taken.obs, row), view(move.obs))
                assert_close(at(taken.next_obs, row), view(move.next_obs))


# Games of turns.

TURN_GAMES = {
    "tic-tac-toe": tictactoe.env,
    "connect-four": connect_four.env,
    "leduc": leduc_holdem.env,
    "table": Table,
}


@pytest.mark.parametrize("name", TURN_GAMES)
@pytest.mark.parametrize("first_k", [False, True], ids=["lock-step", "first-k"])
def test_transitions_equal_agent_iters(name, first_k):
    for mode in MODES if name == "table" else MODES[first_k : first_k + 1]:
        with RecordTransitions(turns(TURN_GAMES[name], autoreset_mode=mode)) as envs:
            assert envs.take().rewards.shape == (0,)
            Play(envs, first_k=first_k).steps(60).check(TURN_GAMES[name])


def advantages_of(moves, values, gamma, lam):
    """By the time of each move. One whose next turn is not known has none."""
    found = {}
    for move in reversed(moves):
        if move.terminated:
            found[move.t] = move.reward - values[move.t]
        elif not move.truncated:
            error = move.reward + gamma * values[move.next_t] - values[move.t]
            found[move.t] = error + gamma * lam * found.get(move.next_t, 0)
    return [found.get(t, 0) for t in range(len(values) - 1)]


@pytest.mark.parametrize("name", TURN_GAMES)
@pytest.mark.parametrize("way", WAYS)
def test_a_rollout_equals_agent_iters(name, way):
    with turns(TURN_GAMES[name]) as envs:
        rollout = shmvec.Collector(envs, legal, seed=SEED, **WAYS[way]).collect(50)
    values = np.random.random((51, GAMES))
    advantages, _ = rollout.advantages(values, np.ones(len(rollout.episode_lengths)), 0.9, 0.8)
    assert rollout.valid.all()
    for game in range(GAMES):
        moves = moves_in(TURN_GAMES[name](), SEED + game, rollout.actions[:, game])
        for move in moves:
            assert_close(at(rollout.obs, move.t, game), move.obs)
            assert rollout.active[move.t, game].nonzero()[0].tolist() == [move.agent]
            between = slice(move.t, move.next_t), game, move.agent
            assert rollout.rewards[between].sum() == move.reward
            assert rollout.agent_terminated[between].sum() == move.terminated
            assert rollout.agent_truncated[between].sum() == move.truncated
        expected = advantages_of(moves, values[:, game], 0.9, 0.8)
        np.testing.assert_allclose(advantages[:, game], expected, atol=1e-12)


def keeps_old_rewards(self, action):
    """As many games do, it leaves `rewards` as they were unless there are new ones."""
    old = dict(self.rewards)
    Table.step(self, action)
    if self.turn % 2:
        for agent in self.agents:
            self._cumulative_rewards[agent] -= self.rewards[agent]
        self.rewards = {agent: old.get(agent, 0.0) for agent in self.agents}


def tells_only_last(self, action):
    Table.step(self, action)
    self._clear_rewards()


ODD_GAMES = {
    "blinds": table(blind=-0.5),
    "old rewards": table(step=keeps_old_rewards),
    "no rewards": table(step=tells_only_last),
    "converted": lambda: conversions.parallel_to_aec_wrapper(rps.parallel_env(max_cycles=3)),
}


@pytest.mark.parametrize("name", ODD_GAMES)
@pytest.mark.parametrize("mode", MODES[:2])
def test_rewards_are_what_last_says(name, mode):
    with RecordTransitions(turns(ODD_GAMES[name], autoreset_mode=mode, num_workers=0)) as envs:
        Play(envs).steps(60).check(ODD_GAMES[name])


def test_a_return_has_all_that_was_paid():
    game, totals = ODD_GAMES["blinds"](), np.zeros(4)
    game.reset(seed=SEED)
    for agent in game.agent_iter():
        _, reward, terminated, truncated, _ = game.last()
        totals[Table.possible_agents.index(agent)] += reward
        game.step(None if terminated or truncated else 1)
    with RecordEpisodeStatistics(turns(type(game), 2)) as envs:
        results = shmvec.evaluate(envs, lambda obs: np.ones_like(obs["agent"]), 2, seed=SEED)
        assert np.array_equal(results[0].episode_return, totals)
        assert totals.tolist() in envs.return_queue


def test_an_illegal_move_ends_the_game():
    with RecordTransitions(turns(tictactoe.env, num_workers=0)) as envs:
        Play(envs, lambda obs: np.random.randint(9, size=GAMES)).steps(30).check(tictactoe.env)


def test_rows_tell_of_each_agent():
    with turns(games=1, num_workers=0) as envs:
        obs, infos = envs.reset(seed=SEED)
        playing, ways = {0, 1, 2}, set()
        for _ in range(300):
            assert infos["action_mask"].tolist() == [[1, 1, 0]]
            assert infos["env_active"][0] == "abcd"[obs["agent"][0]]
            obs, _, (terminated,), (truncated,), infos = envs.step([0])
            active, ends, cuts = (set(infos[key][0].nonzero()[0]) for key in FLAGS)
            assert obs in envs.observation_space and not active & (ends | cuts)
            if terminated or truncated:
                assert not active and playing <= ends | cuts
                assert (terminated, truncated) == (cuts <= ends, bool(cuts))
                ways.add((terminated, truncated))
            else:
                assert active == {obs["agent"][0]}
            for agent in ends | cuts:
                assert infos["agent_final_info"][0][agent]["active"] == "abcd"[agent]
            playing = (playing | active) - ends - cuts
        assert len(ways) == 3


def test_a_dict_keeps_its_keys():
    space = spaces.Dict({"agent": spaces.Discrete(9), "text": spaces.Text(9)})
    game = table(SEEN=space, observe=lambda self, agent: {"agent": 7, "text": agent})
    with RecordTransitions(turns(game, 1, num_workers=0)) as envs:
        taken = Play(envs).steps(20).transitions(0)
        assert list(envs.single_observation_space) == ["env_agent", "text", "agent"]
        for each, row in taken:
            for obs in each.obs, each.next_obs:
                assert (obs["env_agent"][row], obs["text"][row]) == (7, "abcd"[obs["agent"][row]])


def test_an_agent_may_leave_with_no_dead_step():
    def step(self, action):
        self.rewards, self.agents = dict.fromkeys(self.agents, 1.0), []
        self.terminations["a"] = True
        self._accumulate_rewards()

    with turns(table(step=step), 1, num_workers=0) as envs:
        envs.reset(seed=SEED)
        _, rewards, terminated, truncated, infos = envs.step([0])
    assert (rewards.tolist(), terminated[0], truncated[0]) == ([[1, 1, 1, 0]], False, True)
    assert [infos[key][0].tolist() for key in FLAGS] == [[0] * 4, [1, 0, 0, 0], [0, 1, 1, 0]]


def test_the_last_view_of_one_who_vanishes_leaves_the_movers_alone():
    def step(self, action):
        self.agents, self.agent_selection = ["a", "b"], "a"

    with turns(table(step=step), 1, num_workers=0) as envs:
        envs.reset(seed=SEED)
        obs, *_, infos = envs.step([0])
    assert (obs["observation"][0, 1], infos["agent_final_obs"][0][2]["observation"][1]) == (0, 2)


def test_a_reward_may_be_an_array_of_one():
    def step(self, action):
        self.rewards = self._cumulative_rewards = {x: np.array([2.0]) for x in self.agents}

    with turns(table(step=step), 1, num_workers=0) as envs:
        envs.reset(seed=SEED)
        assert envs.step([0])[1].tolist() == [[2, 2, 2, 0]]


def dealt_out(self, seed=None, options=None):
    Table.reset(self, seed)
    self.terminations = dict.fromkeys(self.agents, True)


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({"_accumulate_rewards": lambda self: None}, "call _accumulate_rewards"),
        ({"_was_dead_step": lambda self, action: None}, "call _was_dead_step"),
        ({"reset": dealt_out}, "deal again"),
    ],
)
def test_a_game_that_breaks_the_rules_is_told_so(changes, cure):
    with (
        RecordTransitions(turns(table(**changes), num_workers=0)) as envs,
        pytest.raises(shmvec.ShmvecError, match=cure),
    ):
        Play(envs).steps(60)


@pytest.mark.parametrize("cls", [TurnVectorEnv, JointVectorEnv])
def test_an_async_game(cls):
    base = Table if cls is TurnVectorEnv else Crowd

    class Later(base):
        async def reset(self, seed=None, options=None):
            return super().reset(seed)

        async def step(self, action):
            return super().step(action)

    with cls([Later] * 2, threaded="loop") as envs, cls([base] * 2, num_workers=0) as plain:
        assert_same(envs.reset(seed=SEED), plain.reset(seed=SEED))
        for _ in range(30):
            actions = plain.action_space.sample()
            assert_same(envs.step(actions), plain.step(actions))


def test_calls_reach_the_game():
    def wrapped():
        game = conversions.OrderEnforcingWrapper(Table())
        game.note = "old"
        return game

    with turns(wrapped, 2) as envs:
        envs.set_attr("blind", [1.0, 2.0])
        envs.set_attr("note", "new")
        envs.reset_async(seed=SEED)
        envs.reset_wait()
        envs.step_async([0, 0])
        assert envs.step_wait()[4]["paid_at_reset"].max(1).tolist() == [1, 2]
        assert envs.get_attr("note") == ("new", "new")
        assert envs.call("action_space", "a") == (spaces.Discrete(3),) * 2
        assert (envs.render(), envs.state().tolist()) == (("turn 1",) * 2, [[1], [1]])
        assert (envs.possible_agents, envs.env_fns) == (list("abcd"), [wrapped] * 2)
        envs.send_reset([1])
        assert envs.recv().rewards.tolist() == [[0] * 4]


# Wrappers between the games and their transitions.


@pytest.mark.parametrize("mode", MODES[:2])
def test_last_observations_are_normalised_too(mode):
    normalized = NormalizeObservation(turns(autoreset_mode=mode, num_workers=0))
    with RecordTransitions(normalized) as envs:
        Play(envs).steps(10)
        envs.take()
        normalized.frozen = True
        Play(envs).steps(60).check(Table, normalized.normalize)


def test_a_moves_reward_is_the_sum_of_the_changed_ones():
    def doubled(games):
        return RecordTransitions(gymnasium.wrappers.vector.TransformReward(games, lambda x: 2 * x))

    def last(self):
        obs, reward, *rest = Table.last(self)
        return obs, 2 * reward, *rest

    with doubled(turns(num_workers=0)) as envs:
        Play(envs).steps(40).check(table(last=last))
    with (
        doubled(turns(ODD_GAMES["blinds"], num_workers=0)) as envs,
        pytest.raises(shmvec.ShmvecError, match="pays at its reset"),
    ):
        Play(envs).steps(1)


def test_a_wrapper_that_may_change_observations_is_refused():
    class Mine(BatchWrapper):
        def process_batch(self, batch):
            return dataclasses.replace(batch, obs=batch.obs | {"observation": 0})

    theirs = partial(gymnasium.wrappers.vector.TransformObservation, func=dict)
    with turns(num_workers=0) as games:
        for wrapper, name in (Mine, "Mine"), (theirs, "TransformObservation"):
            with pytest.raises(TypeError, match=f"{name} may change.*beneath it"):
                RecordTransitions(NormalizeReward(wrapper(games)))


def test_masks_and_the_mover_are_not_normalised():
    space = spaces.Dict({"action_mask": spaces.Box(0, 1, (2,)), "observation": Table.SEEN})

    def observe(self, agent):
        return {"action_mask": np.float32([0, 1]), "observation": Table.observe(self, agent)}

    with turns(table(SEEN=space, observe=observe), num_workers=0) as games:
        obs, infos = NormalizeObservation(games).reset(seed=SEED)
        assert obs["action_mask"].tolist() == [[0, 1]] * GAMES
        assert obs["agent"].tolist() == infos["active"].argmax(1).tolist()
        for key in "agent", "action_mask":
            with pytest.raises(ValueError, match="lose its meaning"):
                NormalizeObservation(games, keys=[key])


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("cls", [TurnVectorEnv, JointVectorEnv])
def test_transitions_of_a_dataset(cls, mode):
    game, policy = (Table, legal) if cls is TurnVectorEnv else (Crowd, of_a_crowd)
    finite = FiniteEpisodes(
        cls([game] * 2, autoreset_mode=mode, num_workers=0), [{}] * 5, max_steps=4
    )
    with RecordTransitions(finite) as envs:
        obs, _ = envs.reset(seed=SEED)
        for _ in range(30):
            obs = envs.step(policy(obs))[0] if not finite.exhausted else obs
        taken = envs.take()
    assert finite.exhausted and taken.truncated.any()
    if cls is TurnVectorEnv:
        assert np.array_equal(taken.obs["agent"], taken.next_obs["agent"])
        assert (taken.obs["observation"][:, 0] < taken.next_obs["observation"][:, 0]).all()
    else:
        assert len(taken) == sum(each.length for each in finite.results)


# Faults and snapshots.


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_fault_drops_open_moves(mode):
    games = turns(tictactoe.env, 2, autoreset_mode=mode, on_error="restart", num_workers=2)
    with RecordTransitions(games) as envs:
        envs.reset(seed=SEED)
        envs.step([0, 0])
        os.kill(envs.stats().pids[0], signal.SIGKILL)
        obs, rewards, _, truncated, infos = envs.step([1, 1])
        last = infos.get("final_info", infos)
        assert truncated.tolist() == [True, False] and rewards.shape == (2, 2)
        assert last["agent_truncated"].tolist() == [[True, True], [False, False]]
        assert infos["active"].any(1).tolist() == [mode == "SameStep", True]
        assert all(infos[f"_{key}"].all() for key in FLAGS)
        assert envs.take().env_ids.tolist() == [1]
        for _ in range(4):
            obs = envs.step(legal(obs))[0]
        taken = envs.take()
    marks = [obs["observation"].sum((1, 2, 3)) for obs in (taken.obs, taken.next_obs)]
    assert 0 in taken.env_ids and (marks[1] - marks[0] == 2)[~taken.terminated].all()


def recorded(name):
    cls, game = (JointVectorEnv, Crowd) if name == "crowd" else (TurnVectorEnv, TURN_GAMES[name])
    return RecordTransitions(cls([game] * GAMES, autoreset_mode="SameStep"))


def future_of(envs, obs):
    np.random.seed(1)
    for _ in range(20):
        obs = envs.step((legal if "agent" in obs else of_a_crowd)(obs), {"t": [0] * GAMES})[0]
    return vars(envs.take())


def test_a_snapshot_goes_on_in_a_new_process(tmp_path):
    states, futures = {}, {}
    for name in "table", "leduc", "tic-tac-toe", "crowd":
        with recorded(name) as envs:
            play = Play(envs, of_a_crowd if name == "crowd" else legal).steps(8)
            states[name], futures[name] = envs.snapshot(), future_of(envs, play.obs)
    (file := tmp_path / "states").write_bytes(pickle.dumps((states, futures)))
    code = f"""if True:
        from tests.adapters.test_games import *
        states, futures = pickle.load(open({str(file)!r}, "rb"))
        for name, state in states.items():
            with recorded(name) as envs:
                assert_same(future_of(envs, envs.restore(state)[0]), futures[name])"""
    done = scripts.python("-c", code)
    assert done.returncode == 0, done.stderr


def test_repeated_rows_still_tell_who_is_active():
    with JointVectorEnv([Crowd] * 2, autoreset_mode="Disabled", num_workers=0) as envs:
        obs, _ = envs.reset(seed=SEED)
        before = envs.step(of_a_crowd(obs))[4]["active"]
        infos = envs.reset(options={"reset_mask": np.array([True, False])})[1]
        for each in infos, envs.restore(envs.snapshot())[1]:
            assert each["active"].tolist() == [[True, True, False], before[1].tolist()]


# Games whose agents move at once.


def by_agent(flags):
    return {agent for agent, flag in zip(Crowd.possible_agents, flags, strict=True) if flag}


def assert_is_step(step, obs, rewards, flags):
    """`flags` are the three, by agent."""
    assert list(map(by_agent, flags)) == [set(step.actions), step.terminated, step.truncated]
    assert rewards.tolist() == [step.rewards.get(agent, 0) for agent in Crowd.possible_agents]
    assert_close({agent: obs[agent] for agent in step.actions}, at_keys(step.obs, step.actions))


def at_keys(values, keys):
    return {key: values[key] for key in keys}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("first_k", [False, True], ids=["lock-step", "first-k"])
def test_joint_transitions_equal_a_plain_games(mode, first_k):
    games = JointVectorEnv([Crowd] * GAMES, autoreset_mode=mode, num_workers=2 * first_k)
    with RecordTransitions(games) as envs:
        assert envs.take().extras["active"].shape == envs.take().rewards.shape == (0, 3)
        play = Play(envs, of_a_crowd, first_k).steps(40)
        for game, actions in enumerate(play.actions):
            steps = steps_in(Crowd(), SEED + game, actions)
            for step, (taken, row) in zip(steps, play.transitions(game), strict=True):
                flags = [taken.extras[key][row] for key in FLAGS]
                assert_is_step(step, at(taken.obs, row), taken.rewards[row], flags)
                blanks = {"a": [0], "b": [1, 1], "c": [0, 0, 0]}
                assert_close(at(taken.next_obs, row), blanks | step.next_obs)
                is_over = step.next_obs.keys() == step.terminated | step.truncated
                assert taken.terminated[row] == (is_over and not step.truncated)
                assert taken.truncated[row] == (is_over and bool(step.truncated))


@pytest.mark.parametrize("way", WAYS)
def test_a_joint_rollout_equals_a_plain_games(way):
    with JointVectorEnv([Crowd] * GAMES) as envs:
        rollout = shmvec.Collector(envs, of_a_crowd, seed=SEED, **WAYS[way]).collect(40)

    def value(obs):
        return np.sin(obs.sum(-1, float))

    both = rollout.obs, rollout.final_obs
    values = [np.stack([value(obs[agent]) for agent in "abc"], -1) for obs in both]
    advantages, _ = rollout.advantages(*values, 0.9, 0.8)
    for game in range(GAMES):
        steps = steps_in(Crowd(), SEED + game, [at(rollout.actions, t, game) for t in range(40)])
        later = {}
        for t, step in reversed(list(enumerate(steps))):
            flags = [getattr(rollout, key)[t, game] for key in FLAGS]
            assert_is_step(step, at(rollout.obs, t, game), rollout.rewards[t, game], flags)
            own = {}
            for agent in step.actions:
                ahead = 0 if agent in step.terminated else value(step.next_obs[agent])
                own[agent] = step.rewards[agent] + 0.9 * ahead - value(step.obs[agent])
                if agent not in step.terminated | step.truncated:
                    own[agent] += 0.9 * 0.8 * later.get(agent, 0)
            later = own
            np.testing.assert_allclose(advantages[t, game], [own.get(x, 0) for x in "abc"])


@pytest.mark.parametrize("way", ["lock-step", "in-workers"])
def test_a_game_of_one_agent_keeps_its_axis(way):
    def policy(obs):
        return {"agent_0": np.ones(len(obs["agent_0"]), int)}

    with JointVectorEnv([simple.parallel_env] * 2) as envs:
        rollout = shmvec.Collector(envs, policy, seed=SEED, **WAYS[way]).collect(5)
    steps = steps_in(simple.parallel_env(), SEED, [{"agent_0": 1}] * 5)
    assert rollout.rewards[:, 0].tolist() == [[step.rewards["agent_0"]] for step in steps]


@pytest.mark.parametrize("way", WAYS)
def test_a_rollout_goes_on_after_a_crash_and_from_a_snapshot(way, tmp_path):
    def step(self, action):
        if self.turn == 2 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            raise RuntimeError("once")
        Table.step(self, action)

    def first_legal(obs):
        return obs["agent"] % 2

    with NormalizeReward(turns(table(step=step), on_error="restart")) as envs:
        collector = shmvec.Collector(envs, first_legal, seed=SEED, **WAYS[way])
        rollout = collector.collect(12)
        assert not rollout.valid.all() and (rollout.active.sum(2) == 1).all()
        advantages, _ = rollout.advantages(
            np.ones((13, GAMES)), np.ones(len(rollout.episode_lengths))
        )
        assert advantages.any() and not advantages[~rollout.valid].any()
        state, future = collector.snapshot(), collector.collect(12)
        collector.restore(state)
        assert_same(vars(collector.collect(12)), vars(future))


def test_joint_infos_are_by_agent():
    with JointVectorEnv([Crowd], num_workers=0) as games:
        obs, infos = games.reset(seed=SEED)
        assert (infos["b"]["lives"].tolist(), infos["env_active"].tolist()) == ([3], ["theirs"])
        assert obs in games.observation_space
        with pytest.raises(ValueError, match="is taken"):
            RecordTransitions(games).step(of_a_crowd(obs), {"active": infos["active"]})


@pytest.mark.parametrize("way", ["by hand", "first-k", "in-workers"])
def test_the_normaliser_leaves_out_agents_that_are_away(way, tmp_path):
    with NormalizeObservation(JointVectorEnv([Crowd] * GAMES, autoreset_mode="SameStep")) as envs:
        if way == "by hand":
            obs, _ = envs.reset(seed=SEED)
            for _ in range(30):
                obs = envs.step(of_a_crowd(obs))[0]
        else:
            shmvec.Collector(envs, of_a_crowd, seed=SEED, **WAYS[way]).collect(30)
        envs.save(tmp_path / "statistics")
    assert_same(Statistics.load(tmp_path / "statistics").var, envs.statistics.var)
    assert envs.statistics.mean["c"].min() > 4  # it joins with a 4, and its blank is 0


# What cannot work.


def converted():
    return conversions.turn_based_aec_to_parallel(tictactoe.env())


@pytest.mark.parametrize(
    ("cls", "factory", "cure"),
    [
        (ParallelVectorEnv, converted, "no moves.*TurnVectorEnv"),
        (JointVectorEnv, converted, "no moves.*TurnVectorEnv"),
        (ParallelVectorEnv, tictactoe.env, "Use TurnVectorEnv"),
        (JointVectorEnv, tictactoe.env, "Use TurnVectorEnv"),
        (TurnVectorEnv, Crowd, "Use JointVectorEnv"),
        (TurnVectorEnv, simple_adversary.env, "adversary_0.*pad_observations"),
        (TurnVectorEnv, partial(gymnasium.make, "CartPole-v1"), "AECEnv"),
        (shmvec.AsyncVectorEnv, tictactoe.env, "TurnVectorEnv"),
    ],
)
def test_the_wrong_class_names_the_right_one(cls, factory, cure):
    with pytest.raises((TypeError, ValueError), match=cure):
        cls([factory], num_workers=0)


@pytest.mark.parametrize(("cls", "game"), [(TurnVectorEnv, Table), (JointVectorEnv, Crowd)])
def test_a_model_cannot_play_a_game(cls, game):
    with cls([game], num_workers=0) as envs, pytest.raises(TypeError, match="who is in play"):
        ModelRollout(envs, lambda obs, actions: (obs, 0.0), horizon=2)


def test_check_plays_in_turns():
    class Leaky(Table):
        games = 0

        def reset(self, seed=None, options=None):
            super().reset(seed)
            self.turn = Leaky.games = Leaky.games + 1

    good, bad = shmvec.check(tictactoe.env, 30), shmvec.check(Leaky, 20)
    assert (good.repeats, good.shares, good.restores) == (True, True, True)
    assert "raised" not in str(good) and "nothing to add" in str(good)
    assert (bad.repeats, bad.shares) == (True, False)


@pytest.mark.slow
def test_self_play_beats_chance():
    require("torch")
    result = scripts.python(scripts.ROOT / "examples/self_play.py")
    assert (result.returncode, result.stderr) == (0, "")
    assert float(result.stdout.split()[-1]) > 0.75  # chance itself wins 0.44
