"""`FiniteEpisodes`: one episode for each sample of a dataset."""

from __future__ import annotations

import copy
import dataclasses
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any, Final

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import create_empty_array

from shmvec._data.trees import Array, Tree, walk
from shmvec._errors import BadValueError, ResetNeededError, still_in_flight
from shmvec._pool.options import check_count, check_env_ids
from shmvec._vector import arguments
from shmvec._vector.batch import Batch
from shmvec._vector.env import StepResult
from shmvec.wrappers import _rows
from shmvec.wrappers._base import Wrapper, layers
from shmvec.wrappers._dataset import Shard
from shmvec.wrappers._pass import NO_SAMPLE, EpisodeResult, Pass

STATE_VERSION: Final = 1


class FiniteEpisodes(Wrapper):
    """Runs each sample of a dataset exactly once, on whichever env is free.

    Each episode starts with `env.reset(seed=seed + index, options={"sample": item})`. Rows carry
    `infos["sample_index"]` and `infos["active"]`, which is false for the padding of a lock-step
    batch.

    Args:
        envs: A shmvec vector env, in any autoreset mode.
        dataset: Any sequence or iterable. It is read lazily.
        to_reset: Maps an item to the keyword arguments of `reset`, in place of the above. If they
            hold no seed, `seed + index` is still added.
        rank: This process's shard: the indices that leave `rank` when divided by `world_size`.
        world_size: The number of shards.
    """

    _pads_rows = True

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        dataset: Any,
        *,
        to_reset: Callable[[Any], Mapping[str, Any]] | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        super().__init__(envs)
        if self._obstacle is not None:
            raise TypeError(
                f"FiniteEpisodes must reset and step single envs, which {self._obstacle} cannot. "
                "Put it on a shmvec.AsyncVectorEnv, with only shmvec wrappers between."
            )
        if any(isinstance(layer, FiniteEpisodes) for layer in layers(envs)):
            raise ValueError("these envs already follow a dataset, through another FiniteEpisodes")
        if to_reset is not None and not callable(to_reset):
            raise TypeError(f"to_reset must be a function, not {to_reset!r}")
        self._shard = Shard(dataset, rank, world_size)
        self._to_reset = to_reset
        self._tree = Tree(envs.single_observation_space)
        self._action_tree = Tree(envs.single_action_space)
        self._split = arguments.ActionSplitter(envs.single_action_space)
        self._pass: Pass | None = None
        self._seed: int | None = None
        self._results: dict[int, EpisodeResult] = {}
        self._resuming = False
        self._in_flight: set[int] = set()
        self._held: dict[int, Batch] = {}  # same-step mode: last rows that wait for their reset
        self._shown: list[Any] = []  # each env's latest observation, leaf by leaf

    @property
    def exhausted(self) -> bool:
        """Whether every sample of this pass has finished."""
        return self._pass is not None and self._pass.exhausted

    @property
    def results(self) -> list[EpisodeResult]:
        """The finished episodes of this pass, in dataset order."""
        return [self._results[index] for index in sorted(self._results)]

    def state_dict(self) -> dict[str, Any]:
        """Return what it takes to resume this pass. Unfinished episodes will start again."""
        results = [dataclasses.asdict(result) for result in self.results]
        return {
            "version": STATE_VERSION,
            "seed": self._seed,
            **self._identity(),
            "results": results,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `reset` or `send_reset` resume a pass over the same dataset."""
        try:
            if state["version"] != STATE_VERSION:
                raise BadValueError(f"state version {state['version']} needs a newer shmvec")
            results = [EpisodeResult(**copy.deepcopy(each)) for each in state["results"]]
            seed, saved = state["seed"], {name: state[name] for name in self._identity()}
        except (KeyError, TypeError) as error:
            raise BadValueError(f"this is not a state of FiniteEpisodes: {error!r}") from error
        for name, value in self._identity().items():
            if None not in (value, saved[name]) and value != saved[name]:
                raise BadValueError(f"the state has {name}={saved[name]}, but here it is {value}")
        self._results = {result.index: result for result in results}
        self._seed, self._resuming, self._pass = seed, True, None

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start a pass. With a `reset_mask`, start the next samples of those envs instead."""
        mask, options = arguments.split_reset_mask(options, self.num_envs)
        ids = list(range(self.num_envs)) if mask is None else mask.nonzero()[0].tolist()
        if mask is None or self._pass is None:
            self._begin_pass(seed, options)
        self._require_idle(range(self.num_envs))
        self._start(ids)
        obs, *_, infos = self._lock_step_result()
        if mask is not None:
            current = self._current()
            infos["active"] = current.running.copy()
            infos["sample_index"] = np.where(current.running, current.index, NO_SAMPLE)
        return obs, infos

    def step(self, actions: Any) -> StepResult:
        """Step the envs that have a sample. The actions of the others are ignored."""
        self.send(actions)
        return self._lock_step_result()

    def send_reset(self, env_ids: Any = None, seed: Any = None, options: Any = None) -> None:
        """Start a pass. With `env_ids`, once a pass is on, start their next samples instead."""
        ids = self._checked_ids(env_ids)
        if env_ids is None or self._pass is None:
            self._begin_pass(seed, options)
        self._start(ids)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Step these envs. One that has finished starts its next sample, or else stays idle."""
        current, ids = self._current(), self._checked_ids(env_ids)
        checked = self._split(actions, len(ids))
        index = np.array(ids, np.intp)
        running = current.running[index]
        if running.all():
            self._step(actions, ids)
        else:
            rows = running.nonzero()[0]
            self._step(_rows.take_actions(self._action_tree, checked, rows), index[rows].tolist())
            self._start(index[~running].tolist())

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        """Return the first `k` rows, or fewer once fewer envs have work."""
        check_count("k", k, minimum=0)
        arguments.check_timeout(timeout)
        self._current()
        wanted = len(self._in_flight) if k is None else min(k, len(self._in_flight))
        if self._mode is not AutoresetMode.SAME_STEP:
            batch, _ = self._receive(wanted, timeout)
        else:
            batch = self._receive_same_step(wanted, timeout)
        self._in_flight.difference_update(batch.env_ids.tolist())
        return batch

    def _identity(self) -> dict[str, int | None]:
        shard = self._shard
        return {"rank": shard.rank, "world_size": shard.world_size, "size": shard.dataset_size()}

    def _begin_pass(self, seed: Any, options: Any) -> None:
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise TypeError(
                f"a pass takes one integer seed, to which each index is added: {seed!r}"
            )
        if self._resuming and seed not in (None, self._seed):
            raise ValueError(f"the pass being resumed has seed={self._seed}, not {seed}")
        results = self._results if self._resuming else {}
        samples = self._shard.begin(results)
        self.env._discard()
        if not self._resuming:
            self._seed = None if seed is None else int(seed)
        base, to_reset, options = self._seed, self._to_reset, dict(options or {})

        def to_kwargs(index: int, item: Any) -> Mapping[str, Any]:
            own = {"options": {**options, "sample": item}} if to_reset is None else to_reset(item)
            if not isinstance(own, Mapping):
                raise TypeError(f"to_reset must return keyword arguments for reset, not {own!r}")
            return own if base is None else {"seed": base + index, **own}

        self._pass = Pass(samples, to_kwargs, results, self.num_envs)
        self._results, self._resuming = results, False
        self._in_flight, self._held, self._shown = set(), {}, []

    def _current(self) -> Pass:
        if self._pass is None:
            raise ResetNeededError("call reset() or send_reset() first, to start a pass")
        if self._pass.failure is not None:
            raise ResetNeededError(
                "this pass has stopped at an error. Start again with reset(), or resume with "
                "load_state_dict(state_dict()) and then reset()."
            ) from self._pass.failure
        return self._pass

    def _checked_ids(self, env_ids: Any) -> list[int]:
        ids = arguments.as_env_ids(env_ids, self.num_envs)
        check_env_ids(ids, self.num_envs)
        self._require_idle(ids)
        return ids

    def _require_idle(self, env_ids: Any) -> None:
        if self._pass is not None and not self._in_flight.isdisjoint(env_ids):
            raise still_in_flight(self._in_flight.intersection(env_ids))

    def _step(self, actions: Any, env_ids: list[int]) -> None:
        if env_ids:
            self.env._send_steps(actions, env_ids, True)
            self._in_flight.update(env_ids)

    def _start(self, env_ids: list[int]) -> list[int]:
        """Reset those of these envs that have a sample or can get one, and return them."""
        current = self._current()
        current.hand_out(env_ids)
        ids = [env_id for env_id in env_ids if env_id in current.kwargs]
        if ids:
            self.env._send_resets(ids, [current.kwargs[env_id] for env_id in ids])
            current.start(ids)
            self._in_flight.update(ids)
        return ids

    def _receive(
        self, count: int, timeout: float | None, *, labelled: bool = True
    ) -> tuple[Batch, list[int]]:
        """Return some rows of the env beneath, and the envs whose episodes they end."""
        current = self._current()
        try:
            batch: Batch = self.env.recv(count, timeout)
            index = current.index[batch.env_ids] if labelled else None
            ended = current.account(batch)
        except BaseException as error:
            current.failure = error
            self._in_flight.clear()
            raise
        if index is not None:
            _label(batch.infos, index)
        return batch, ended

    def _receive_same_step(self, count: int, timeout: float | None) -> Batch:
        deadline = None if timeout is None else time.monotonic() + timeout
        parts: list[Batch] = []
        while True:
            left = None if deadline is None else max(deadline - time.monotonic(), 0.0)
            batch, ended = self._receive(count, left)
            ids = batch.env_ids.tolist()
            special = np.isin(ids, [*ended, *self._held])
            plain = (~special).nonzero()[0]
            done = [_rows.take(self._tree, batch, plain) if special.any() else batch]
            restarted = self._start(ended)
            for row in special.nonzero()[0]:
                single = _rows.take(self._tree, batch, np.array([row]))
                if ids[row] in restarted:
                    self._held[ids[row]] = single
                elif ids[row] in ended:
                    done.append(self._with_reset(single, None))
                else:
                    done.append(self._with_reset(self._held.pop(ids[row]), single))
            parts += done
            count -= sum(len(part.env_ids) for part in done)
            if count == 0 or left == 0.0:
                return _rows.join(self._tree, parts)

    def _with_reset(self, last: Batch, first: Batch | None) -> Batch:
        """Return an episode's last row with the next one's observation, if there is a next."""
        finals = _rows.single_observations(self._tree, last.obs, np.array([0]), 1)
        infos = {} if first is None else first.infos
        infos |= {"final_obs": finals, "final_info": last.infos}
        infos |= {"_final_obs": np.ones(1, np.bool_), "_final_info": np.ones(1, np.bool_)}
        infos |= {key: last.infos[key] for key in ("restarted", "_restarted") if key in last.infos}
        _label(infos, last.infos["sample_index"])
        return dataclasses.replace(last, obs=last.obs if first is None else first.obs, infos=infos)

    def _lock_step_result(self) -> StepResult:
        batch, size = self.recv(), self.num_envs
        ids = batch.env_ids
        self._shown = self._shown or _blank_leaves(self.single_observation_space, size)
        for shown, leaf in zip(self._shown, self._tree.flatten(batch.obs, "obs"), strict=True):
            if isinstance(shown, list):
                for env_id, item in zip(ids, leaf, strict=True):
                    shown[env_id] = item
            else:
                shown[ids] = leaf
        leaves = [tuple(each) if isinstance(each, list) else each.copy() for each in self._shown]
        infos = _rows.spread(batch.infos, ids, size)
        active = _rows.spread(np.ones(len(ids), np.bool_), ids, size)
        _label(infos, np.where(active, infos.get("sample_index", 0), NO_SAMPLE))
        rewards, terminated, truncated = (
            _rows.spread(each, ids, size)
            for each in (batch.rewards, batch.terminated, batch.truncated)
        )
        return self._tree.unflatten(leaves), rewards, terminated, truncated, infos


def _label(infos: dict[str, Any], index: Array) -> None:
    everyone = np.ones(len(index), np.bool_)
    infos["sample_index"], infos["_sample_index"] = index, everyone
    infos["active"], infos["_active"] = index != NO_SAMPLE, everyone.copy()


def _blank_leaves(space: Any, size: int) -> list[Any]:
    blanks: list[Any] = [create_empty_array(leaf, size) for _, leaf in walk(space)]
    return [
        each if isinstance(each, np.ndarray) else list(each or [None] * size) for each in blanks
    ]
