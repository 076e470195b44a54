"""Games that do all that PettingZoo allows, and what its own loops make of any game."""

import copy
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Table(AECEnv):
    """Anyone may move next. Agents end one by one, either way, and "d" joins late.

    Every step pays everyone, and so does a dead step. All observations are one array.
    """

    self_contained = True
    possible_agents = ("a", "b", "c", "d")
    metadata, render_mode, blind = {}, "ansi", 0.0
    SEEN = spaces.Box(-99, 99, (3,))

    def observation_space(self, agent):
        return self.SEEN

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "dice"):
            self.dice = np.random.default_rng(seed)
        self.agents, self.turn, self.seen = [], 0, np.zeros(3, np.float32)
        self.rewards, self._cumulative_rewards, self.infos = {}, {}, {}
        self.terminations, self.truncations = {}, {}
        for agent in "abc":
            self.seat(agent)
            self._cumulative_rewards[agent] = self.blind
        self.agent_selection = self.agents[self.dice.integers(3)]

    def seat(self, agent):
        self.agents.append(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0.0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = {"action_mask": np.int8([1, 1, 0]), "active": agent}

    def observe(self, agent):
        self.seen[:] = self.turn, ord(agent) - 97, len(self.agents)
        return self.seen

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
        else:
            self.turn += 1
            self._cumulative_rewards[mover] = 0.0
            if self.turn == 3:
                self.seat("d")
            for agent in self.agents:
                luck = self.dice.random()
                self.terminations[agent], self.truncations[agent] = luck < 0.1, 0.08 < luck < 0.2
            left = [x for x in self.agents if not (self.terminations[x] or self.truncations[x])]
            self.agent_selection = left[self.dice.integers(len(left))] if left else mover
            self._deads_step_first()
        self.rewards = {x: self.dice.integers(-8, 9) / 4 + int(action or 0) for x in self.agents}
        self._accumulate_rewards()

    def render(self):
        return f"turn {self.turn}"

    def state(self):
        return np.array([self.turn])


class Crowd(ParallelEnv):
    """Agents of three spaces end one by one, in any of three ways, and "c" joins late."""

    self_contained = True
    possible_agents = ("a", "b", "c")
    metadata, render_mode = {}, None

    def observation_space(self, agent):
        return spaces.Box(1 if agent == "b" else 0, 99, (ord(agent) - 96,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,)) if agent == "a" else spaces.Discrete(3)

    def seen(self, agents):
        return {x: np.full(ord(x) - 96, self.turn + 2, np.float32) for x in agents}

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "dice"):
            self.dice = np.random.default_rng(seed)
        self.agents, self.turn = ["a", "b"], 0
        return self.seen(self.agents), {"a": {}, "b": {"lives": 3}, "active": "theirs"}

    def step(self, actions):
        assert list(actions) == self.agents
        self.turn += 1
        luck = {x: self.dice.random() for x in actions}
        present = self.agents + ["c"] * (self.turn == 2)
        self.agents = [x for x in present if luck.get(x, 1) > 0.3]
        paid = {x: float(np.sum(action)) + self.turn for x, action in actions.items()}
        ends, cuts = (
            {x: y < 0.1 for x, y in luck.items()},
            {x: 0.1 < y < 0.2 for x, y in luck.items()},
        )
        return self.seen(present), paid, ends, cuts, {}


class Move(NamedTuple):
    t: int  # of the game's moves, over all its episodes
    agent: int
    obs: dict
    action: object
    reward: float
    next_obs: dict
    terminated: bool
    truncated: bool
    next_t: int


def moves_in(game, seed, actions):
    """Play these actions by `agent_iter`, and return each move that has come to its next turn."""
    moves, t = [], 0
    game.reset(seed=seed)
    while True:
        begun = {}
        for agent in game.agent_iter():
            obs, reward, terminated, truncated, _ = copy.deepcopy(game.last())
            at = game.possible_agents.index(agent)
            obs = (obs if isinstance(obs, dict) else {"observation": obs}) | {"agent": at}
            if agent in begun:
                moves.append(Move(*begun.pop(agent), reward, obs, terminated, truncated, t))
            if terminated or truncated:
                game.step(None)
            elif t == len(actions):
                return sorted(moves, key=lambda move: move.t)
            else:
                begun[agent] = t, at, obs, actions[t]
                game.step(actions[t])
                t += 1
        game.reset()


class Step(NamedTuple):
    obs: dict
    actions: dict  # of those in play
    rewards: dict
    next_obs: dict
    terminated: set
    truncated: set


def steps_in(game, seed, actions):
    """Play a parallel game with these actions, each of which is a dict for all agents."""
    obs, steps = game.reset(seed=seed)[0], []
    for everyones in actions:
        own = {agent: everyones[agent] for agent in game.agents}
        after, paid, ends, _, _ = game.step(own)
        ended = {agent for agent in own if ends[agent]}
        steps.append(Step(obs, own, paid, after, ended, set(own) - set(game.agents) - ended))
        obs = after if game.agents else game.reset()[0]
    return steps
