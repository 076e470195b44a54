"""Turn rows of the ring, and their extras, into `Rows` that belong to the caller."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Space
from gymnasium.vector.utils import concatenate, create_empty_array

from shmvec._base import infos as batching
from shmvec._base.errors import (
    BadValueError,
    NotPicklableError,
    blame,
    from_signal_handler,
    name_envs,
)
from shmvec._base.objects import pickling
from shmvec._base.rows import Rows, Unbatched
from shmvec._base.trees import Array, Ids, walk
from shmvec._engine.core import Core
from shmvec._engine.wire import info_columns, messages
from shmvec._engine.wire.messages import Extras, Restarted
from shmvec._engine.wire.ring import HOME_SLOT, REWARD_TYPES, Ring

_Opened: TypeAlias = dict[str, dict[int, Any]]  # extras by key, and then by row
_Finals: TypeAlias = dict[int, tuple[Any, Any]]


class Reader:
    """Reading changes nothing, so rows can be read again without one that turned out bad.

    Unless it `batches`, the rows are `unbatched`. Without `autoresets`, none has a final.
    """

    def __init__(
        self,
        core: Core,
        ring: Ring,
        observation_space: object,
        batches: bool,
        autoresets: bool = True,
    ) -> None:
        self._gather, self._ring, self._batches = core.gather, ring, batches
        self._reward_shape: tuple[int, ...] = ()
        self.columns = info_columns.InfoColumns(core, ring)
        self._tree = tree = ring.layout.observations
        self._everyone = np.arange(ring.layout.num_envs)
        spaces = dict(walk(observation_space))
        self._loose = [
            (at, _batcher(spaces[x.path])) for at, x in enumerate(tree.leaves) if x.dtype is None
        ]
        self._is_plain = tree.is_fixed and batches and (ring.finals is None or not autoresets)
        self._scalars = ring.rewards, ring.terminated, ring.truncated, ring.first
        self._at_home = *self._scalars, *(x for x in ring.observations[HOME_SLOT] if x is not None)

    def read(self, env_ids: Ids, lent: list[Any] | None, extras: dict[int, Extras]) -> Rows:
        """Return the rows of some envs or of all. Observations are `lent`, or in the home slot."""
        index = self._everyone if env_ids is None else env_ids
        if lent is None:
            rewards, terminated, truncated, first, *leaves = self._gather(self._at_home, env_ids)
            for leaf, _ in self._loose:
                leaves.insert(leaf, None)  # type: ignore[arg-type]
        else:
            rewards, terminated, truncated, first = self._gather(self._scalars, env_ids)
            leaves = lent
        obs = leaves[0] if self._tree.is_leaf else self._tree.unflatten(leaves)
        rows = Rows(index, obs, rewards, terminated, truncated, first, {})
        if extras or not self._is_plain:
            self._complete(rows, leaves, extras)
        elif self.columns.plans:
            if (infos := self.columns.read_usual(env_ids)) is None:
                self._complete(rows, leaves, extras)
            else:
                rows.infos = infos
        return rows

    def _complete(self, rows: Rows, leaves: list[Any], extras: dict[int, Extras]) -> None:
        opened, size = {}, len(rows.env_ids)
        if extras:
            ids = rows.env_ids.tolist()
            opened = self._opened(ids, {at: extras[x] for at, x in enumerate(ids) if x in extras})
        if opened or self._loose or self._reward_shape:
            self._add_pickled(rows, leaves, opened)
        blocks = self.columns.read(rows.env_ids) if self.columns.plans else ()
        infos, finals = opened.get(messages.INFO, {}), opened.get(messages.FINAL, {})
        if opened:
            rows.restarted = _restarted(size, infos, finals)
        if self._ring.finals is not None:
            finals |= self._finals_in_ring(rows.env_ids, self._ring.finals)
        if not self._batches:
            each = info_columns.per_env(size, blocks, infos)
            rewards = self._own_types(rows, opened.get(messages.REWARD, {}))
            rows.unbatched = Unbatched(each, finals, rewards, opened.get(messages.FLAGS, {}))
            return
        try:
            rows.infos = info_columns.batched(size, blocks, infos)
            if finals:
                ends = {
                    at: {"final_obs": x, "final_info": dict(y)} for at, (x, y) in finals.items()
                }
                rows.finals = batching.merge(size, sorted(ends.items()))
        except batching.ClashError as clash:
            bad = rows.env_ids[clash.rows].tolist()
            raise blame(BadValueError(f"{name_envs(bad)}: {clash}"), bad) from None

    def _finals_in_ring(self, env_ids: Array, finals: Array) -> _Finals:
        (ended,) = self._gather((self._ring.has_final,), env_ids)[0].nonzero()
        found: _Finals = {x: (finals[env_ids.item(x), ...].copy(), {}) for x in ended.tolist()}
        if found and self.columns.plans:
            blocks = self.columns.read(env_ids[ended] + len(finals))
            for row, info in zip(found, info_columns.per_env(len(found), blocks, {}), strict=True):
                found[row][1].update(info)
        return found

    def _own_types(self, rows: Rows, odd: dict[int, Any]) -> Array | list[Any]:
        """Return the rewards in the envs' own types, or as they are if they were all floats."""
        if rows.rewards.ndim > 1:
            return rows.rewards.astype(np.result_type(*map(np.asarray, odd.values() or [0.0])))
        codes = self._gather((self._ring.reward_types,), rows.env_ids)[0].tobytes()
        if not odd and not codes.strip(b"\0"):
            return rows.rewards
        pairs = enumerate(zip(codes, rows.rewards.tolist(), strict=True))
        return [odd[row] if row in odd else REWARD_TYPES[code](x) for row, (code, x) in pairs]

    def _add_pickled(self, rows: Rows, leaves: list[Any], opened: _Opened) -> None:
        pickled, places = opened.get(messages.OBS, {}), range(len(rows.env_ids))
        if self._ring.layout.checked:
            if self._reward_shape or messages.REWARD in opened:
                self._widen_rewards(rows, opened.get(messages.REWARD, {}))
            for position, (leaf, batch) in enumerate(self._loose):
                leaves[leaf] = batch([pickled[row][position] for row in places])
            rows.obs = self._tree.unflatten(leaves)
        elif pickled or self._loose:  # then a list, of what each env gave
            rows.obs = [pickled[row] if row in pickled else leaves[0][row, ...] for row in places]

    def _widen_rewards(self, rows: Rows, given: dict[int, Any]) -> None:
        """Give every row a reward for each objective. A row that took no step has a plain 0."""
        shape = self._reward_shape or np.shape(next(iter(given.values())))
        wide = np.zeros((len(rows.env_ids), *shape))
        bad = [
            env_id
            for row, env_id in enumerate(rows.env_ids.tolist())
            if (np.shape(given[row]) != shape if row in given else rows.rewards[row] != 0)
        ]
        if bad:
            message = f"{name_envs(bad)}: reward does not have the shape {shape} of the others"
            raise blame(BadValueError(message), bad)
        for row, reward in given.items():
            wide[row] = reward
        rows.rewards, self._reward_shape = wide, shape
        self._is_plain = False

    def _opened(self, env_ids: Sequence[int], extras: dict[int, Extras]) -> _Opened:
        opened: _Opened = {}
        unreadable: dict[int, tuple[str, Exception]] = {}
        for row, own in extras.items():
            for key, data in own.items():
                try:
                    value = (
                        self._ring.open_ending(*data)
                        if isinstance(data, tuple)
                        else pickling.loads(data)
                    )
                except Exception as error:
                    if from_signal_handler(error):
                        raise
                    unreadable[env_ids[row]] = key, error
                else:
                    opened.setdefault(key, {})[row] = value
        if unreadable:
            key, cause = next(iter(unreadable.values()))
            message = f"{name_envs(unreadable)}: its {key} cannot be unpickled: {cause!r}"
            raise blame(NotPicklableError(message), sorted(unreadable)) from cause
        return opened


def _restarted(size: int, infos: dict[int, Any], finals: _Finals) -> Array | None:
    """Return which rows end a lost episode, and make their infos plain ones."""
    lost = [row for row, info in infos.items() if type(info) is Restarted]
    infos |= {row: {} for row in lost}
    ended = [row for row, (_, info) in finals.items() if type(info) is Restarted]
    finals |= {row: (finals[row][0], {}) for row in ended}
    return np.isin(np.arange(size), lost + ended) if lost or ended else None


def _batcher(space: object) -> Callable[[list[object]], object]:
    """Batch as a tuple, unless the space has registered a `concatenate` of its own."""
    if not isinstance(space, Space) or concatenate.dispatch(type(space)) is concatenate.dispatch(
        Space
    ):
        return tuple
    empty: Any = create_empty_array
    return lambda items: concatenate(space, items, empty(space, len(items)))
