"""Count an env's episodes for `rebuild_every`, and refuse the reset that is due a new process."""

from __future__ import annotations

import dataclasses

import numpy as np

from shmvec._base.envs.layers import core_of, layers_of
from shmvec._engine.wire.failures import SpentError


@dataclasses.dataclass
class Episodes:
    """Count rule: a reset that brings no seed goes by the episodes since the last one that did.

    Its rebuild changes the env's random numbers, so what came before that seed must not decide it.
    """

    limit: int | None = None
    in_process: int = 0
    since_seed: int = 0

    def begin(self, env: object, seed: object) -> None:
        if self.limit is None or (seed is None and _has_lives_left(env)):
            return
        if (self.since_seed if seed is None else self.in_process) >= self.limit:
            raise SpentError(seed)
        self.in_process += 1
        self.since_seed = self.since_seed + 1 if seed is None else 1

    def allow_another(self) -> None:
        self.since_seed -= self.since_seed == self.limit


def seed_of_its_own(env: object, env_id: int, rebuilds: int) -> int:
    """For an env that the pool never seeded. A seed in its factory would repeat its episodes."""
    own = getattr(core_of(env), "_np_random", None)  # `np_random` would make one
    drawn = own.bytes(8) if own else np.random.bytes(8)
    return derived_seed(int.from_bytes(drawn, "little"), env_id, rebuilds)


def derived_seed(seed: int, env_id: int, rebuilds: int) -> int:
    return int(np.random.SeedSequence([seed, env_id, rebuilds]).generate_state(1)[0] >> 1)


def _has_lives_left(env: object) -> bool:
    """Then a reset goes on with the game. Each copy of Atari's EpisodicLifeEnv has this name."""
    return not all(getattr(x, "was_real_done", True) for x in layers_of(env, beneath_hooks=True))
