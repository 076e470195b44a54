"""`ShardRows`: a source over a pool whose envs are shards. It joins their blocks of rows."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._base import infos as batching
from shmvec._base.arguments import (
    ActionSplitter,
    EnvIds,
    LeafBatches,
    Seed,
    as_env_ids,
    is_id_array,
    seeds_for,
)
from shmvec._base.checks import check_env_ids
from shmvec._base.errors import (
    NotInFlightError,
    ShmvecError,
    add_note,
    blame,
    is_interrupt,
    lost_envs,
    name_envs,
)
from shmvec._base.infos import Infos
from shmvec._base.leaves import take_leaf
from shmvec._base.rows import Rows, Unbatched
from shmvec._base.source import USUAL, IdList, Keywords, Resets, Steps, Terms
from shmvec._base.trees import Array, Tree
from shmvec._engine import Call, Outcome, Pool
from shmvec._vector import in_shard

_Masks: TypeAlias = "tuple[Array, Array] | None"  # the rows to reset, and those that are to stay
_Method = TypeVar("_Method", bound=Callable[..., object])


def naming_rows(method: _Method) -> _Method:
    """The pool's errors name shards, and users know rows. The object must have `on_error`."""

    @functools.wraps(method)
    def named(self: ShardRows, *args: object) -> object:
        try:
            return method(self, *args)
        except BaseException as error:
            self.on_error(error)
            raise

    return cast(_Method, named)


