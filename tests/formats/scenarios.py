"""How each sample came about, and what is asked of it afterwards, through the public API alone.

Stored futures depend on these, so add scenarios and change none.
"""

import contextlib
import copy
import dataclasses
import os
import random
import signal
from collections.abc import Callable
from functools import partial

import gymnasium
import numpy as np

import shmvec
from shmvec import wrappers
from shmvec.adapters.pettingzoo import JointVectorEnv, ParallelVectorEnv, TurnVectorEnv
from tests.formats import envs as kinds


def actions_for(envs, step):
    actions = (np.arange(envs.num_envs) + step * step // 2) % 2
    space = getattr(envs, "single_action_space", envs.action_space)
    return actions if space.shape == () else (actions[:, None] - 0.5).astype(np.float32)


def steps(envs, count=7):
    seen = []
    for step in range(count):
        seen.append(result := envs.step(actions_for(envs, step)))
        is_manual = getattr(envs.metadata.get("autoreset_mode"), "value", None) == "Disabled"
        if is_manual and (over := result[2] | result[3]).any():
            seen.append(envs.reset(options={"reset_mask": over}))
    return seen


def some_steps(envs):
    envs.reset(seed=0)
    steps(envs, 6)


def until_an_ending(envs):
    """In next-step mode, that leaves an autoreset pending."""
    some_steps(envs)
    while not np.logical_or(*envs.step(actions_for(envs, 0))[2:4]).any():
        pass


@dataclasses.dataclass
class Scenario:
    make: Callable
    past: Callable = until_an_ending
    future: Callable = steps
    is_exact: bool = True  # or else its last bits may depend on the CPU
    tied_to: tuple = ()  # distributions, or "python", whose other versions cannot load it
    needs: tuple = ()  # frameworks


def pool(kind, mode="NextStep", size=2, **options):
    return shmvec.AsyncVectorEnv([kind] * size, autoreset_mode=mode, **options)


# Settings, and restart mode


def with_settings(envs):
    envs.set_reset_options([{"level": 10}, {"level": 20}])
    envs.set_attr("bonus", [100, 200])
    until_an_ending(envs)


def crash(envs):
    return envs.step(np.array([kinds.CRASH] + [0] * (envs.num_envs - 1)))


def just_rebuilt(envs):
    with_settings(envs)
    envs.reset(seed=3)
    crash(envs)


def just_killed(envs):
    with_settings(envs)
    envs.reset(seed=3)
    os.kill(int(envs.stats().pids[0]), signal.SIGKILL)


def through_a_crash(envs):
    """A rebuilt env shows that the pool, too, has the settings and the seeds again."""
    return steps(envs, 4), envs.reset(), crash(envs), steps(envs, 4)


def with_a_bonus(envs):
    envs.set_attr("bonus", 2)
    until_an_ending(envs)


def after_a_seeded_restore(envs):
    envs.reset(seed=0)
    envs.restore(envs.snapshot([0], check=False), seed=5)
    steps(envs, 1)


# Vector wrappers


def stacked(envs):
    envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs), clip=5.0)
    return wrappers.NormalizeReward(envs, gamma=0.5)


def with_episode_counts(envs):
    return steps(envs), envs.episode_count, list(envs.return_queue), list(envs.length_queue)


def with_statistics(envs):
    return steps(envs), envs.statistics.count


def then_frozen(envs):
    until_an_ending(envs)
    envs.frozen = True


def recorded_steps(envs, count=5):
    extras = [{"value": np.arange(2) + at / 2, "of": {"step": [at] * 2}} for at in range(count)]
    return [envs.step(actions_for(envs, at), each) for at, each in enumerate(extras)]


def with_untaken_transitions(envs):
    envs.reset(seed=0)
    recorded_steps(envs, 2)
    envs.take()
    recorded_steps(envs)


def with_transitions(envs):
    return recorded_steps(envs), envs.take()


def after_first_k(envs):
    envs.reset(seed=0)
    for ids in ([0], [1], [0], [0]):
        envs.send(np.ones(1, int), ids)
        envs.recv()


def keeping_public_objects(envs):
    until_an_ending(envs)
    with pool(kinds.Walk, num_workers=0) as other:
        rollout = shmvec.Collector(other, lambda obs: np.ones(len(obs), int), seed=0).collect(2)
    decision = shmvec.Decision(np.arange(2))
    envs.kept = envs.env.take(), copy.deepcopy(envs.env.env.statistics), rollout, decision


def with_kept_objects(envs):
    transitions, statistics, *others = envs.kept
    return steps(envs), transitions, statistics.count, others


# Collectors


def remembering(obs, memory):
    actions = (memory[:, 0] % 2).astype(int)
    return shmvec.Decision(
        actions, {"seen": obs[:, 0]}, memory + np.array([1, 2]) + (obs[:, :2] > 0)
    )


def noisy(obs, memory):
    decision = remembering(obs, memory)
    noise = np.random.randint(3, size=len(obs)) + random.getrandbits(2)
    return dataclasses.replace(decision, actions=decision.actions + noise)


