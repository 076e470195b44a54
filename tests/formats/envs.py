"""What the stored samples hold. They name these classes and their attributes, so rename nothing.

Values are small integers or halves, which every CPU computes alike.
"""

import asyncio
import dataclasses
import random
import threading
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

import shmvec
from shmvec.wrappers import BatchWrapper

CRASH = 9
PRICES = {"step": 3}


class Unknown(gymnasium.Env):
    """Its episodes last two to five steps. It does not say that it is self-contained."""

    observation_space = spaces.Box(-1e6, 1e6, (3,))
    action_space = spaces.Discrete(10)

    def __init__(self):
        self.bonus = self.level = self.left = self.place = self.episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = (options or {}).get("level", 0)
        self.place, self.left = self.draw(), 2 + self.draw() % 4
        self.episodes += 1
        return self.observe(), {"level": self.level}

    def step(self, action):
        if action == CRASH:
            raise OSError("the simulator crashed")
        self.left -= 1
        self.place += int(action) + self.draw()
        reward = self.place % 7 / 2 + self.bonus
        is_over, is_cut = self.left == 0, self.place % 3 == 0
        info = {"place": self.place} if self.place % 2 else {}
        return self.observe(), reward, is_over and not is_cut, is_over and is_cut, info

    def draw(self):
        return int(self.np_random.bit_generator.random_raw()) % 50

    def observe(self):
        return np.array([self.place, self.left + self.level, self.episodes], np.float32)


class Walk(Unknown):
    self_contained = True


class Nested(Unknown):
    self_contained = True
    observation_space = spaces.Dict(
        place=Unknown.observation_space,
        name=spaces.Text(9),
        pair=spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 1e6, (2,), np.float64)]),
    )

    def observe(self):
        pair = self.left, np.array([self.place / 2, self.episodes])
        return {"place": super().observe(), "name": f"at{self.place}", "pair": pair}


class GlobalDraws(Unknown):
    self_contained = True

    def __init__(self):
        super().__init__()
        self.bits, self.legacy = random.getrandbits, np.random.mtrand._rand

    def draw(self):
        return random.getrandbits(4) + np.random.randint(9) + self.bits(2) + self.legacy.randint(5)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Proxying(Unknown):
    """Draws from an inner env behind a proxy, and keeps a set."""

    def __init__(self):
        super().__init__()
        self.env, self.drawn = Forwarding(Walk()), set()
        self.env.reset(seed=0)

    def draw(self):
        self.drawn.add(self.env.draw())
        return self.env.draw() + len(self.drawn)


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int


class Holder(Unknown):
    """Holds what a plain pickle would lose, or refuse."""

    self_contained = True

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
        self.parts = {"lock": threading.Lock(), "again": threading.RLock(), "owner": self}
        self.grid = np.zeros((4, 6), np.int64)
        self.column, self.corner = self.grid[:, 1], self.grid[::-2, :2].T
        self.medium, self.large = np.zeros(20_000, np.int64), np.zeros(1 << 20, np.uint8)
        self.text, self.prices = b"ab" * 50_000, PRICES
        self.forwarding, self.slotted = Forwarding([]), Slotted(0)
        self.method = self.observe

    def draw(self):
        drawn = super().draw()
        with self.lock, self.parts["lock"], self.parts["again"], self.parts["again"]:
            self.column += drawn
            self.medium[drawn] += 1
            self.large[drawn * 1000] += 2
            self.forwarding.append(drawn)
            self.slotted.count += 1
        sums = sum(int(x.sum()) for x in (self.grid, self.corner, self.medium, self.large))
        ties = self.parts["owner"] is self and self.prices is PRICES and self.method == self.observe
        return sums + sum(self.forwarding.inner) + self.slotted.count + len(self.text) % 7 + ties


def counting(start):
    count = start

    def more(by=1):
        nonlocal count
        count += by * PRICES["step"]
        return count

    return more, lambda: count


class Closures(Unknown):
    """Holds functions and a class that no import can give."""

    self_contained = True

    def __init__(self):
        class Tally:
            total = 0

            def add(self, value):
                self.total += value
                return self.total

        super().__init__()
        self.more, self.count = counting(5)
        self.tally, self.ahead = Tally(), lambda: self.left + 1

    def draw(self):
        self.more()
        return self.tally.add(super().draw()) + self.count() + self.ahead()


