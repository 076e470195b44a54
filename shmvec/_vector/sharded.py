"""`ShardedVectorEnv`: several vector envs as one. To the pool, each is one env; see in_shard.py."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from shmvec._base import arguments, infos
from shmvec._base import leaves as batch_rows
from shmvec._base.arguments import EnvIds, Options, Seed
from shmvec._base.batch import Batch
from shmvec._base.checks import check_count, check_env_ids, check_timeout, listed
from shmvec._base.errors import NotInFlightError, add_note, blame, lost_envs, name_envs
from shmvec._base.trees import Array, Leaf, Tree
from shmvec._engine.pool.options import Threaded
from shmvec._engine.pool.pool import ResetArguments
from shmvec._engine.pool.reader import Rows
from shmvec._engine.pool.stats import Stats
from shmvec._engine.transport.ray_options import RayBackend
from shmvec._engine.wire.actions import LeafBatches
from shmvec._snapshot import pools
from shmvec._snapshot.stored import Snapshot
from shmvec._vector import in_shard, spaces
from shmvec._vector.env import AsyncVectorEnv, StepResult

_GymnasiumBase: Any = VectorEnv
_PER_ROW = ("steps", "restarts", "step_seconds", "reset_seconds", "slowest_seconds", "worker_of")


# skrl tells a vector env by its direct bases.
class ShardedVectorEnv(AsyncVectorEnv, _GymnasiumBase):  # type: ignore[misc]
    """Runs Gymnasium vector envs in parallel, and joins their rows.

    Ids are those of rows. First-k stepping and calls that change anything work in whole shards.
    An integer seed gives a shard `seed + its first row`.

    Args:
        vector_env_fns: One function for each shard, which builds a vector env. Shards may differ
            in size, but not in their spaces or autoreset mode.
        Others: As for `AsyncVectorEnv`, with a shard in the place of an env.
    """

    _noun = "shard"
    _kind: Any = in_shard.Shard  # what stands for a shard in its worker

    def __init__(
        self,
        vector_env_fns: Iterable[Callable[[], VectorEnv[Any, Any, Any]]],
        *,
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        max_concurrency: int | None = None,
        num_workers: int | None = None,
        backend: str | RayBackend = "shm",
        on_error: str = "raise",
        step_timeout: float | None = None,
        threaded: Threaded = False,
        self_contained: bool | None = None,
    ) -> None:
        factories = listed(vector_env_fns)
        shards = [self._in_worker(x) if callable(x) else x for x in factories]
        super().__init__(
            shards,
            *(shared_memory, copy, context),
            max_concurrency=max_concurrency,
            num_workers=num_workers,
            backend=backend,
            on_error=on_error,
            step_timeout=step_timeout,
            threaded=threaded,
            self_contained=self_contained,
        )
        self.env_fns = factories

    def _in_worker(self, factory: Callable[[], Any]) -> Any:
        return functools.partial(self._kind, factory)

    def _attach(self) -> None:
        shards, pool = self._pool.descriptions, self._pool
        self._sizes = sizes = np.array([shard.metadata.size for shard in shards])
        self._starts = np.concatenate([[0], sizes.cumsum()])
        self._shard_of = np.repeat(np.arange(len(sizes)), sizes)
        self._width, self.num_envs = int(sizes.max()), int(sizes.sum())
        self._all_shards = range(len(sizes))
        self._meant_to_stay: Array | None = None  # the rows outside the last reset's mask
        self.autoreset_mode = _common_mode([shard.metadata.metadata for shard in shards])
        self.metadata = {**shards[0].metadata.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = shards[0].render_mode
        self.single_action_space = spaces.action_space_of(shards)
        self.single_observation_space = spaces.observation_space_of(shards, "same")
        self._tree = Tree(self.single_observation_space)
        self._split = arguments.ActionSplitter(self.single_action_space)
        self._check_actions = functools.partial(_by_shard, self._split, sizes.tolist(), self._width)
        places = [(self._width, start) for start in self._starts[:-1].tolist()]
        pool.call(self._kind.set_place, self._all_shards, places, "construction", "the place")
        scalars = [Leaf((), (), np.dtype(kind)) for kind in self._kind.COLUMNS]
        pool.attach(
            _blocks([*self._tree.leaves, *scalars], self._width),
            _blocks(Tree(self.single_action_space).leaves, self._width),
            self.autoreset_mode.value,
            copy=bool(self.copy),
            shared=bool(self.shared_memory),
            detailed=False,
        )
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    @property
    def in_flight(self) -> Array:
        return self._rows_of(self._pool.in_flight())

    def reset(self, *, seed: Seed = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        with self._naming_rows():
            return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> StepResult:
        try:  # `_naming_rows`, which would cost a step ten microseconds
            if "step" in self._own_halves:
                return super().step(actions)
            self._require_idle("step")
            return self._as_step(self._pool.step_all(self._check_actions(actions, self.num_envs)))
        except Exception as error:
            self._name_rows(error)
            raise

    def send_reset(self, env_ids: EnvIds = None, seed: Seed = None, options: Any = None) -> None:
        """See `AsyncVectorEnv.send_reset`. The ids must be those of whole shards."""
        self._require_idle("send_reset")
        if isinstance(options, Mapping) and "reset_mask" in options:
            raise ValueError("send_reset chooses its envs by env_ids, not by a reset_mask")
        shards, order = self._whole_shards(env_ids)
        seeds = self._seeds(seed, shards, order)
        with self._naming_rows():
            self._pool.send_resets(shards, [{"seed": each, "options": options} for each in seeds])

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """See `AsyncVectorEnv.send`. The ids must be those of whole shards."""
        self._require_idle("send")
        shards, order = self._whole_shards(env_ids)
        blocks = _by_shard(
            self._split, self._sizes[shards].tolist(), self._width, actions, 0, order
        )
        with self._naming_rows():
            self._pool.send_steps(blocks, shards)

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        """Return whole shards, oldest first: as many as it takes to be sure of `k` rows."""
        self._require_idle("recv")
        check_count("k", k, minimum=0)
        check_timeout(timeout)
        with self._naming_rows():
            count = k and self._shards_for(k)
            if count is not None and count > len(self._pool.in_flight()) > 0:
                raise NotInFlightError(
                    f"cannot wait for {k} rows: only {len(self.in_flight)} are in flight"
                )
            return self._pool.recv(count, timeout, self._as_batch)

    def _is_ready(self, k: int) -> bool:
        with self._naming_rows():
            return super()._is_ready(k and self._shards_for(k))

    def _shards_for(self, k: int) -> int:
        coming = sorted(self._sizes[self._pool.in_flight()].tolist())
        return 1 + sum(total < k for total in itertools.accumulate(coming))

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Read an attribute of each row's env. A shard with no envs of its own answers for all."""
        return self._for_rows(self._kind.call_for_rows, (name, (), {}), self._ids(env_ids))

    def _peek(self, name: str, env_ids: list[int]) -> list[Any]:
        return list(self._for_rows(self._kind.get_for_rows, (name,), env_ids))

    def _has(self, name: str) -> bool:
        self._require_idle("has_attr")
        each = [(name,)] * len(self._sizes)
        return all(self._pool.call(self._kind.has, self._all_shards, each, "has_attr"))

    def _for_rows(self, function: Any, given: tuple[Any, ...], ids: list[int]) -> tuple[Any, ...]:
        self._require_idle("get_attr")
        shards = list(dict.fromkeys(self._shard_of[ids].tolist()))
        with self._naming_rows():
            found = self._pool.call(
                function, shards, [given] * len(shards), f"get_attr({given[0]!r})"
            )
        by_row = dict(zip(self._rows_of(shards).tolist(), self._called(found), strict=True))
        return tuple(by_row[row] for row in ids)

    def call_on(self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """See `AsyncVectorEnv.call_on`. The ids must be those of whole shards."""
        self._require_idle("call_on")
        shards, order = self._whole_shards(env_ids)
        with self._naming_rows():
            found = self._called(self._pool.call(*self._method_call(name, args, kwargs, shards)))
        return found if order is None else tuple(found[at] for at in np.argsort(order))

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """See `AsyncVectorEnv.set_attr`. The ids must be those of whole shards."""
        self._require_idle("set_attr")
        shards, order = self._whole_shards(env_ids)
        values = arguments.value_for_each(values, int(self._sizes[shards].sum()))
        rows = iter(values if order is None else [values[at] for at in order])
        each = [(name, list(itertools.islice(rows, self._sizes[shard]))) for shard in shards]
        with self._naming_rows():
            self._pool.call(self._kind.set_for_rows, shards, each, f"set_attr({name!r})", name)

    def render(self) -> tuple[Any, ...]:
        """Return the frames of all shards."""
        return tuple(frame for frames in self._ask_shards("render") for frame in frames or ())

    def stats(self, reset: bool = False) -> Stats:
        """Each row has the figures of its shard."""
        stats = self._pool.stats(reset, self._noun)
        wide = {name: getattr(stats, name)[self._shard_of] for name in _PER_ROW}
        return dataclasses.replace(stats, **wide)

    def set_reset_options(
        self, options: Options | Sequence[Options], env_ids: EnvIds = None
    ) -> None:
        raise TypeError(
            f"a {self._noun} resets itself, so shmvec cannot give its resets options. Set them "
            "on it with set_attr or call."
        )

    def _take_snapshot(self, env_ids: EnvIds, check: bool) -> Snapshot:
        self._require_idle("snapshot")
        with self._naming_rows():
            return pools.take(self._pool, self._whole_shards(env_ids)[0], self._facts(), check)

    def _restore_snapshot(
        self, snapshot: Snapshot, env_ids: EnvIds, seed: object
    ) -> tuple[Any, dict[str, Any]]:
        self._require_idle("restore")
        shards, order = self._whole_shards(env_ids)
        seeds = self._seeds(pools.checked_seed(seed), shards, None)
        with self._naming_rows():
            pools.require_fit(snapshot, self._pool, shards, self._facts())
            batch = self._as_batch(pools.restore(snapshot, self._pool, shards, seeds))
        batch = batch if order is None else batch_rows.take(self._tree, batch, np.argsort(order))
        return batch.obs, batch.infos

    def _facts(self) -> dict[str, object]:
        return super()._facts() | {
            "kind of pool": self._noun,
            "largest number of rows": self._width,
        }

    def _ask_shards(self, name: str) -> list[Any]:
        self._require_idle(name)
        with self._naming_rows():
            each = [(name,)] * len(self._sizes)
            return self._pool.call(self._kind.ask, self._all_shards, each, name)

    def _finish(self, name: str, wait: Callable[[Any, Any], Any], timeout: float | None) -> Any:
        with self._naming_rows():
            return super()._finish(name, wait, timeout)

    def _method_call(self, name: str, args: Any, kwargs: Any, ids: Any = None) -> tuple[Any, ...]:
        ids = self._all_shards if ids is None else ids
        return self._kind.call_for_rows, *super()._method_call(name, args, kwargs, ids)[1:]

    def _called(self, results: list[Any]) -> tuple[Any, ...]:
        return tuple(itertools.chain(*results))

    def _reset_arguments(self, seed: Seed, options: Any) -> tuple[ResetArguments, list[int]]:
        seeds = self._seeds(seed, self._all_shards, None)
        mask, options = arguments.split_reset_mask(options, self.num_envs)
        # A shard that was never reset has no episodes to lose.
        begun = (self._pool.row_numbers > 0)[self._shard_of]
        self._meant_to_stay = None if mask is None else ~mask & begun
        if mask is None:
            return [{"seed": each, "options": options} for each in seeds], []
        masks = np.split(mask, self._starts[1:-1])
        each_shard = [
            {"seed": each, "options": options, "mask": own} if own.any() else None
            for each, own in zip(seeds, masks, strict=True)
        ]
        return each_shard, [shard for shard, own in enumerate(masks) if not own.all()]

    def _row_numbers(self) -> Array:
        return self._pool.row_numbers[self._shard_of]

    def _seeds(self, seed: Seed, shards: Sequence[int], order: Array | None) -> list[Any]:
        if seed is None or isinstance(seed, numbers.Integral):
            return arguments.seeds_for(seed, self._starts[list(shards)].tolist())
        listed_seeds = arguments.seeds_for(seed, self._rows_of(shards).tolist())
        rows = iter(listed_seeds if order is None else [listed_seeds[at] for at in order])
        return [list(itertools.islice(rows, self._sizes[shard])) for shard in shards]

    def _whole_shards(self, env_ids: EnvIds) -> tuple[list[int], Array | None]:
        """Return the shards, and if the ids are not in their rows' order, the order that is."""
        if env_ids is None:
            return list(self._all_shards), None
        if not arguments.is_id_array(env_ids):
            env_ids = np.array(arguments.as_env_ids(env_ids, self.num_envs), np.int64)
        owners = self._shard_of.take(env_ids, mode="clip")
        runs = owners[np.flatnonzero(np.diff(owners, prepend=-1))]
        shards = list(dict.fromkeys(runs.tolist()))
        rows = self._rows_of(shards)
        if np.array_equal(rows, env_ids):
            return shards, None
        check_env_ids(env_ids.tolist(), self.num_envs)
        if len(rows) != len(env_ids):
            missing = np.setdiff1d(rows, env_ids)
            raise ValueError(
                f"these ids split {self._noun} {self._shard_of[missing[0]]}, which can only be "
                f"taken whole: they lack {name_envs(missing.tolist())}"
            )
        by_id = np.argsort(env_ids)
        return shards, by_id[np.searchsorted(env_ids, rows, sorter=by_id)]

    def _rows_of(self, shards: Iterable[int]) -> Array:
        ranges = [np.arange(self._starts[each], self._starts[each + 1]) for each in shards]
        return np.concatenate([np.arange(0), *ranges])

    @contextlib.contextmanager
    def _naming_rows(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._name_rows(error)
            raise

    def _name_rows(self, error: Exception) -> None:
        if "env_ids" in vars(error) and "_names_rows" not in vars(error):
            shards, lost = vars(error)["env_ids"], self._rows_of(lost_envs(error)).tolist()
            blame(error, self._rows_of(shards).tolist(), lost)
            add_note(error, f'Above, "env" means {self._noun}. `env_ids` holds its rows.')
            vars(error)["_names_rows"] = True

    def _as_reset(self, rows: Rows) -> tuple[Any, dict[str, Any]]:
        obs, _, _, _, self._first, batched = self._joined(rows, repeats=~rows.first)
        if self._own_rewards is not None:
            self._own_rewards.note_all(np.zeros(self.num_envs))
        # A shard that was rebuilt can only be reset whole, which costs its other rows' episodes.
        if self._meant_to_stay is not None and (lost := self._first & self._meant_to_stay).any():
            batched |= {"restarted": lost, "_restarted": lost.copy()}
        return obs, batched

    def _as_step(self, rows: Rows) -> StepResult:
        obs, rewards, terminated, truncated, self._first, batched = self._joined(rows)
        return obs, rewards, terminated, truncated, batched

    def _as_batch(self, rows: Rows) -> Batch:
        return Batch(self._rows_of(rows.env_ids), *self._joined(rows))

    def _joined(
        self, rows: Rows, repeats: Array | None = None
    ) -> tuple[Any, Array, Array, Array, Array, dict[str, Any]]:
        """`repeats` marks the shards that a reset left alone."""
        sizes = self._sizes[rows.index].tolist()
        parts, count = _unpadded(rows.obs, sizes, self._width), len(self._tree.leaves)
        rewards, terminated, truncated, first, *_ = columns = parts[count:]
        batched = self._joined_infos(rows, sizes, columns) if rows.blocks or rows.extras else {}
        if repeats is not None:
            first[np.repeat(repeats, sizes)] = False
        self._label(batched, columns)
        if len(sizes) == len(self._sizes):
            self._over = self._awaiting_reset(columns)
        if self._own_rewards is not None:
            self._own_rewards.note(self._rows_of(rows.index), rewards)
        return self._tree.unflatten(parts[:count]), rewards, terminated, truncated, first, batched

    def _joined_infos(self, rows: Rows, sizes: list[int], columns: list[Array]) -> dict[str, Any]:
        own_infos = rows.env_infos()
        parts = [own.get(in_shard.INFOS, [{}])[0] for own in own_infos]
        is_lost, starts = ["restarted" in own for own in own_infos], np.cumsum([0, *sizes])
        for at in itertools.compress(range(len(sizes)), is_lost):
            final = rows.finals().get(at)
            own = [column[starts[at] : starts[at + 1]] for column in columns]
            self._as_lost(own, None if final is None else final[0][len(self._tree.leaves) :])
            parts[at] = parts[at] | self._lost_infos(own[2], final)
        return infos.concatenate(parts, sizes) if any(parts) else {}

    def _as_lost(self, columns: list[Array], before: Sequence[Array] | None) -> None:
        """End the episodes that a lost shard's rows were in. No action reached any row.

        In same-step mode the columns are those of its new start, and it had others `before`.
        """
        rewards, terminated, truncated, first, *_ = columns
        playing = (columns if before is None else before)[4][: len(first)]
        rewards[:], terminated[:], truncated[:], first[:] = 0, False, playing, ~playing

    def _awaiting_reset(self, columns: list[Array]) -> Array:
        return (
            columns[2] | ~columns[4]
            if self.autoreset_mode is AutoresetMode.DISABLED
            else columns[4][:0]
        )

    def _label(self, batched: dict[str, Any], columns: list[Array]) -> None:
        """Add the infos that a subclass keeps in `COLUMNS`."""

    def _lost_infos(self, ended: Array, final: Any) -> dict[str, Any]:
        each_row: list[dict[str, Any]] = [{"restarted": True} for _ in ended]
        for row in () if final is None else ended.nonzero()[0]:
            last = self._tree.unflatten([x[row] for x in final[0][: len(self._tree.leaves)]])
            each_row[row] = {"final_obs": last, "final_info": {"restarted": True}} | each_row[row]
        return infos.merge(len(ended), enumerate(each_row))


class _Block(gym_spaces.Box):
    """Tells the ring a shape and a dtype, without the memory that a Box's bounds take."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._shape, self.dtype = shape, dtype


def _blocks(leaves: list[Leaf], width: int) -> Any:
    return gym_spaces.Tuple(
        gym_spaces.Space() if leaf.dtype is None else _Block((width, *leaf.shape), leaf.dtype)
        for leaf in leaves
    )


def _common_mode(metadata: list[dict[str, Any]]) -> AutoresetMode:
    modes = [
        AutoresetMode(each.get("autoreset_mode", AutoresetMode.NEXT_STEP)) for each in metadata
    ]
    for shard, mode in enumerate(modes):
        if mode is not modes[0]:
            raise ValueError(
                f"the shards' autoreset modes must agree, but shard 0 has {modes[0].value} and "
                f"shard {shard} has {mode.value}"
            )
    return modes[0]


def _by_shard(
    split: arguments.ActionSplitter,
    sizes: list[int],
    width: int,
    actions: Any,
    _: int,
    order: Array | None = None,
) -> LeafBatches:
    """Return each leaf of the actions with a padded block for each shard."""
    checked = split(actions, sum(sizes))
    blocks: list[Any] = []
    for leaf, fixed in zip(
        checked.leaves if type(checked) is LeafBatches else [checked], split.fixed, strict=True
    ):
        rows = np.asarray(leaf) if fixed else leaf
        if order is not None:
            rows = rows[order] if fixed else [rows[at] for at in order]
        if fixed and len(rows) == len(sizes) * width:
            blocks.append(rows.reshape(len(sizes), width, *rows.shape[1:]))
            continue
        bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
        if not fixed:
            blocks.append([tuple(rows[start:stop]) for start, stop in bounds])
        else:
            blocks.append(np.stack([in_shard.padded(rows[a:b], width) for a, b in bounds]))
    return LeafBatches(blocks)


def _unpadded(leaves: Sequence[Any], sizes: list[int], width: int) -> list[Any]:
    """Join each leaf's blocks, without a copy if only the last is padded."""
    total, gapless = sum(sizes), min(sizes[:-1], default=width) == width
    joined: list[Any] = []
    for blocks in leaves:
        if gapless and type(blocks) is np.ndarray:
            joined.append(blocks.reshape(len(sizes) * width, *blocks.shape[2:])[:total])
        else:
            parts = [block[:size] for block, size in zip(blocks, sizes, strict=True)]
            is_array = type(blocks) is np.ndarray
            joined.append(np.concatenate(parts) if is_array else tuple(itertools.chain(*parts)))
    return joined