class Collecting:
    """A collector and its envs, as one thing to save, restore and close."""

    def __init__(self, policy, mode="NextStep", **way):
        self.envs = stacked(pool(kinds.Walk, mode, 4, num_workers=2))
        self.collector = shmvec.Collector(self.envs, policy, seed=0, memory=np.zeros(2), **way)
        self.snapshot, self.restore = self.collector.snapshot, self.collector.restore
        self.close = self.envs.close

    def rollouts(self):
        return [self.collector.collect(4) for _ in range(2)]


def collecting(*arguments, **way):
    make = partial(Collecting, *arguments, **way)
    return Scenario(make, Collecting.rollouts, Collecting.rollouts, is_exact=False)


# Shards and games


def shard(size, mode="NextStep", kind=kinds.Walk):
    return gymnasium.vector.SyncVectorEnv([kind] * size, autoreset_mode=mode)


def shards(make, **options):
    return shmvec.ShardedVectorEnv([partial(make, 2), partial(make, 1)], **options)


def model(obs, actions):
    return obs + 1, obs[:, 0]


def imagined(size):
    return wrappers.RecordEpisodeStatistics(wrappers.ModelRollout(shard(size), model, horizon=4))


def spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(N=2, max_cycles=4)


def with_state(envs):
    return steps(envs), envs.state()


def with_open_moves(envs):
    """One game has just been reset, and still owes what that paid."""
    envs.reset(seed=0)
    recorded_steps(envs, 2)
    envs.reset(options={"reset_mask": np.array([True, False])})


def joint_steps(envs, count=5):
    actions = [{"left": [at % 2, 1], "right": [1, at % 2]} for at in range(count)]
    return [envs.step(each) for each in actions]


def until_an_agent_has_left(envs):
    envs.reset(seed=0)
    while (joint_steps(envs, 1)[0][4]["active"].sum(1) != 1).all():
        pass


def with_joint_transitions(envs):
    return joint_steps(envs), envs.take()


# Atari


def breakout():
    options = {"img_height": 10, "img_width": 10, "stack_num": 2, "repeat_action_probability": 0.5}
    return shmvec.make_atari("Breakout-v5", episodic_life=True, **options)


def until_a_life_is_lost(envs):
    envs.reset(seed=0)
    while not envs.step([1])[2][0]:
        pass


# SB3


def monitored(kind):
    from stable_baselines3.common.monitor import Monitor

    return Monitor(kind())


def sb3_pool():
    from shmvec.adapters.sb3 import SubprocVecEnv

    return SubprocVecEnv([partial(monitored, kinds.Walk)] * 2)


def sb3_view():
    from shmvec.adapters.sb3 import as_vec_env

    return as_vec_env(wrappers.NormalizeReward(pool(kinds.Walk, "SameStep")))


def sb3_past(envs):
    envs.seed(0)
    envs.set_attr("note", "kept")
    envs.reset()
    steps(envs)


def sb3_future(envs):
    return steps(envs), envs.get_attr("note")


def monitored_future(envs):
    return sb3_future(envs), envs.env_method("get_episode_rewards")


def rendered(envs):
    until_an_ending(envs)
    envs.render()


def replayable():
    return wrappers.Replayable(kinds.Opaque())


def made(name, **options):
    return partial(shmvec.make_vec, name, 2, max_episode_steps=5, **options)


RESTART = {"on_error": "restart"}
REPLAYED = {"wrappers": [wrappers.Replayable]}
SB3 = ("stable_baselines3",)

