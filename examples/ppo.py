"""PPO for any env with Discrete or Box actions. SIGTERM saves it, to go on to the same weights.

python ppo.py CartPole-v1
python ppo.py HalfCheetah-v5 --overlap --updates 500
python ppo.py Pong-v5 --atari --updates 5000 --checkpoint pong.pt
"""

import argparse
import copy
import signal
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import shmvec
from shmvec.wrappers import NormalizeObservation, NormalizeReward

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("env", nargs="?", default="CartPole-v1")
parser.add_argument("--atari", action="store_true", help="env is one of EnvPool's Atari tasks")
parser.add_argument("--overlap", action="store_true", help="workers collect while this learns")
parser.add_argument("--updates", type=int, default=12)
parser.add_argument("--steps", type=int, default=128, help="of each env, in each update")
parser.add_argument("--checkpoint", type=Path, default="ppo.pt")
flags = parser.parse_args()
NUM_ENVS, EPOCHS, CLIP, RATE = (8, 4, 0.1, 2.5e-4) if flags.atari else (16, 6, 0.2, 2e-3)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_envs():
    if flags.atari:
        return shmvec.make_atari(flags.env, NUM_ENVS, episodic_life=True, reward_clip=True)

    def fitted(env):
        env = gymnasium.wrappers.FlattenObservation(env)
        is_box = isinstance(env.action_space, gymnasium.spaces.Box)
        return gymnasium.wrappers.ClipAction(env) if is_box else env

    envs = shmvec.make_vec(flags.env, NUM_ENVS, wrappers=[fitted])
    return NormalizeReward(NormalizeObservation(envs))


class Agent(nn.Module):
    def __init__(self, observations, actions):
        super().__init__()
        self.is_discrete = isinstance(actions, gymnasium.spaces.Discrete)
        size = actions.n if self.is_discrete else actions.shape[0]
        if flags.atari:
            shapes = (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)
            layers = [x for shape in shapes for x in (nn.Conv2d(*shape), nn.ReLU())]
            self.body = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU())
            self.actor, self.critic = nn.Linear(512, size), nn.Linear(512, 1)
        else:
            self.body = nn.Identity()
            self.actor, self.critic = (
                nn.Sequential(nn.Linear(observations.shape[0], 64), nn.Tanh(), nn.Linear(64, x))
                for x in (size, 1)
            )
        self.log_std = nn.Parameter(torch.zeros(size))

    def forward(self, obs):
        """Return the distribution of the actions, and the values."""
        obs = torch.as_tensor(obs, device=self.log_std.device).float()
        hidden = self.body(obs / 255 if flags.atari else obs)
        head, values, kinds = self.actor(hidden), self.critic(hidden)[:, 0], torch.distributions
        if self.is_discrete:
            return kinds.Categorical(logits=head, validate_args=False), values
        return kinds.Independent(kinds.Normal(head, self.log_std.exp()), 1), values


@torch.no_grad()
def act(agent, obs):
    choices = agent(obs)[0]
    actions = choices.sample()
    return shmvec.Decision(actions, {"log_prob": choices.log_prob(actions)})


def learn(agent, optimizer, rollout, rng):
    with torch.no_grad():
        values = torch.stack([agent(obs)[1] for obs in rollout.obs])
        advantages, returns = rollout.advantages(values, agent(rollout.final_obs)[1])
    for _ in range(EPOCHS):
        for rows in rollout.minibatches(256, rng, gain=advantages, target=returns):
            choices, values = agent(rows["obs"])
            ratio = (
                choices.log_prob(rows["actions"].to(DEVICE)) - rows["log_prob"].to(DEVICE)
            ).exp()
            gain = (rows["gain"] - rows["gain"].mean()) / (rows["gain"].std(correction=0) + 1e-8)
            objective = torch.min(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
            loss = 0.5 * (values - rows["target"]) ** 2 - objective - 0.01 * choices.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def main():
    told = []  # a handler may run in the middle of anything, so it only takes note
    signal.signal(signal.SIGTERM, lambda *_: told.append("stop"))
    torch.manual_seed(0)
    with make_envs() as envs:
        agent = Agent(envs.single_observation_space, envs.single_action_space).to(DEVICE)
        optimizer = torch.optim.Adam(agent.parameters(), RATE, eps=1e-5)

        def policy():  # workers have no GPU
            return partial(act, copy.deepcopy(agent).cpu() if flags.overlap else agent)

        collector = shmvec.Collector(envs, policy(), seed=0, in_workers=flags.overlap)
        if flags.checkpoint.exists():
            saved = torch.load(flags.checkpoint, weights_only=False)
            done, rng, rollout, scores = saved["loop"]
            agent.load_state_dict(saved["agent"])
            optimizer.load_state_dict(saved["optimizer"])
            collector.restore(saved["collector"])
        else:
            done, rng, scores = 0, np.random.default_rng(0), []
            rollout = collector.collect(flags.steps)

        for update in range(done + 1, flags.updates + 1):
            optimizer.param_groups[0]["lr"] = RATE * (1 - (update - 1) / flags.updates)
            torch.manual_seed(rng.integers(1 << 62))  # so that `rng` is all there is to save
            if flags.overlap:
                collector.policy = policy()
                collector.send(flags.steps)
            learn(agent, optimizer, rollout, rng)
            rollout = collector.recv() if flags.overlap else collector.collect(flags.steps)
            scores = [*scores, *rollout.scores][-20:]
            print(f"update {update}: mean score {np.mean(scores or np.nan):.1f}", flush=True)
            if told:
                saved = {"agent": agent.state_dict(), "optimizer": optimizer.state_dict()}
                saved |= {"loop": (update, rng, rollout, scores), "collector": collector.snapshot()}
                torch.save(saved, draft := flags.checkpoint.with_suffix(".draft"))
                draft.replace(flags.checkpoint)  # so a kill leaves the old file or the new one
                sys.exit(f"saved in {flags.checkpoint}")
    print("sum of the weights:", sum(each.sum().item() for each in agent.parameters()))


if __name__ == "__main__":
    main()
