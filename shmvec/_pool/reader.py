"""Turn rows of the ring, and their notes, into values that belong to the caller."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Space
from gymnasium.vector.utils import concatenate, create_empty_array

from shmvec._data import pickling, protocol
from shmvec._data.ring import HOME_SLOT, REWARD_TYPES, Ring
from shmvec._data.trees import Array, walk
from shmvec._errors import NotPicklableError
from shmvec._pool import info_columns
from shmvec._pool.lending import Lender
from shmvec._vector import infos as info_batch

_NOTE_NAMES = {
    protocol.INFO: "info",
    protocol.OBS: "observation",
    protocol.FINAL: "final observation or info",
    protocol.REWARD: "reward",
}


class Rows:
    """Results for some envs. The Gymnasium layout and the per-env one are both built on demand."""

    __slots__ = (
        "_blocks",
        "_notes",
        "_reward_types",
        "env_ids",
        "first",
        "obs",
        "rewards",
        "terminated",
        "truncated",
    )
    env_ids: Sequence[int]
    obs: Any  # batched; for unchecked envs whose values did not fit the ring, a list
    rewards: Array
    terminated: Array
    truncated: Array
    first: Array
    _blocks: list[info_columns.Block]
    _notes: dict[int, dict[int, Any]]  # by note, then by row
    _reward_types: bytes

    def batched_infos(self) -> dict[str, Any]:
        batched = self._merged(self._notes.get(protocol.INFO, {})) if self._notes else {}
        if self._blocks and not info_columns.add_batched(batched, self._blocks):
            return self._merged(dict(enumerate(self.env_infos())))
        return batched

    def _merged(self, infos: dict[int, Any]) -> dict[str, Any]:
        finals = {
            row: {"final_obs": obs, "final_info": dict(info), **infos.get(row, {})}
            for row, (obs, info) in self.finals().items()
        }
        return info_batch.merge(len(self.env_ids), sorted((infos | finals).items()))

    def env_infos(self) -> list[Any]:
        """Return each env's info as it gave it. After a same-step reset that is the reset's."""
        infos = info_columns.per_env(len(self.env_ids), self._blocks)
        for row, info in self._notes.get(protocol.INFO, {}).items():
            infos[row] = info
        return infos

    def finals(self) -> dict[int, tuple[Any, Any]]:
        """Return the final observation and info of each row with a same-step reset."""
        return self._notes.get(protocol.FINAL, {})

    def env_rewards(self) -> Array | list[Any]:
        """Return the rewards in the envs' own types, or `rewards` if they were all floats."""
        odd = self._notes.get(protocol.REWARD, {})
        if not odd and not self._reward_types.strip(b"\0"):
            return self.rewards
        pairs = zip(self._reward_types, self.rewards.tolist(), strict=True)
        rewards = [REWARD_TYPES[code](reward) for code, reward in pairs]
        for row, reward in odd.items():
            rewards[row] = reward
        return rewards


