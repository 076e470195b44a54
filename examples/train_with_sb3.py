"""Train Stable-Baselines3's PPO on CartPole. One line differs from the usual script."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from shmvec.adapters.sb3 import SubprocVecEnv  # was: from stable_baselines3.common.vec_env

if __name__ == "__main__":
    envs = make_vec_env("CartPole-v1", n_envs=8, seed=0, vec_env_cls=SubprocVecEnv)
    model = PPO("MlpPolicy", envs, n_steps=128, batch_size=256, learning_rate=3e-3, seed=0)
    model.learn(3072)
    mean, _ = evaluate_policy(model, envs, n_eval_episodes=8)
    envs.close()
    print(f"8 episodes, mean return {mean:.1f}")
