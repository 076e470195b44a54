"""`make_atari`: EnvPool's Atari tasks as an ordinary pool."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Sequence
from typing import Any, cast

import gymnasium

from shmvec._base.checks import check_count, check_num_envs
from shmvec._base.envs.layers import layers_of
from shmvec._base.errors import needing_extra
from shmvec._base.rows import Rows
from shmvec._base.source import USUAL, IdList, Relay, Resets, Steps, Terms
from shmvec._engine import Call, Pool
from shmvec._vector.env import AsyncVectorEnv
from shmvec._vector.face import Inside
from shmvec._vector.make import Wrapper
from shmvec.adapters import _tasks
from shmvec.adapters._atari import game as atari

# Gymnasium's wrappers that would cost a game its `info["episode"]`: why, and the cure.
_CLASHES: dict[type, str] = {
    gymnasium.wrappers.TimeLimit: "would end a game without its score. Pass max_episode_steps",
    gymnasium.wrappers.RecordEpisodeStatistics: (
        'needs info["episode"], where each game tells its own score. Leave it out'
    ),
}


def make_atari(
    task_id: str,
    num_envs: int = 1,
    *,
    seed: int | Sequence[int] | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    **options: object,
) -> AsyncVectorEnv:
    """Make `num_envs` copies of an Atari game, with EnvPool's preprocessing.

    The step that ends a whole game has its unclipped score and its length in `info["episode"]`.

    Args:
        task_id: One of EnvPool's Atari ids, such as "Pong-v5".
        num_envs: How many copies to run.
        seed: For a first reset that has none. Env i gets `seed + i`, or `seed[i]`.
        wrappers: Applied to each env, in order.
        **options: EnvPool's, such as `episodic_life` and `reward_clip`, and `AsyncVectorEnv`'s.
            `num_threads` is another name for `num_workers`.
    """
    game = _game_of(task_id)
    check_num_envs(num_envs)
    ours = _take_the_pools(options, num_envs, task_id)
    chosen = atari.AtariOptions(**cast("dict[str, Any]", options))
    seeds = _tasks.first_seeds(seed, num_envs)
    for each in seeds:
        check_count("a seed", each, minimum=0)
    factories = [functools.partial(_make, game, chosen, x, [*(wrappers or ())]) for x in seeds]
    envs = AsyncVectorEnv(factories, **ours)
    pool = cast(Pool, envs.__shmvec__.own)
    pool.adopt(range(num_envs), [{"seed": x} for x in seeds])  # so that restarts repeat too
    if chosen.episodic_life:
        envs.__shmvec__ = Inside(_NewGames(pool), envs.__shmvec__.members)
    return envs


class _NewGames(Relay):
    """Tells the envs when all begin anew, which they cannot tell from a lost life's reset."""

    beneath: Pool

    def reset(self, resets: Resets) -> Rows:
        return self.beneath.reset(_marked(resets))

    def send_reset(self, resets: Resets, env_ids: IdList | None, terms: Terms = USUAL) -> None:
        self.beneath.send_reset(_marked(resets) if env_ids is None else resets, env_ids, terms)

    def begin(self, request: Resets | Steps | Call) -> None:
        self.beneath.begin(_marked(request) if isinstance(request, Resets) else request)

    def finish(self, name: str, timeout: float | None) -> object:
        return self.beneath.finish(name, timeout)


def _marked(resets: Resets) -> Resets:
    if resets.mask is not None:
        return resets
    return resets._replace(options={**atari.NEW_GAME, **(resets.options or {})})


def _make(
    game: str, options: atari.AtariOptions, seed: int | None, wrappers: Sequence[Wrapper]
) -> gymnasium.Env[Any, Any]:
    env: gymnasium.Env[Any, Any] = atari.AtariGame(game, options, tells_scores=True, seed=seed)
    for wrapper in wrappers:
        env = wrapper(env)
    for layer in layers_of(env, beneath_hooks=True):
        if (clash := _CLASHES.get(type(layer))) is not None:
            raise ValueError(f"in make_atari's wrappers, {type(layer).__name__} {clash}.")
    return env


def _game_of(task_id: object) -> str:
    with needing_extra("atari", "ale_py"), needing_extra("atari", "cv2"):
        import ale_py  # noqa: F401
        import cv2  # noqa: F401
    if isinstance(task_id, str) and (game := atari.game_of(task_id)):
        return game
    name = str(task_id).rpartition("/")[2].partition("-")[0].removesuffix("NoFrameskip")
    close = difflib.get_close_matches(f"{name.capitalize()}-v5", atari.task_ids(), 1, 0.75)
    advice = f"Did you mean {close[0]!r}?" if close else "For other envs, use shmvec.make_vec."
    raise ValueError(f"{task_id!r} is not one of EnvPool's Atari ids, such as 'Pong-v5'. {advice}")


def _take_the_pools(options: dict[str, Any], num_envs: int, task_id: str) -> dict[str, Any]:
    """Remove and return the pool's options, which leaves the game's."""
    _tasks.drop_fixed(options)
    if (k := options.pop("batch_size", 0)) not in (0, None, num_envs):
        raise ValueError(
            f"this pool has no batch_size, as each call chooses its own: use envs.recv({k}), or "
            f"Collector(envs, policy, batch_size={k})"
        )
    check_count("num_threads", threads := options.pop("num_threads", 0), minimum=0)
    if threads and options.setdefault("num_workers", threads) != threads:
        raise ValueError("num_threads is another name for num_workers, so give only one of them")
    names = inspect.signature(AsyncVectorEnv).parameters.keys() - {"env_fns"}
    _tasks.refuse_unknown(options, names | atari.OPTION_NAMES, task_id)
    return {name: options.pop(name) for name in names & options.keys()}
