"""A chat policy solves text tasks through a slow tool, 200 at once. It is killed, and resumes."""

import os
import signal
import subprocess
import sys
import tempfile
import time

import gymnasium

import shmvec

TASKS = [f"Add the prices of item{n} and item{n + 1}" for n in range(1000)]
TEXT = gymnasium.spaces.Text(100)


def look_up(item):
    time.sleep(0.05)  # as a web service would take
    if item == "item500":
        raise ConnectionError("the catalogue has lost this item")
    return int(item.removeprefix("item")) % 17


class Shop(gymnasium.Env):
    """The agent says "price ITEM" to use the tool, or "answer NUMBER" to finish."""

    observation_space = action_space = TEXT

    def reset(self, *, seed=None, options=None):
        task = options["sample"]
        self.solution = sum(int(word[4:]) % 17 for word in task.split() if word.startswith("item"))
        return task, {}

    def step(self, action):
        verb, argument = action.split()
        if verb == "price":
            return str(look_up(argument)), 0.0, False, False, {}
        return "bye", float(int(argument) == self.solution), True, False, {}


def reply(history):
    """Stands in for a language model. The history is the task, then each call and its result."""
    items = [word for word in history[0].split() if word.startswith("item")]
    prices = history[2::2]
    if len(prices) < len(items):
        return f"price {items[len(prices)]}"
    return f"answer {sum(map(int, prices))}"


def run(log, die_at=None):
    histories = {}  # by env

    def policy(batch):
        if die_at is not None and batch.infos["sample_index"].max() >= die_at:
            os.kill(os.getpid(), signal.SIGKILL)  # as a cluster's scheduler might
        replies = []
        for env_id, first, text in zip(batch.env_ids, batch.first, batch.obs, strict=True):
            history = histories[env_id] = [text] if first else [*histories[env_id], text]
            history.append(reply(history))
            replies.append(history[-1])
        return replies

    with shmvec.AsyncVectorEnv([Shop] * 200, threaded=True) as envs:
        return shmvec.evaluate(
            envs, policy, TASKS, policy_input="batch", max_steps=10, on_failure="record", log=log
        )


if len(sys.argv) > 1:
    run(sys.argv[1], die_at=600)

with tempfile.TemporaryDirectory() as folder:
    log = os.path.join(folder, "results.jsonl")
    subprocess.run([sys.executable, __file__, log], check=False)
    with open(log) as file:
        print(f"killed after {len(file.readlines()) - 1} results")
    results = run(log)  # only what is missing, or failed

solved = sum(result.episode_return for result in results)
failed = [result.index for result in results if result.error]
print(f"{solved:.0f} of {len(results)} solved; the tool failed on tasks {failed}")
