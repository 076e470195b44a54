"""Turn rows of the ring, and their extras, into values that belong to the caller."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Space
from gymnasium.vector.utils import concatenate, create_empty_array

from shmvec._base.errors import (
    BadValueError,
    NotPicklableError,
    blame,
    from_signal_handler,
    name_envs,
)
from shmvec._base.objects import pickling
from shmvec._base.trees import Array, Ids, walk
from shmvec._engine.core import Core
from shmvec._engine.pool import info_columns
from shmvec._engine.pool.lending import Lender
from shmvec._engine.wire import messages
from shmvec._engine.wire.messages import Extras
from shmvec._engine.wire.ring import HOME_SLOT, REWARD_TYPES, Ring


class Rows:
    """Results for some envs, in no framework's layout."""

    index: Array  # the envs' ids, which a lock-step's rows share
    obs: Any  # batched; for unchecked envs whose values did not fit the ring, a list
    rewards: Array
    terminated: Array
    truncated: Array
    first: Array
    reward_types: bytes
    blocks: Sequence[info_columns.Block] = ()  # the infos that came through the ring
    extras: dict[str, dict[int, Any]] = {}  # noqa: RUF012 - by key, then by row; never changed

    @property
    def env_ids(self) -> list[int]:
        return self.index.tolist()  # type: ignore[no-any-return]

    def env_infos(self) -> list[Any]:
        """Return each env's info as it gave it. After a same-step reset that is the reset's."""
        infos = info_columns.per_env(len(self.index), self.blocks)
        for row, info in self.extras.get(messages.INFO, {}).items():
            infos[row] = info
        return infos

    def finals(self) -> dict[int, tuple[Any, Any]]:
        """Return the final observation and info of each row with a same-step reset."""
        return self.extras.get(messages.FINAL, {})

    def env_rewards(self) -> Array | list[Any]:
        """Return the rewards in the envs' own types, or `rewards` if they were all floats."""
        odd = self.extras.get(messages.REWARD, {})
        if self.rewards.ndim > 1:
            return self.rewards.astype(np.result_type(*map(np.asarray, odd.values() or [0.0])))
        if not odd and not self.reward_types.strip(b"\0"):
            return self.rewards
        pairs = zip(self.reward_types, self.rewards.tolist(), strict=True)
        rewards = [REWARD_TYPES[code](reward) for code, reward in pairs]
        for row, reward in odd.items():
            rewards[row] = reward
        return rewards


class Reader:
    """Reading changes nothing, so rows can be read again without one that turned out bad."""

    def __init__(
        self, core: Core, ring: Ring, lender: Lender, observation_space: object, detailed: bool
    ) -> None:
        self._gather, self._ring, self._lender, self._detailed = core.gather, ring, lender, detailed
        self._reward_shape: tuple[int, ...] = ()
        self.columns = info_columns.InfoColumns(core, ring)
        self._tree = tree = ring.layout.observations
        self._everyone = np.arange(ring.layout.num_envs)
        self._loose = [
            (index, _batcher(space))
            for index, (_, space) in enumerate(walk(observation_space))
            if tree.leaves[index].dtype is None
        ]
        self._is_one_array = tree.is_leaf and tree.is_fixed
        self._scalars = ring.rewards, ring.terminated, ring.truncated, ring.first
        self._at_home = *self._scalars, *(x for x in ring.observations[HOME_SLOT] if x is not None)

    def read(self, env_ids: Ids, slot: int, extras: dict[int, Extras]) -> Rows:
        """Return the rows of some envs, which are in the home slot, or of all."""
        rows = Rows()
        rows.index = index = self._everyone if env_ids is None else env_ids
        sources = self._at_home if slot == HOME_SLOT else self._scalars
        rows.rewards, rows.terminated, rows.truncated, rows.first, *leaves = self._gather(
            sources, env_ids
        )
        if slot != HOME_SLOT:
            leaves = self._lender.hand_over(slot)
        elif self._loose:
            for leaf, _ in self._loose:
                leaves.insert(leaf, None)  # type: ignore[arg-type]
        if self._detailed:
            rows.reward_types = self._gather((self._ring.reward_types,), env_ids)[0].tobytes()
        if self.columns.plans:
            rows.blocks = self.columns.read(index)
        if extras:
            ids = rows.env_ids
            own = {row: extras[each] for row, each in enumerate(ids) if each in extras}
            rows.extras = self._opened(ids, own)
        if self._is_one_array and not rows.extras:
            rows.obs = leaves[0]
        else:
            self._complete(rows, leaves)
        if self._ring.finals is not None:
            self._add_finals(rows, self._ring.finals)
        return rows

    def _add_finals(self, rows: Rows, finals: Array) -> None:
        """Add the same-step endings that came through the ring."""
        (ended,) = self._gather((self._ring.has_final,), rows.index)[0].nonzero()
        if len(ended):
            ids = rows.index[ended]
            blocks = self.columns.read(ids + len(finals)) if self.columns.plans else ()
            infos = info_columns.per_env(len(ids), blocks)
            found = dict(rows.finals())
            for row, env_id, info in zip(ended.tolist(), ids.tolist(), infos, strict=True):
                found[row] = finals[env_id, ...].copy(), info
            rows.extras = {**rows.extras, messages.FINAL: found}

    def _complete(self, rows: Rows, leaves: list[Any]) -> None:
        pickled, places = rows.extras.get(messages.OBS, {}), range(len(rows.index))
        if self._ring.layout.checked:
            if self._reward_shape or messages.REWARD in rows.extras:
                self._widen_rewards(rows)
            for position, (leaf, batch) in enumerate(self._loose):
                leaves[leaf] = batch([pickled[row][position] for row in places])
            rows.obs = self._tree.unflatten(leaves)
        elif pickled or self._loose:
            rows.obs = [pickled[row] if row in pickled else leaves[0][row, ...] for row in places]
        else:
            rows.obs = leaves[0]

    def _widen_rewards(self, rows: Rows) -> None:
        """Give every row a reward for each objective. A row that took no step has a plain 0."""
        given = rows.extras.get(messages.REWARD, {})
        shape = self._reward_shape or np.shape(next(iter(given.values())))
        wide = np.zeros((len(rows.index), *shape))
        bad = [
            env_id
            for row, env_id in enumerate(rows.env_ids)
            if (np.shape(given[row]) != shape if row in given else rows.rewards[row] != 0)
        ]
        if bad:
            message = f"{name_envs(bad)}: reward does not have the shape {shape} of the others"
            raise blame(BadValueError(message), bad)
        for row, reward in given.items():
            wide[row] = reward
        rows.rewards, self._reward_shape, self._is_one_array = wide, shape, False

    def _opened(
        self, env_ids: Sequence[int], extras: dict[int, Extras]
    ) -> dict[str, dict[int, Any]]:
        opened: dict[str, dict[int, Any]] = {}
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


def _batcher(space: Any) -> Callable[[list[Any]], Any]:
    """Batch as a tuple, unless the space has registered a `concatenate` of its own."""
    if not isinstance(space, Space) or concatenate.dispatch(type(space)) is concatenate.dispatch(
        Space
    ):
        return tuple
    empty: Any = create_empty_array
    return lambda items: concatenate(space, items, empty(space, len(items)))
