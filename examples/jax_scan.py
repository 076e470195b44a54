"""PPO on CartPole in plain JAX. One jitted call steps the envs in a `scan`, and then learns."""

import jax
import jax.numpy as jnp
import numpy as np

import shmvec
from shmvec.adapters.jax import step_function

ENVS, STEPS, UPDATES, EPOCHS = 16, 128, 20, 16
GAMMA, LAMBDA, RATE = 0.98, 0.95, 3e-3
rng = np.random.default_rng(0)


def network(outputs):
    return [
        np.float32(x) for x in (rng.normal(size=(4, 64)), np.zeros(64), np.zeros((64, outputs)))
    ]


def forward(layers, obs):
    return jnp.tanh(obs @ layers[0] + layers[1]) @ layers[2]


def log_probs_of(weights, obs, actions):
    each = jax.nn.log_softmax(forward(weights["actor"], obs))
    return jnp.where(actions == 1, each[..., 1], each[..., 0])


def values_of(weights, obs):
    return 10 * forward(weights["critic"], obs)[..., 0]


def loss(weights, obs, actions, valid, old_log_probs, advantages, returns):
    ratio = jnp.exp(log_probs_of(weights, obs, actions) - old_log_probs)
    gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
    return ((values_of(weights, obs) - returns) ** 2 - gain).mean(where=valid)


def learn(weights, obs, actions, valid, next_obs, rewards, terminated, ended):
    # An episode's last row shows its true last observation, so a time limit is bootstrapped.
    values = values_of(weights, obs)
    errors = rewards + GAMMA * ~terminated * values_of(weights, next_obs) - values

    def back(later, row):
        advantage = row[0] + GAMMA * LAMBDA * ~row[1] * later
        return advantage, advantage

    advantages = jax.lax.scan(back, jnp.zeros(ENVS), (errors, ended), reverse=True)[1]
    scaled = (advantages - advantages.mean(where=valid)) / (advantages.std(where=valid) + 1e-8)
    batch = obs, actions, valid, log_probs_of(weights, obs, actions), scaled, advantages + values

    def epoch(_, weights):  # Adam, without its averages
        slopes = jax.grad(loss)(weights, *batch)
        return jax.tree.map(lambda x, slope: x - RATE * jnp.sign(slope), weights, slopes)

    return jax.lax.fori_loop(0, EPOCHS, epoch, weights)


with shmvec.make_vec("CartPole-v1", ENVS) as envs:
    step = step_function(envs)

    @jax.jit
    def update(weights, state, seed):
        def act(state, noise):
            obs, was_over, score = state
            actions = (forward(weights["actor"], obs) + noise).argmax(1)
            next_obs, rewards, terminated, truncated = step(actions)
            # The step after an episode's end only resets the env, so its row is not valid.
            ended, score = terminated | truncated, score * ~was_over + rewards
            row = obs, actions, ~was_over, next_obs, rewards, terminated, ended
            return (next_obs, ended, score), (row, score)

        noise = jax.random.gumbel(jax.random.key(seed), (STEPS, ENVS, 2))
        state, (rows, scores) = jax.lax.scan(act, state, noise)
        return learn(weights, *rows), state, scores, rows[-1]

    weights = jax.device_put({"actor": network(2), "critic": network(1)})
    state = jax.device_put((envs.reset(seed=0)[0], np.zeros(ENVS, bool), np.zeros(ENVS, "f4")))
    returns = []
    for count in range(1, UPDATES + 1):
        weights, state, scores, ended = update(weights, state, count)
        returns += np.asarray(scores)[np.asarray(ended)].tolist()
        if count % 5 == 0:
            print(f"{count * STEPS * ENVS:,} steps: mean return {np.mean(returns[-20:]):.1f}")