SCENARIOS = {
    "next-step": Scenario(partial(pool, kinds.Walk), with_settings),
    "same-step": Scenario(partial(pool, kinds.Nested, "SameStep"), with_settings),
    "no-autoreset": Scenario(partial(pool, kinds.Walk, "Disabled"), some_steps),
    "unknown": Scenario(partial(pool, kinds.Unknown), with_settings),
    "cartpole": Scenario(made("CartPole-v1"), is_exact=False),
    "frozen-lake": Scenario(made("FrozenLake-v1", render_mode="rgb_array"), rendered),
    "global-generators": Scenario(partial(pool, kinds.GlobalDraws, num_workers=1)),
    "views-and-locks": Scenario(partial(pool, kinds.Holder)),
    "closures": Scenario(partial(pool, kinds.Closures), tied_to=("python",)),
    "proxy": Scenario(partial(pool, kinds.Proxying)),
    "hooks": Scenario(partial(pool, kinds.Hooked), with_settings),
    "replayable": Scenario(partial(pool, replayable), with_a_bonus),
    "replayable-reseeded": Scenario(partial(pool, replayable), after_a_seeded_restore),
    "threaded": Scenario(partial(pool, kinds.Walk, threaded=True), with_settings),
    "async": Scenario(partial(pool, kinds.Awaiting, threaded=True)),
    "in-the-caller": Scenario(partial(pool, kinds.GlobalDraws, num_workers=0)),
    "restart": Scenario(
        partial(pool, kinds.GlobalDraws, **RESTART), with_settings, through_a_crash
    ),
    "restart-rebuilt": Scenario(
        partial(pool, kinds.Walk, **RESTART), just_rebuilt, through_a_crash
    ),
    "restart-rebuilt-same-step": Scenario(
        partial(pool, kinds.Hooked, "SameStep", **RESTART), just_rebuilt, through_a_crash
    ),
    "restart-killed": Scenario(
        partial(pool, kinds.Walk, num_workers=2, **RESTART), just_killed, through_a_crash
    ),
    "normalize-box": Scenario(
        lambda: wrappers.NormalizeObservation(pool(kinds.Walk)),
        future=with_statistics,
        is_exact=False,
    ),
    "normalize-dict": Scenario(
        lambda: wrappers.NormalizeObservation(pool(kinds.Nested, "SameStep"), clip=None),
        then_frozen,
        with_statistics,
        is_exact=False,
    ),
    "normalize-reward": Scenario(
        lambda: wrappers.NormalizeReward(pool(kinds.Walk)), future=with_statistics, is_exact=False
    ),
    "episode-statistics": Scenario(
        lambda: wrappers.RecordEpisodeStatistics(pool(kinds.Walk)), future=with_episode_counts
    ),
    "transitions": Scenario(
        lambda: wrappers.RecordTransitions(pool(kinds.Nested, "SameStep")),
        with_untaken_transitions,
        with_transitions,
    ),
    "stacked": Scenario(
        lambda: wrappers.RecordTransitions(stacked(pool(kinds.Walk))),
        with_untaken_transitions,
        with_transitions,
        is_exact=False,
    ),
    "stacked-first-k": Scenario(lambda: stacked(pool(kinds.Walk)), after_first_k, is_exact=False),
    "users-wrapper": Scenario(lambda: kinds.Summing(pool(kinds.Walk))),
    "users-wrapper-hooks": Scenario(lambda: kinds.HookedSumming(pool(kinds.Walk))),
    "users-wrapper-public-objects": Scenario(
        lambda: kinds.Summing(wrappers.RecordTransitions(stacked(pool(kinds.Walk)))),
        keeping_public_objects,
        with_kept_objects,
        is_exact=False,
    ),
    "collector-lock-step": collecting(remembering),
    "collector-first-k": collecting(remembering, "SameStep", batch_size=2),
    "collector-in-workers": collecting(noisy, in_workers=True),
    "shards": Scenario(partial(shards, shard), with_a_bonus),
    "shards-same-step": Scenario(
        partial(shards, partial(shard, mode="SameStep", kind=kinds.Nested))
    ),
    "shards-restart": Scenario(partial(shards, shard, **RESTART), with_a_bonus, through_a_crash),
    "shards-with-wrappers": Scenario(
        partial(shards, lambda size: wrappers.RecordTransitions(stacked(shard(size)))),
        is_exact=False,
    ),
    "shards-of-a-model": Scenario(partial(shards, imagined)),
    "shards-of-cartpole": Scenario(
        made("CartPole-v1", num_workers=2, vectorization_mode="vector_entry_point"), is_exact=False
    ),
    "games": Scenario(partial(ParallelVectorEnv, [kinds.Duel] * 2), with_a_bonus, with_state),
    "games-same-step": Scenario(
        partial(ParallelVectorEnv, [kinds.Duel] * 2, "SameStep"), future=with_state
    ),
    "turn-games": Scenario(
        lambda: wrappers.RecordTransitions(TurnVectorEnv([kinds.Race] * 2)),
        with_open_moves,
        with_transitions,
    ),
    "joint-games": Scenario(
        lambda: wrappers.RecordTransitions(JointVectorEnv([kinds.Duel] * 2)),
        until_an_agent_has_left,
        with_joint_transitions,
    ),
    "mujoco": Scenario(made("InvertedPendulum-v5"), is_exact=False, tied_to=("mujoco",)),
    "mujoco-model-once": Scenario(made("InvertedPendulum-v5"), is_exact=False, tied_to=("mujoco",)),
    "atari": Scenario(made("ALE/Breakout-v5", obs_type="ram", **REPLAYED), tied_to=("ale-py",)),
    "make-atari": Scenario(
        breakout, until_a_life_is_lost, partial(steps, count=4), tied_to=("ale-py",), needs=("cv2",)
    ),
    "lunar-lander": Scenario(made("LunarLander-v3", **REPLAYED), is_exact=False, needs=("Box2D",)),
    "pettingzoo": Scenario(
        partial(ParallelVectorEnv, [spread] * 2), is_exact=False, tied_to=("mpe2",), needs=("mpe2",)
    ),
    "sb3-monitor": Scenario(sb3_pool, sb3_past, monitored_future, needs=SB3),
    "sb3-as-vec-env": Scenario(sb3_view, sb3_past, sb3_future, is_exact=False, needs=SB3),
    "torch": Scenario(partial(pool, kinds.Learning), needs=("torch",)),
}


def take(scenario):
    """Return a snapshot, and what the run that never stopped gives after it."""
    with contextlib.closing(scenario.make()) as envs:
        scenario.past(envs)
        return envs.snapshot(check=False), scenario.future(envs)


def resume(scenario, state):
    """Return what `restore` gives in a new pool, and what follows."""
    with contextlib.closing(scenario.make()) as envs:
        return envs.restore(state), scenario.future(envs)
