"""A compact PPO in numpy that learns CartPole. Try it with --first-k and with --in-workers."""

import argparse

import numpy as np

import shmvec
from shmvec.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

NUM_ENVS, STEPS, UPDATES = 32, 64, 40
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
rng = np.random.default_rng(0)
noise = rng.spawn(NUM_ENVS)  # one for each env, so that the order in which they finish is no matter

parser = argparse.ArgumentParser(description=__doc__)
ways = parser.add_mutually_exclusive_group()
ways.add_argument("--lock-step", action="store_true", help="step all envs together (the default)")
ways.add_argument("--first-k", action="store_true", help="act on the first half that is ready")
ways.add_argument("--in-workers", action="store_true", help="run the policy in each worker")
flags = parser.parse_args()


class Network:
    """One hidden layer and one output, trained by Adam."""

    def __init__(self, inputs=4, hidden=32):
        into = rng.normal(0, 0.5, (inputs, hidden))
        self.weights = [into, np.zeros(hidden), np.zeros(hidden), np.zeros(1)]
        self.moments = [np.zeros((2, *each.shape)) for each in self.weights]

    def __call__(self, obs):
        into, bias, out, offset = self.weights
        return np.tanh(obs @ into + bias) @ out + offset

    def ascend(self, obs, slope, rate):
        """Take a step up, given the objective's slope at the output for each observation."""
        into, bias, out, _ = self.weights
        hidden = np.tanh(obs @ into + bias)
        inner = slope[:, None] * out * (1 - hidden**2)
        gradients = [obs.T @ inner, inner.sum(0), slope @ hidden, slope.sum()]
        for weight, (mean, square), gradient in zip(
            self.weights, self.moments, gradients, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            weight += rate * mean / (np.sqrt(square) + 1e-8)


actor, critic = Network(), Network()


def chance_of_right(obs):
    return 1 / (1 + np.exp(-actor(obs)))


def policy(batch):
    right = chance_of_right(batch.obs)
    actions = ([noise[env_id].random() for env_id in batch.env_ids] < right).astype(int)
    return shmvec.Decision(actions, extras={"chance": np.where(actions, right, 1 - right)})


def advantages_and_targets(rollout):
    values, ended = critic(rollout.obs), rollout.terminated | rollout.truncated
    next_values = values[1:].copy()
    next_values[ended] = critic(rollout.final_obs)  # there, `obs` has the next episode's first
    errors = rollout.rewards + GAMMA * next_values * ~rollout.terminated - values[:-1]
    advantages, running = np.zeros_like(errors), 0
    for t in reversed(range(STEPS)):
        running = errors[t] * rollout.valid[t] + GAMMA * LAMBDA * running * ~ended[t]
        advantages[t] = running
    return advantages, advantages + values[:-1]


def update(rollout, rate):
    columns = rollout.obs[:-1], rollout.actions, rollout.extras["chance"]
    obs, actions, chances, advantages, targets = (
        each[rollout.valid] for each in (*columns, *advantages_and_targets(rollout))
    )
    advantages = (advantages - advantages.mean()) / advantages.std()
    for _ in range(6):
        for rows in np.array_split(rng.permutation(len(obs)), 8):
            right = chance_of_right(obs[rows])
            ratio = np.where(actions[rows], right, 1 - right) / chances[rows]
            unclipped = np.sign(advantages[rows]) * (ratio - 1) < CLIP
            slope = unclipped * ratio * advantages[rows] * (actions[rows] - right)
            actor.ascend(obs[rows], slope, rate)
            critic.ascend(obs[rows], targets[rows] - critic(obs[rows]), rate)


recorded = RecordEpisodeStatistics(shmvec.make_vec("CartPole-v1", NUM_ENVS))
normalized = NormalizeObservation(recorded)
with NormalizeReward(normalized, gamma=GAMMA) as envs:
    k = NUM_ENVS // 2 if flags.first_k else None
    collector = shmvec.Collector(
        envs, policy, seed=0, policy_input="batch", batch_size=k, in_workers=flags.in_workers
    )
    for rate in np.linspace(3e-3, 0, UPDATES):
        update(collector.collect(STEPS), rate)
    print(f"while training, the last 100 episodes averaged {np.mean(recorded.return_queue):.1f}")

    results = shmvec.evaluate(normalized, lambda obs: (actor(obs) > 0).astype(int), 20, seed=10_000)
print(f"20 episodes, mean return {np.mean([result.episode_return for result in results]):.1f}")
