"""DI-engine: `env_manager=dict(type="shmvec", import_names=["shmvec.adapters.ding"])`."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, cast

import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from gymnasium.vector import AutoresetMode

from shmvec._base.arguments import Options, Seed, as_env_ids, seeds_for
from shmvec._base.checks import check_count, check_num_envs
from shmvec._base.errors import NotInFlightError, needing_extra
from shmvec._base.rows import Rows
from shmvec._base.source import Keywords, Resets, Steps
from shmvec._engine import Description, Form, Method, Pool, PoolOptions, Stats
from shmvec._vector.members import Members
from shmvec.adapters import _in_worker, _tasks
from shmvec.adapters._atari import game as atari

with needing_extra("ding", "ding"):
    from ding.envs import BaseEnv, BaseEnvManager, BaseEnvTimestep
    from ding.utils import ENV_MANAGER_REGISTRY

__all__ = ["PoolEnvManager"]

_Factories = Sequence[Callable[[], Any]]
_POOL_KEYWORDS = {
    "num_workers": None,
    "backend": "shm",
    "on_error": "raise",
    "step_timeout": None,
    "threaded": False,
    "self_contained": None,
    "rebuild_every": None,
}


def _form(envs: list[Description]) -> Form:
    space = envs[0].observation_space
    return Form(space, None, AutoresetMode.DISABLED, batched=False, checked=False)


class PoolEnvManager(BaseEnvManager):  # type: ignore[misc]
    """DI-engine's env manager, for a list of its `BaseEnv` factories or for `cfg.env_id`.

    With `batch_size` (or `wait_num`) below the env count, `step` returns the first that many to be
    ready. `num_workers`, `backend`, `on_error`, `step_timeout`, `threaded`, `self_contained` and
    `rebuild_every` may be keywords or in `cfg`.
    """

    config: ClassVar[dict[str, Any]] = {
        "env_num": 8,
        "batch_size": None,
        "episode_num": math.inf,
        "auto_reset": True,
        "context": None,
        **_POOL_KEYWORDS,
    }

    def __init__(
        self, env_fn: _Factories | Keywords | None = None, cfg: Options = None, **keywords: object
    ) -> None:
        self._closed = True
        if isinstance(env_fn, Mapping):  # DI-engine's own class takes the config alone
            env_fn, cfg = None, env_fn
        if unknown := sorted(keywords.keys() - _POOL_KEYWORDS):
            raise TypeError(f"unknown argument {', '.join(unknown)}")
        config: dict[str, Any] = {**self.config, **(cfg or {}), **keywords}
        self._task: _tasks.Task | None = None
        if env_fn:
            self._env_fn = list(env_fn)
        elif "env_id" in config:
            check_num_envs(config["env_num"], "env_num")
            options = {name: config[name] for name in atari.OPTION_NAMES & config.keys()}
            self._task = _tasks.resolve(config["env_id"], options)
            self._env_fn = [self._task.factory] * config["env_num"]
        else:
            raise ValueError("PoolEnvManager needs a list of env factories, or cfg.env_id")
        self._env_num = size = len(self._env_fn)
        self._batch_size = min(config["batch_size"] or config.get("wait_num") or size, size)
        check_count("batch_size", self._batch_size, minimum=1)
        chosen = {name: config[name] for name in ("context", *_POOL_KEYWORDS)}
        if timeout := chosen["step_timeout"]:
            chosen["step_timeout"] = max(timeout, config.get("reset_timeout") or 0)
        self._options = PoolOptions(**chosen)
        self._cfg, self._episode_num = config, config["episode_num"]
        self._seeds: dict[int, int | None] = {}
        self._action_seed: int | None = None  # for `action_space`, once it is first read
        self._dynamic_seed: bool | None = None
        self._env_replay_path: list[str] | None = None
        self._reference: Any = None
        self._ready_obs: dict[int, Any] = {}
        self._finished: set[int] = set()

    @property
    def env_ref(self) -> BaseEnv:
        """An env in this process, as DI-engine expects. It is built on first use."""
        if self._reference is None:
            self._reference = env = self._env_fn[0]()
            if self._task is None and not hasattr(env, "observation_space"):
                env.reset()  # many learn their spaces only then
                env.close()
        return self._reference

    @property
    def observation_space(self) -> object:
        """That of one env."""
        return self.env_ref.observation_space

    @property
    def action_space(self) -> object:
        """That of one env."""
        space, seed, self._action_seed = self.env_ref.action_space, self._action_seed, None
        if seed is not None and hasattr(space, "seed"):
            space.seed(int(seed))
        return space

    @property
    def reward_space(self) -> object:
        """That of one env. With `cfg.env_id`, an unbounded Box of one number."""
        return self.env_ref.reward_space if self._task is None else Box(-np.inf, np.inf, (1,))

    @property
    def ready_obs(self) -> dict[int, Any]:
        """The observation of each env that awaits an action."""
        return dict(sorted(self._ready_obs.items()))

    @property
    def ready_obs_id(self) -> list[int]:
        """The ids of the envs that await an action, in order."""
        return sorted(self._ready_obs)

    @property
    def ready_imgs(self) -> dict[int, Any]:
        """A rendered frame of each env that awaits an action, by id."""
        ids = self.ready_obs_id
        images = self._call(ids, "render", _in_worker.ding_image, "rgb_array")
        return dict(zip(ids, images, strict=True))

    @property
    def done(self) -> bool:
        """Whether every env has run its `episode_num` episodes."""
        return len(self._finished) == self._env_num

    def env_state_done(self, env_id: int) -> bool:
        """Whether this env has run its `episode_num` episodes."""
        return env_id in self._finished

    def __getattr__(self, key: str) -> Any:  # noqa: ANN401
        """Return each env's attribute of this name."""
        if key.startswith("__") or "_finished" not in vars(self) or not hasattr(self.env_ref, key):
            raise AttributeError(f"neither the env manager nor its envs have {key!r}")
        return self._call(range(self._env_num), key, getattr, key, None)

    def seed(self, seed: Seed | Mapping[int, int], dynamic_seed: bool | None = None) -> None:
        """Seed each env's next reset, by an integer, a list or a dict by id."""
        if not isinstance(seed, numbers.Integral | Mapping | list | tuple):
            raise TypeError(f"seed must be an integer, a list or a dict, not {seed!r}")
        ids = range(self._env_num)
        seeds = seed if isinstance(seed, Mapping) else dict(enumerate(seeds_for(seed, ids)))
        self._seeds |= seeds
        self._dynamic_seed = dynamic_seed
        if 0 in seeds:
            self._action_seed = seeds[0]

    def launch(self, reset_param: Mapping[int, Any] | None = None) -> None:
        """Start the workers, build the envs, and `reset` them."""
        if not self._closed:
            raise AssertionError("this env manager is running already: close it first")
        ding_envs = [functools.partial(_in_worker.FromDing, each) for each in self._env_fn]
        self._pool = pool = Pool(self._env_fn if self._task else ding_envs, self._options, _form)
        self._params: dict[int, Any] = {}
        self._returns: dict[int, Any] = {}
        self._episodes = [0] * self._env_num
        self._discrete = isinstance(pool.descriptions[0].action_space, Discrete)
        try:
            self._closed = False
            for env_id, path in enumerate(self._env_replay_path or ()):
                self._call_method(env_id, "enable_save_replay", path)
            self.reset(reset_param)
        except BaseException:
            self.close()
            raise

    def reset(self, reset_param: Mapping[int, Any] | None = None) -> None:
        """Reset the envs that `reset_param` names, or all. Their steps in flight are dropped."""
        self._check_closed()
        ids = as_env_ids(None if reset_param is None else list(reset_param), self._env_num)
        if len(ids) == self._env_num:
            self._pool.discard()
        elif stale := sorted(set(self._pool.in_flight().tolist()).intersection(ids)):
            self._pool.take(stale, None)
        self._params |= reset_param or {}
        self._finished.difference_update(ids)
        self._reset(ids, whole_games=ids)

    def step(self, actions: Mapping[int, Any]) -> dict[int, Any]:
        """Step the envs named. In async mode the timesteps may be those of others."""
        self._check_closed()
        pool, ids = self._pool, as_env_ids(list(actions), self._env_num)
        if idle := [each for each in ids if each not in self._ready_obs]:
            raise ValueError(f"envs {idle} await no action: they are unknown, busy or finished")
        values = list(actions.values())
        if self._discrete:
            values = [np.asarray(each).item() for each in values]
        lock_step = self._batch_size == self._env_num
        whole = lock_step and ids == list(range(self._env_num))
        if whole:
            pool.begin(Steps(values))
        else:
            pool.send(values, ids)
        for env_id in ids:
            del self._ready_obs[env_id]
        if whole:
            return self._timesteps(cast(Rows, pool.finish("step", None)))
        if not len(pool.in_flight()):
            raise NotInFlightError("step() needs at least one action")
        timesteps: dict[int, Any] = {}
        # A collector can use neither an empty result nor an empty `ready_obs`.
        while not (timesteps and self._ready_obs) and (coming := len(pool.in_flight())):
            count = min(self._batch_size, coming)
            rows = pool.take(ids if lock_step else count, None)
            timesteps |= self._timesteps(rows)
        return timesteps

    def enable_save_figure(self, env_id: int, figure_path: str) -> None:
        """Call this env's own `enable_save_figure`."""
        self._call_method(env_id, "enable_save_figure", figure_path)

    def reward_shaping(self, env_id: int, transitions: list[Any]) -> object:
        """Return what this env's own `reward_shaping` makes of the transitions."""
        return self._call_method(env_id, "reward_shaping", transitions)

    def stats(self, reset: bool = False) -> Stats:
        """See `shmvec.AsyncVectorEnv.stats`."""
        self._check_closed()
        return self._pool.stats(reset)

    def random_action(self) -> dict[int, Any]:
        """Return a random action for each env that awaits one, by id."""
        return {
            env_id: cast(Space[Any], self.action_space).sample() for env_id in self.ready_obs_id
        }

    def close(self, timeout: float | None = None) -> None:
        """Close the envs and end the workers. `launch` starts new ones."""
        if not self._closed:
            self._pool.close(timeout)
            self._closed = True
            self._ready_obs.clear()
            self._finished.clear()

    def _call(
        self, env_ids: Sequence[int], label: str, *call: object, method: Method | None = None
    ) -> list[Any]:
        self._check_closed()
        return Members(self._pool).each(
            _in_worker.on_ding_env, env_ids, label, *call, method=method
        )

    def _call_method(self, env_id: int, name: str, *args: object) -> object:
        method = None if name == "reward_shaping" else Method(name, bool(args))
        return self._call([env_id], name, _in_worker.call_method, name, args, {}, method=method)[0]

    def _reset(self, env_ids: list[int], whole_games: list[int]) -> None:
        arguments = []
        for env_id in env_ids:
            seed, params = self._seeds.get(env_id), self._params.get(env_id)
            if self._task is None:
                own = {"seed": seed, "dynamic_seed": self._dynamic_seed, "params": params}
            else:
                own = self._task.reset_arguments(seed) if env_id in whole_games else {}
                own |= params or {}
            arguments.append(own)
        for env_id in whole_games:
            self._returns[env_id] = 0.0
        self._pool.send_reset(Resets(each=arguments), env_ids)
        rows = self._pool.take(env_ids, None)
        for env_id, obs in zip(env_ids, cast(Sequence[object], rows.obs), strict=True):
            self._seeds.pop(env_id, None)  # only a reset that succeeds uses a seed up
            self._ready_obs[env_id] = self._as_observation(obs)

    def _timesteps(self, rows: Rows) -> dict[int, Any]:
        timesteps, again, whole_games = {}, [], []
        is_atari = self._task is not None and self._task.is_atari
        own, losses, observations = rows.as_unbatched(), rows.lost(), cast(Sequence[Any], rows.obs)
        for row, env_id in enumerate(rows.env_ids.tolist()):
            obs, reward, info = observations[row], own.rewards[row], own.infos[row]
            terminated, truncated = rows.terminated.item(row), rows.truncated.item(row)
            lost = losses is not None and losses.item(row)
            players = info.pop(_in_worker.PLAYERS, None)
            if any(each.get("abnormal") for each in players or [info]):
                # The env's own word. It awaits no action until the caller resets it.
                timesteps[env_id] = BaseEnvTimestep(obs, reward, terminated, players or info)
                continue
            obs, done = self._as_observation(obs), terminated or truncated
            unclipped = info["reward"] if is_atari and not lost else reward
            self._returns[env_id] += np.sum(unclipped, dtype=float)
            if self._task is not None or lost:
                reward = np.array([reward], np.float32)
            info["env_id"] = env_id
            timesteps[env_id] = BaseEnvTimestep(obs, reward, done, players or info)
            if not done:
                self._ready_obs[env_id] = obs
                continue
            info.setdefault("eval_episode_return", np.array([self._returns[env_id]], np.float32))
            if lost:
                info["abnormal"] = True  # collectors then drop the episode
            self._episodes[env_id] += not lost
            if self._episodes[env_id] >= self._episode_num and not lost:
                self._finished.add(env_id)
            elif self._cfg["auto_reset"]:
                again.append(env_id)
                if not is_atari or truncated or info["terminated"]:
                    whole_games.append(env_id)
        if again:
            self._reset(again, whole_games)
        return timesteps

    def _as_observation(self, obs: object) -> object:
        """The evaluator cannot turn a bare scalar into a tensor."""
        return np.array([obs]) if self._task is not None and np.isscalar(obs) else obs


ENV_MANAGER_REGISTRY.register("shmvec", PoolEnvManager, force_overwrite=True)