class Reader:
    """`notes` holds each undelivered row's notes, by env id and then by note."""

    def __init__(self, ring: Ring, lender: Lender, observation_space: Any) -> None:
        self.notes: dict[int, dict[int, Any]] = {}
        self._ring = ring
        self._lender = lender
        self._tree = tree = ring.layout.observations
        self._checked = ring.layout.checked
        self._all_ids = range(ring.layout.num_envs)
        self._loose = [
            (index, _batcher(space))
            for index, (_, space) in enumerate(walk(observation_space))
            if tree.leaves[index].dtype is None
        ]
        self.columns = info_columns.InfoColumns(ring)
        is_plain = tree.is_leaf and len(ring.observations) == 1
        self._plain_obs = ring.observations[HOME_SLOT][0] if is_plain else None  # always copied

    def plain_arrays(self) -> tuple[Array, Array, Array, Array] | None:
        """Return the arrays whose copies are a whole step, for as long as no reply has a note."""
        ring = self._ring
        if self.columns.in_use or self._plain_obs is None:
            return None
        return self._plain_obs, ring.rewards, ring.terminated, ring.truncated

    def read_step(self, slot: int) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Return every env's row as Gymnasium's `step` does."""
        ring = self._ring
        infos = self.columns.read_uniform() if self.columns.in_use else {}
        if self.notes or infos is None:
            rows = self.read(slot, None)
            return rows.obs, rows.rewards, rows.terminated, rows.truncated, rows.batched_infos()
        plain = self._plain_obs
        obs = self._tree.unflatten(self._lender.hand_over(slot)) if plain is None else plain.copy()
        return obs, ring.rewards.copy(), ring.terminated.copy(), ring.truncated.copy(), infos

    def read(self, slot: int, env_ids: list[int] | None) -> Rows:
        """Return the rows of some envs, or of all."""
        ring, rows = self._ring, Rows()
        pick: Callable[[Array], Array]
        if env_ids is None:
            index = None
            rows.env_ids, pick = self._all_ids, np.ndarray.copy
            plain = self._plain_obs
            leaves = self._lender.hand_over(slot) if plain is None else [plain.copy()]
        else:
            index = np.array(env_ids, np.intp)
            rows.env_ids, pick = env_ids, operator.itemgetter(index)
            arrays = ring.observations[slot]
            leaves = [None if array is None else array.take(index, 0) for array in arrays]
        rows.rewards = pick(ring.rewards)
        rows.terminated = pick(ring.terminated)
        rows.truncated = pick(ring.truncated)
        rows.first = pick(ring.first)
        rows._reward_types = (
            ring.reward_types if index is None else pick(ring.reward_types)
        ).tobytes()
        rows._blocks = self.columns.read(index) if self.columns.in_use else []
        rows._notes = self._open_notes(rows.env_ids) if self.notes else {}
        pickled = rows._notes.get(protocol.OBS, {})
        if self._checked:
            for position, (leaf, batch) in enumerate(self._loose):
                leaves[leaf] = batch([pickled[row][position] for row in range(len(rows.env_ids))])
            rows.obs = self._tree.unflatten(leaves)
        elif pickled or self._loose:
            places = range(len(rows.env_ids))
            rows.obs = [pickled[row] if row in pickled else leaves[0][row, ...] for row in places]
        else:
            rows.obs = leaves[0]
        return rows

    def _open_notes(self, env_ids: Sequence[int]) -> dict[int, dict[int, Any]]:
        if env_ids is self._all_ids:
            taken = [(env_id, env_id, notes) for env_id, notes in self.notes.items()]
            self.notes.clear()
        else:
            found = ((row, env_id) for row, env_id in enumerate(env_ids) if env_id in self.notes)
            taken = [(row, env_id, self.notes.pop(env_id)) for row, env_id in found]
        opened: dict[int, dict[int, Any]] = {}
        for row, env_id, notes in taken:
            for note, data in notes.items():
                try:
                    value = self._final(*data) if note == protocol.FINAL else pickling.loads(data)
                except Exception as error:
                    message = (
                        f"env {env_id}: its {_NOTE_NAMES[note]} cannot be unpickled: {error!r}"
                    )
                    raise NotPicklableError(message) from error
                opened.setdefault(note, {})[row] = value
        return opened

    def _final(self, obs: bytes, plain: bool, info: bytes | None) -> tuple[Any, Any]:
        leaf = self._tree.leaves[0] if plain else None
        return (
            pickling.loads(obs) if leaf is None else np.ndarray(leaf.shape, leaf.dtype, obs).copy(),
            {} if info is None else pickling.loads(info),
        )


def _batcher(space: Any) -> Callable[[list[Any]], Any]:
    """Batch as a tuple, unless the space has registered a `concatenate` of its own."""
    if not isinstance(space, Space) or concatenate.dispatch(type(space)) is concatenate.dispatch(
        Space
    ):
        return tuple
    empty: Any = create_empty_array
    return lambda items: concatenate(space, items, empty(space, len(items)))
