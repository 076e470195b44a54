"""The scenario of a script's own classes: `script.py take FILE`, or `script.py resume FILE`.

It prints the results as JSON.
"""

import enum
import json
import sys
from functools import partial
from pathlib import Path

from tests.formats import envs, scenarios, stored

UNSET = object()
STRIDE = 4


class Mood(enum.Enum):
    CALM = 1
    WILD = 2


class Purse:
    coins = 0

    def earn(self):
        self.coins += STRIDE
        return self.coins


def doubled(value):
    return 2 * value + STRIDE


class Scripted(envs.Unknown):
    def __init__(self):
        super().__init__()
        self.mood, self.goal, self.purse = Mood.CALM, UNSET, Purse()
        self.shape, self.ahead = doubled, lambda: self.left + STRIDE

    def draw(self):
        self.mood = Mood.WILD if self.mood is Mood.CALM else Mood.CALM
        ties = (self.goal is UNSET) + (type(self.purse) is Purse)
        return (
            self.shape(super().draw()) + self.mood.value + self.purse.earn() + self.ahead() + ties
        )


if __name__ == "__main__":
    scenario, file = scenarios.Scenario(partial(scenarios.pool, Scripted)), Path(sys.argv[2])
    if sys.argv[1] == "take":
        state, results = scenarios.take(scenario)
        file.write_bytes(state)
    else:
        results = scenarios.resume(scenario, file.read_bytes())
    print(json.dumps(stored.plain(results)))
