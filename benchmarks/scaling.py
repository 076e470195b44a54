"""Print how lock-step scales with the cores: `python -m benchmarks.scaling`."""

import dataclasses
import os
from functools import partial

from benchmarks.workloads import WORKLOADS, own
from shmvec._bench import subjects
from shmvec._bench.measure import measure

SIZE, ROUNDS = 64, 7
KINDS = {"CartPole": "cartpole-64", "HalfCheetah": "cheetah-16", "Pong": "pong-8"}


def row(name):
    listed, unknown = (dataclasses.replace(x, num_envs=SIZE) for x in (WORKLOADS[name], own(name)))
    result = measure(
        {
            "shared": partial(subjects.shmvec_subject, listed),
            "apart": partial(subjects.shmvec_subject, unknown),
            "Gymnasium": partial(subjects.gym_async, listed),
            "limit": partial(subjects.limit, listed),
        },
        ROUNDS,
    )
    assert not result.errors, result.errors
    shares = [f"{result.ratio(each, 'limit'):.2f}" for each in ("shared", "apart", "Gymnasium")]
    return [f"{result.rate('limit'):,.0f}", *shares]


def main():
    cores = sorted(os.sched_getaffinity(0))
    print("| Env | Cores | The limit, in steps/s | Self-contained | Unknown | Gymnasium |")
    for kind, name in KINDS.items():
        for count in [2**power for power in range(1, len(cores).bit_length())]:
            os.sched_setaffinity(0, cores[:count])
            print("|", " | ".join([kind, str(count), *row(name)]), "|", flush=True)


if __name__ == "__main__":
    main()
