"""A training loop that may be killed at any moment. Run it again, and it ends just the same.

Usage: python resume_training.py CHECKPOINT_FILE
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import shmvec
from shmvec.wrappers import NormalizeObservation, RecordEpisodeStatistics

NUM_ENVS, STEPS, UPDATES, GAMMA = 16, 128, 40, 0.97
checkpoint = Path(sys.argv[1])

recorded = RecordEpisodeStatistics(shmvec.make_vec("CartPole-v1", NUM_ENVS))
with NormalizeObservation(recorded) as envs:
    if checkpoint.exists():
        done, weights, rng, state = pickle.loads(checkpoint.read_bytes())
        obs, _ = envs.restore(state)  # in the middle of their episodes
    else:
        done, weights, rng = 0, np.zeros(4), np.random.default_rng(0)
        obs, _ = envs.reset(seed=0)

    for update in range(done + 1, UPDATES + 1):
        # REINFORCE, with a trace of each env's recent gradients.
        traces, gradient = np.zeros((NUM_ENVS, 4)), np.zeros(4)
        for _ in range(STEPS):
            right = 1 / (1 + np.exp(-obs @ weights))
            actions = (rng.random(NUM_ENVS) < right).astype(int)
            traces = GAMMA * traces + (actions - right)[:, None] * obs
            obs, _, fell, truncated, _ = envs.step(actions)
            gradient -= traces[fell].sum(0)
            traces[fell | truncated] = 0
        weights += 0.02 * gradient

        draft = checkpoint.with_suffix(".draft")
        draft.write_bytes(pickle.dumps((update, weights, rng, envs.snapshot())))
        draft.replace(checkpoint)  # so a kill leaves the old file or the new one
        print(f"update {update}: mean return {np.mean(recorded.return_queue):.1f}")
print("weights", weights.tolist())