class Hooked(Unknown):
    """Keeps some state where no pickle looks."""

    drifts: ClassVar = {}

    def draw(self):
        Hooked.drifts[id(self)] = Hooked.drifts.get(id(self), 0) + 1
        return super().draw() + Hooked.drifts[id(self)] + random.getrandbits(3)

    def save_state(self):
        numbers = np.array([self.level, self.left, self.place, self.episodes])
        return numbers, Hooked.drifts[id(self)], self.np_random.bit_generator.state

    def load_state(self, state):
        numbers, Hooked.drifts[id(self)], self.np_random.bit_generator.state = state
        self.level, self.left, self.place, self.episodes = numbers.tolist()


class Opaque(Unknown):
    """Its episode is a generator, which does not pickle."""

    def reset(self, *, seed=None, options=None):
        self.moves = (at * at for at in range(99))
        return super().reset(seed=seed, options=options)

    def draw(self):
        return super().draw() + next(self.moves) + random.getrandbits(3) + np.random.randint(5)


class Awaiting(Unknown):
    self_contained = True

    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


class Learning(Unknown):
    """Holds a torch module, and a view of its weights."""

    def __init__(self):
        import torch

        super().__init__()
        self.model = torch.nn.Linear(2, 2).requires_grad_(False)
        self.model.weight.fill_(1)
        self.model.bias.fill_(2)
        self.row, self.input = self.model.weight[1], torch.ones(2)

    def draw(self):
        self.row += super().draw()
        return int(self.model(self.input).sum())


class Duel:
    """A game in PettingZoo's parallel form, whose agents leave at different times."""

    self_contained = True
    possible_agents = ("left", "right")

    def __init__(self):
        self.walks, self.bonus = {agent: Walk() for agent in self.possible_agents}, 0

    def observation_space(self, agent):
        return Walk.observation_space

    def action_space(self, agent):
        return Walk.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = [None, None] if seed is None else [seed, seed + 50]
        results = {x: self.walks[x].reset(seed=s) for x, s in zip(self.agents, seeds, strict=True)}
        return tuple({agent: each[at] for agent, each in results.items()} for at in range(2))

    def step(self, actions):
        results = {x: self.walks[x].step(action + self.bonus) for x, action in actions.items()}
        self.agents = [agent for agent in actions if self.walks[agent].left]
        return tuple({agent: each[at] for agent, each in results.items()} for at in range(5))

    def state(self):
        return np.array([walk.place for walk in self.walks.values()])


class Race:
    """A game in PettingZoo's form of turns. Each move pays both, and so does the reset."""

    self_contained = True
    possible_agents = ("left", "right")
    agent_iter = None  # by which shmvec knows the form

    def __init__(self):
        self.walk = Walk()

    def observation_space(self, agent):
        return Walk.observation_space

    def action_space(self, agent):
        return Walk.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "left"
        self.seen, self.rewards = self.walk.reset(seed=seed)[0], {}
        self._cumulative_rewards = {"left": 0.0, "right": 0.5}

    def last(self):
        return (
            self.seen,
            self._cumulative_rewards[self.agent_selection],
            not self.walk.left,
            False,
            {},
        )

    def step(self, action):
        mover, self.rewards = self.agent_selection, {}
        self.agent_selection = other = "left" if mover == "right" else "right"
        if action is None:
            self.agents.remove(mover)
            return
        self.seen = self.walk.step(action)[0]
        self.rewards = {mover: 1.0 + action, other: -0.25}
        self._cumulative_rewards[mover] = self.rewards[mover]
        self._cumulative_rewards[other] += self.rewards[other]


class Summing(BatchWrapper):
    """Saved by its attributes, some of which are shmvec's public objects."""

    def __init__(self, envs):
        super().__init__(envs)
        self.total = np.zeros((envs.num_envs, 3), np.float32)
        self.last = self.kept = None

    def process_batch(self, batch):
        if self.last is not None:
            self.total += self.last.rewards[:, None]
        self.total[batch.env_ids] += batch.obs
        self.last = dataclasses.replace(batch, obs=self.total[batch.env_ids], infos={})
        return dataclasses.replace(self.last, infos=batch.infos)


class HookedSumming(Summing):
    def save_state(self):
        return self.total.tolist(), self.last.rewards.tolist()

    def load_state(self, state):
        self.total = np.array(state[0], np.float32)
        self.last = shmvec.Batch(None, None, np.array(state[1]), None, None, None, {})
