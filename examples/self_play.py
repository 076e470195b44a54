"""Learn tic-tac-toe by PPO, with one network for both sides. Then play it against chance."""

import numpy as np
import torch
from pettingzoo.classic.tictactoe import tictactoe
from torch import nn

import shmvec
from shmvec.adapters.pettingzoo import TurnVectorEnv

GAMES, STEPS, UPDATES, MATCHES = 32, 32, 40, 400


def judge(network, obs):
    """Return the distribution over legal moves, and what the board is worth to the mover."""
    output = network(torch.as_tensor(obs["observation"]).flatten(-3).float())
    logits = output[..., :9].masked_fill(torch.as_tensor(obs["action_mask"]) == 0, -1e9)
    return torch.distributions.Categorical(logits=logits, validate_args=False), output[..., 9]


def train(envs, network):
    @torch.no_grad()
    def policy(obs):
        moves, _ = judge(network, obs)
        actions = moves.sample()
        return shmvec.Decision(actions, {"log_prob": moves.log_prob(actions)})

    collector, dice = shmvec.Collector(envs, policy, seed=0), np.random.default_rng(0)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(UPDATES):
        rollout = collector.collect(STEPS)
        with torch.no_grad():
            values, final_values = (judge(network, x)[1] for x in (rollout.obs, rollout.final_obs))
        # Each move is followed to the same player's next turn, so no sign needs flipping.
        advantages, returns = rollout.advantages(values, final_values, gamma=1.0, lam=0.8)
        for _ in range(3):
            for rows in rollout.minibatches(256, dice, advantages=advantages, returns=returns):
                moves, value = judge(network, rows["obs"])
                ratio = (moves.log_prob(rows["actions"]) - rows["log_prob"]).exp()
                gain = torch.min(
                    ratio * rows["advantages"], ratio.clip(0.8, 1.2) * rows["advantages"]
                )
                loss = (value - rows["returns"]) ** 2 / 2 - gain - 0.05 * moves.entropy()
                optimizer.zero_grad()
                loss.mean().backward()
                optimizer.step()


def win_rate(envs, network, side):
    dice = np.random.default_rng(side)

    @torch.no_grad()
    def policy(obs):
        chance = (dice.random(obs["action_mask"].shape) * obs["action_mask"]).argmax(1)
        return np.where(obs["agent"] == side, judge(network, obs)[0].mode, chance)

    results = shmvec.evaluate(envs, policy, MATCHES // 2, progress=False)
    return np.mean([result.episode_return[side] > 0 for result in results])


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    layers = nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    network = nn.Sequential(*layers)
    with TurnVectorEnv([tictactoe.env] * GAMES) as envs:
        train(envs, network)
        rate = np.mean([win_rate(envs, network, side) for side in (0, 1)])
    print(f"{MATCHES} games against a random player, half as each side: win rate {rate:.2f}")