class ShardRows:
    """A shard makes its own autoresets, so the terms of a request do not reach it."""

    NOUN = "shard"

    def __init__(self, pool: Pool, observation_space: object, action_space: object) -> None:
        self.pool, self.spec = pool, pool.spec._replace(resets_itself=True)
        self.sizes = np.array([shard.metadata.size for shard in pool.descriptions])
        self.starts = np.concatenate([[0], self.sizes.cumsum()])
        self.shard_of = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self.width, self.tree = int(self.sizes.max()), Tree(observation_space)
        self._split, self._all_sizes = ActionSplitter(action_space), self.sizes.tolist()
        self._everyone = np.arange(len(self.shard_of))
        self._is_even = self.tree.is_fixed and min(self._all_sizes) == self.width  # no padding
        self._begun: _Masks = None  # of a reset that awaits its `finish`

    @property
    def row_counts(self) -> Array:
        return self.pool.row_counts[self.shard_of]

    @naming_rows
    def step(self, actions: object, terms: Terms = USUAL) -> Rows:
        return self.joined(self.pool.step(self._blocks(actions, self._all_sizes, None)))

    @naming_rows
    def reset(self, resets: Resets) -> Rows:
        masks = self._masks_of(resets)
        return self._as_reset(self.pool.reset(self._for_shards(resets)), masks)

    @naming_rows
    def begin(self, request: Steps | Resets | Call) -> None:
        if isinstance(request, Steps):
            request = Steps(self._blocks(request.actions, self._all_sizes, None))
        masks = self._masks_of(request) if isinstance(request, Resets) else None
        self.pool.begin(self._for_shards(request) if isinstance(request, Resets) else request)
        self._begun = masks

    @naming_rows
    def finish(self, name: str, timeout: float | None) -> Rows | Outcome:
        result = self.pool.finish(name, timeout)
        if isinstance(result, Outcome):
            return Outcome(result.get())
        return self._as_reset(result, self._begun) if name == "reset" else self.joined(result)

    @naming_rows
    def send(self, actions: object, env_ids: IdList, terms: Terms = USUAL) -> None:
        shards, order = self.whole_shards(env_ids)
        self.pool.send(self._blocks(actions, self.sizes[shards].tolist(), order), shards)

    @naming_rows
    def send_reset(self, resets: Resets, env_ids: IdList | None, terms: Terms = USUAL) -> None:
        shards, order = self.whole_shards(env_ids)
        each = [
            {"seed": x, "options": resets.options} for x in self.seeds(resets.seed, shards, order)
        ]
        self.pool.send_reset(Resets(each=each), shards)

    @naming_rows
    def take(self, count: int | None, timeout: float | None) -> Rows:
        """Return whole shards, oldest first: as many as it takes to be sure of so many rows."""
        shards = count and self._shards_for(count)
        if shards is not None and shards > len(self.pool.in_flight()) > 0:
            raise NotInFlightError(
                f"cannot wait for {count} rows: only {len(self.in_flight())} are in flight"
            )
        rows = self.pool.take(shards, timeout)
        return self.joined(rows, self.rows_of(rows.env_ids))

    def in_flight(self) -> Array:
        return self.rows_of(self.pool.in_flight())

    @naming_rows
    def is_ready(self, count: int) -> bool:
        return self.pool.is_ready(count and self._shards_for(count))

    async def changed(self) -> None:
        await self.pool.changed()

    # From rows to shards.

    def whole_shards(self, env_ids: EnvIds) -> tuple[list[int], Array | None]:
        """Return the shards, and if the ids are not in their rows' order, the order that is."""
        if env_ids is None:
            return list(range(len(self.sizes))), None
        if not is_id_array(env_ids):
            env_ids = np.array(as_env_ids(env_ids, len(self.shard_of)), np.int64)
        owners = self.shard_of.take(env_ids, mode="clip")
        runs = owners[np.flatnonzero(np.diff(owners, prepend=-1))]
        shards = list(dict.fromkeys(runs.tolist()))
        rows = self.rows_of(shards)
        if np.array_equal(rows, env_ids):
            return shards, None
        check_env_ids(env_ids.tolist(), len(self.shard_of))
        if len(rows) != len(env_ids):
            missing = np.setdiff1d(rows, env_ids)
            raise ValueError(
                f"these ids split {self.NOUN} {self.shard_of[missing[0]]}, which can only be "
                f"taken whole: they lack {name_envs(missing.tolist())}"
            )
        by_id = np.argsort(env_ids)
        return shards, by_id[np.searchsorted(env_ids, rows, sorter=by_id)]

    def by_shard(
        self, values: Sequence[Any], shards: Sequence[int], order: Array | None
    ) -> list[list[Any]]:
        rows = iter(values if order is None else [values[at] for at in order])
        return [list(itertools.islice(rows, self.sizes[shard])) for shard in shards]

    def seeds(self, seed: Seed, shards: Sequence[int], order: Array | None) -> list[Any]:
        if seed is None or isinstance(seed, numbers.Integral):
            return seeds_for(seed, self.starts[list(shards)].tolist())
        return self.by_shard(seeds_for(seed, self.rows_of(shards).tolist()), shards, order)

    def _masks_of(self, resets: Resets) -> _Masks:
        """A shard that was never reset has no episodes to lose."""
        mask = resets.mask
        return None if mask is None else (mask.copy(), ~mask & (self.row_counts > 0))

    def _for_shards(self, resets: Resets) -> Resets:
        seeds, mask = self.seeds(resets.seed, range(len(self.sizes)), None), resets.mask
        each: list[Keywords] = [{"seed": seed, "options": resets.options} for seed in seeds]
        if mask is None:
            return Resets(each=each)
        masks = np.split(mask, self.starts[1:-1])
        return Resets(
            mask=np.array([own.any() for own in masks]),
            each=[{**x, "mask": own} for x, own in zip(each, masks, strict=True)],
            in_part=[shard for shard, own in enumerate(masks) if not own.all()],
        )

    def _blocks(self, actions: object, sizes: list[int], order: Array | None) -> LeafBatches:
        """Return each leaf of the actions with a padded block for each shard."""
        blocks: list[object] = []
        for leaf in self._split.leaves(actions, sum(sizes)):
            rows = leaf if order is None else take_leaf(leaf, order)
            if type(rows) is np.ndarray and len(rows) == len(sizes) * self.width:
                blocks.append(rows.reshape(len(sizes), self.width, *rows.shape[1:]))
                continue
            parts = [rows[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(sizes)])]
            if type(rows) is np.ndarray:
                blocks.append(np.array([in_shard.padded(each, self.width) for each in parts]))
            else:
                blocks.append(parts)
        return LeafBatches(blocks)

    def _shards_for(self, count: int) -> int:
        coming = sorted(self.sizes[self.pool.in_flight()].tolist())
        return 1 + sum(total < count for total in itertools.accumulate(coming))

    # From shards to rows.

    def rows_of(self, shards: Iterable[int]) -> Array:
        ranges = [np.arange(self.starts[each], self.starts[each + 1]) for each in shards]
        return np.concatenate([np.arange(0), *ranges])

    def on_error(self, error: BaseException) -> None:
        if is_interrupt(error):  # it may have taken rows that the pool had given
            with contextlib.suppress(ShmvecError):
                self.pool.adopt(
                    range(len(self.sizes)), [{"needs_reset": "was interrupted"}] * len(self.sizes)
                )
        elif "env_ids" in vars(error) and "_names_rows" not in vars(error):
            shards, lost = vars(error)["env_ids"], self.rows_of(lost_envs(error)).tolist()
            blame(error, self.rows_of(shards).tolist(), lost)
            add_note(error, f'Above, "env" means {self.NOUN}. `env_ids` holds its rows.')
            vars(error)["_names_rows"] = True

    def joined(self, blocks: Rows, env_ids: Array | None = None) -> Rows:
        sizes = self._all_sizes if env_ids is None else self.sizes[blocks.env_ids].tolist()
        own, count = cast(Unbatched, blocks.unbatched), len(self.tree.leaves)
        parts = cast("list[Any]", blocks.obs)
        if self._is_even:
            obs = [x.reshape((len(sizes) * self.width, *x.shape[2:])) for x in parts[:count]]
            columns = list(map(np.ndarray.ravel, parts[count:]))
        else:
            parts = _unpadded(parts, sizes, self.width)
            obs, columns = parts[:count], parts[count:]
        ids = self._everyone if env_ids is None else env_ids
        rewards, terminated, truncated, first = columns[:4]
        rows = Rows(ids, self.tree.unflatten(obs), rewards, terminated, truncated, first, {})
        if blocks.restarted is not None or any(own.infos):
            self._add_infos(rows, blocks, sizes, columns)
        if blocks.idle is not None:  # a reset has left these shards alone
            first[np.repeat(blocks.idle, sizes)] = False
        self._complete(rows, columns)
        return rows

    def _complete(self, rows: Rows, columns: list[Array]) -> None:
        """Add what follows from the columns after `first`."""
        if self.spec.autoreset is AutoresetMode.DISABLED:
            rows.stopped = rows.truncated | ~columns[4]

    def _as_reset(self, blocks: Rows, masks: _Masks) -> Rows:
        rows = self.joined(blocks)
        rows.finals = None
        rows.clear_step()
        if masks is not None:
            mask, meant_to_stay = masks
            repeats = ~(rows.first | mask)
            rows.idle = repeats if rows.idle is None else rows.idle | repeats
            # A rebuilt shard can only be reset whole, which costs its other rows' episodes.
            if (lost := rows.first & meant_to_stay).any():
                rows.restarted = lost
        return rows

    def _add_infos(self, rows: Rows, blocks: Rows, sizes: list[int], columns: list[Array]) -> None:
        own, starts = cast(Unbatched, blocks.unbatched), np.cumsum([0, *sizes])
        parts: list[Infos] = [info.get(in_shard.INFOS, [{}])[0] for info in own.infos]
        if blocks.restarted is not None:
            rows.restarted = np.repeat(blocks.restarted, sizes)
        for at, info in enumerate(own.infos):
            span = slice(starts[at], starts[at + 1])
            for name, mask in zip(
                ("idle", "restarted"), info.get(in_shard.MASKS, ()), strict=False
            ):
                if mask is not None:
                    if getattr(rows, name) is None:
                        setattr(rows, name, np.zeros(starts[-1], np.bool_))
                    getattr(rows, name)[span] |= mask
            if blocks.restarted is not None and blocks.restarted[at]:
                before = own.finals[at][0] if at in own.finals else None
                self._as_lost(
                    [x[span] for x in columns], before and before[len(self.tree.leaves) :]
                )
                parts[at] = parts[at] | self._lost_finals(rows.truncated[span], before)
        rows.infos = batching.concatenate(parts, sizes) if any(parts) else {}
        if self.spec.autoreset is AutoresetMode.SAME_STEP:
            rows.split_finals()

    def _as_lost(self, columns: list[Array], before: Sequence[Array] | None) -> None:
        """End the episodes that a lost shard's rows were in. No action reached any row.

        In same-step mode the columns are those of its new start, and it had others `before`.
        """
        rewards, terminated, truncated, first, *_ = columns
        playing = (columns if before is None else before)[4][: len(first)]
        rewards[:], terminated[:], truncated[:], first[:] = 0, False, playing, ~playing

    def _lost_finals(self, ended: Array, before: Sequence[Any] | None) -> Infos:
        leaves = (before or ())[: len(self.tree.leaves)]
        finals = [
            (row, {"final_obs": self.tree.unflatten([x[row] for x in leaves]), "final_info": {}})
            for row in (np.flatnonzero(ended).tolist() if before else ())
        ]
        return batching.merge(len(ended), finals)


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
