"""A compact PPO in numpy that learns CartPole, with normalisation and first-k stepping."""

import numpy as np

import shmvec
from shmvec.wrappers import (
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    RecordTransitions,
)

NUM_ENVS, K, ROLLOUT, UPDATES = 32, 16, 2048, 40
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
rng = np.random.default_rng(0)


class Network:
    """One hidden layer and one output, trained by Adam."""

    def __init__(self, inputs=4, hidden=32):
        self.weights = [
            rng.normal(0, 0.5, (inputs, hidden)),
            np.zeros(hidden),
            np.zeros(hidden),
            np.zeros(1),
        ]
        self.moments = [np.zeros((2, *each.shape)) for each in self.weights]

    def __call__(self, obs):
        into, bias, out, offset = self.weights
        self.obs, self.hidden = obs, np.tanh(obs @ into + bias)
        return self.hidden @ out + offset

    def ascend(self, slope):
        """Take a step up, given the objective's slope at each output of the last call."""
        inner = slope[:, None] * self.weights[2] * (1 - self.hidden**2)
        gradients = [self.obs.T @ inner, inner.sum(0), slope @ self.hidden, slope.sum()]
        for weight, (mean, square), gradient in zip(
            self.weights, self.moments, gradients, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            weight += 2e-3 * mean / (np.sqrt(square) + 1e-8)


actor, critic = Network(), Network()


def chance_of_right(obs):
    return 1 / (1 + np.exp(-actor(obs)))


def update(steps):
    env_ids, obs, actions, chances = steps.env_ids, steps.obs, steps.actions, steps.extras["chance"]
    values, ended = critic(obs), steps.terminated | steps.truncated
    errors = steps.rewards + GAMMA * critic(steps.next_obs) * ~steps.terminated - values
    # The envs' rows are interleaved, so each env has a running advantage of its own.
    advantages, running = np.zeros(len(obs)), np.zeros(NUM_ENVS)
    for row in reversed(range(len(obs))):
        env_id = env_ids[row]
        running[env_id] = errors[row] + GAMMA * LAMBDA * running[env_id] * ~ended[row]
        advantages[row] = running[env_id]
    targets = advantages + values
    advantages = (advantages - advantages.mean()) / advantages.std()
    for _ in range(6):
        for rows in np.array_split(rng.permutation(len(obs)), 8):
            right = chance_of_right(obs[rows])
            ratio = np.where(actions[rows], right, 1 - right) / chances[rows]
            unclipped = np.sign(advantages[rows]) * (ratio - 1) < CLIP
            actor.ascend(unclipped * ratio * advantages[rows] * (actions[rows] - right))
            critic.ascend(targets[rows] - critic(obs[rows]))


recorded = RecordEpisodeStatistics(shmvec.make_vec("CartPole-v1", NUM_ENVS))
normalized = NormalizeObservation(recorded)
with RecordTransitions(NormalizeReward(normalized, gamma=GAMMA)) as envs:
    envs.send_reset(seed=0)
    for _ in range(UPDATES):
        for _ in range(ROLLOUT // K):
            batch = envs.recv(K)
            right = chance_of_right(batch.obs)
            actions = (rng.random(K) < right).astype(int)
            envs.send(
                actions, batch.env_ids, extras={"chance": np.where(actions, right, 1 - right)}
            )
        update(envs.take())
    print(f"while training, the last 100 episodes averaged {np.mean(recorded.return_queue):.1f}")

    results = shmvec.evaluate(normalized, lambda obs: (actor(obs) > 0).astype(int), 20, seed=10_000)
print(f"20 episodes, mean return {np.mean([result.episode_return for result in results]):.1f}")
