"""What a row is: check what an env returned, and write it to the ring or add it to a reply.

Last-observation rule: a repeat or a snapshot never reads a lent row, as the caller may have edited
it. It reads the object that the env returned if the env is self-contained, and else a second copy.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from shmvec._base.envs.layers import layers_of
from shmvec._base.envs.self_contained import doubt_about
from shmvec._base.errors import BadValueError, SnapshotError
from shmvec._base.objects import pickling
from shmvec._base.trees import Array, as_number, checked
from shmvec._engine.core.arrays import InfoFormat
from shmvec._engine.core.stepper import Stepper
from shmvec._engine.core.words import HOLD_RESET, LAP, QUEUE, WHOLE_GROUP, slot_of
from shmvec._engine.wire import messages
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.info_schema import MAX_SCHEMAS, PICKLED_INFO, InfoSchema, schema_of
from shmvec._engine.wire.messages import Done, Ended, Ending, Extras, Reply, Restarted
from shmvec._engine.wire.ring import HOME_SLOT, REWARD_TYPES, Ring
from shmvec._engine.worker import activity
from shmvec._engine.worker.host import Host
from shmvec._engine.worker.member import LatestRow, LostEpisode, Member

_BOOLS = (bool, np.bool_)
_REWARD_CODES = {kind: code for code, kind in enumerate(REWARD_TYPES)}

News = tuple[dict[int, Extras], list[Failure], list[InfoSchema]]


class RowWriter:
    """Writes one group's rows, and gathers what the next reply must carry beside them."""

    def __init__(
        self,
        ring: Ring,
        slots: list[list[Any]],
        members: list[Member],
        mark: memoryview,
        host: Host,
    ) -> None:
        self.formats: list[InfoFormat] = []  # those that have been announced to the caller
        self.kept = ring.kept if ring.layout.shared else []  # or else the caller sees to it
        self.doubted: set[int] = set()  # env ids; with any, the whole group makes second copies
        self._ring, self._slots, self._members = ring, slots, members
        self._mark, self._host = mark, host
        self._tree, self._checked = ring.layout.observations, ring.layout.checked
        self._extras: dict[int, Extras] = {}
        self._failures: list[Failure] = []
        self._new_schemas: list[InfoSchema] = []
        self._info_bytes = 0  # the widest info row so far
        self._last_extras: dict[tuple[int, str], Any] = {}  # each env's latest of each key
        for member in members:
            self.judge(member)

    def judge(self, member: Member) -> None:
        """Apply the last-observation rule to an env that is new, or that a setting has changed."""
        layout = self._ring.layout
        if layout.shared and layout.slots > 1 and not self.kept:
            self.doubted.add(member.env_id)
            layers = layers_of(member.env, beneath_hooks=True)
            if layout.trusts_classes and layers and doubt_about(layers) is None:
                self.doubted.remove(member.env_id)

    def reply(self, word: int) -> Reply:
        """Return the word as a ticket if the ring holds all, and else a `Done`."""
        if self._ring.layout.shared and not (self._extras or self._failures or self._new_schemas):
            return word
        env_id = word & WHOLE_GROUP
        return self.done(word - env_id, None if env_id == WHOLE_GROUP else [env_id])

    def done(self, command: int, env_ids: Sequence[int] | None) -> Done:
        copies = []
        if not self._ring.layout.shared:
            first = self._members[0].env_id
            ids = list(env_ids or range(first, first + len(self._members)))
            rows = [env_id - first for env_id in ids]
            copies.append((ids, self._ring.copy_out(HOME_SLOT, rows, self._info_bytes)))
        return Done(command, env_ids, *self.take_news(), copies)

    def take_news(self) -> News:
        """Return what the rows since the last call have beside the ring."""
        news = self._extras, self._failures, self._new_schemas
        self._extras, self._failures, self._new_schemas = {}, [], []
        return news

    def fail(self, member: Member, error: Exception, operation: str | None = None) -> None:
        """The env's row is void, and the next reply must say why."""
        if operation is None:
            doing = activity.read_mark(self._mark[0])[0]
            operation = "reset" if doing == activity.RESET else "step"
        self._extras.pop(member.env_id, None)
        self._failures.append(failure := Failure(member.env_id, operation, error))
        if not failure.env_intact and member.slot != HOME_SLOT:
            member.slot = None  # it may have freed the memory of its last observation

    def write_step(self, stepper: Stepper, member: Member, command: int, result: object) -> None:
        obs, reward, terminated, truncated, info = cast(tuple[object, ...], result)
        ring, row, autoreset = self._ring, member.row, self._ring.layout.autoreset
        self._reward(member, reward)
        terminated, truncated = self._flags(member, terminated, truncated)
        ring.terminated[row], ring.truncated[row] = terminated, truncated
        ring.first[row] = ring.has_final[row] = False
        ended = terminated or truncated
        member.reset_due = ended and autoreset == "NextStep"
        if ended and autoreset == "SameStep" and not command & HOLD_RESET:
            self._end_and_reset(
                stepper, member, command, (obs, reward, terminated, truncated, info)
            )
        else:
            self._show(member, slot_of(command), obs, info)

    def write_reset(self, member: Member, slot: int, result: object) -> None:
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError("an env whose methods are `async def` needs threaded=True")
        if result is None and not self._checked:  # an env whose data has run out
            result = (None, {})
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(f"reset() must return (observation, info), not {type(result).__name__}")
        self._show(member, slot, *result)

    def bring_home(self, members: Sequence[Member]) -> None:
        """Copy these envs' last observations to the home slot, before a job can draw over them."""
        for member in members:
            if member.slot in (None, HOME_SLOT):
                continue
            if not (self._checked or self._is_plain(member.obs)):
                continue
            with contextlib.suppress(BadValueError):  # reported when it was written
                if self._ring.layout.shared:  # a private ring's one slot is its home
                    values = _row(self.kept, member.kept_row) or self._values(member, member.obs)
                    _put(self._slots[HOME_SLOT], member.row, values)
                member.slot = HOME_SLOT

    def repeat(self, members: list[Member], slot: int) -> None:
        """Write these envs' last observations again."""
        ring = self._ring
        self.bring_home(members)
        for member in members:
            row = member.row
            if member.slot == HOME_SLOT:
                _put(self._slots[slot], row, _row(self._slots[HOME_SLOT], row))
                if not self._tree.is_fixed:
                    self._add(member, messages.OBS, self._last_extras[member.env_id, messages.OBS])
            else:
                self._observation(member, slot, member.obs)
            if self._final(member) is not None:  # what is left of that row is an episode's start
                ring.first[row], ring.terminated[row], ring.truncated[row] = True, False, False
            self._last_extras.pop((member.env_id, messages.FINAL), None)
            ring.info_schemas[row] = ring.has_final[row] = 0

    def latest(self, member: Member) -> LatestRow:
        """Return an env's latest row from what was written, which nothing has changed since."""
        ring, row, last = self._ring, member.row, self._last_extras
        obs, final = member.obs, self._final(member)
        ended = bool(member.reset_due or ring.terminated[row] or ring.truncated[row])
        if member.slot == HOME_SLOT:
            is_fixed = self._tree.is_fixed
            loose = iter(() if is_fixed else pickling.loads(last[member.env_id, messages.OBS]))
            leaves = [next(loose) if x is None else x[row].copy() for x in self._slots[HOME_SLOT]]
            obs = self._tree.unflatten(leaves)
        info = self._info_in(row, last.get((member.env_id, messages.INFO)))
        if isinstance(member.driver, LostEpisode) and member.driver.last_info is not None:
            with contextlib.suppress(Exception):  # its class may have gone with the old process
                info = pickling.loads(member.driver.last_info)
        is_restarted = type(final[1] if final else info) is Restarted
        if is_restarted:
            info, final = (info, (final[0], {})) if final else ({}, None)
        is_first = bool(ring.first[row] or final)
        return LatestRow(obs, info, final, ended, is_first, is_restarted)

    def show_restored(self, member: Member, slot: int) -> None:
        ring, row, restored = self._ring, member.row, member.restored
        member.restored = None
        try:
            if restored is None:
                raise SnapshotError(f"env {member.env_id} was lost while it was being restored")
            obs, info, final, ended, is_first, is_restarted = restored
            if is_restarted:
                info, final = (info, (final[0], Restarted())) if final else (Restarted(), None)
            self._last_extras.pop((member.env_id, messages.FINAL), None)
            ring.rewards[row], ring.terminated[row] = 0.0, ended
            ring.truncated[row], ring.first[row], ring.has_final[row] = False, is_first, False
            if final is not None:
                last_obs, last_info = (self._dumps(member, each, "last step") for each in final)
                self._add(member, messages.FINAL, (last_obs, False, last_info))
            self._show(member, slot, obs, info)
        except Exception as error:
            self.fail(member, error, "restore")

    def _final(self, member: Member) -> tuple[object, object] | None:
        """Return the observation and info that a same-step reset replaced in the latest row."""
        ring, row = self._ring, member.row
        if ring.finals is not None and ring.has_final[row]:
            return ring.finals[row, ...].copy(), self._info_in(row + len(ring.finals), None)
        ending = self._last_extras.get((member.env_id, messages.FINAL))
        has_ended = ring.terminated[row] or ring.truncated[row]
        return ring.open_ending(*ending) if ending and has_ended else None

    def _values(self, member: Member, obs: object) -> list[object]:
        """Return an observation's leaves, checked."""
        what = f"env {member.env_id}: observation"
        pairs = zip(self._tree.leaves, self._tree.flatten(obs, what), strict=True)
        return [x if leaf.dtype is None else checked(x, leaf, what) for leaf, x in pairs]

    def _info_in(self, row: int, pickled: bytes | None) -> object:
        schema_id = self._ring.info_schemas[row]
        if schema_id == PICKLED_INFO and pickled is not None:
            return pickling.loads(pickled)
        for schema in list(self._host.schemas.values()):
            if schema is not None and schema.id == schema_id:
                return {
                    key: column[row, ...].copy() if kind is np.ndarray else kind(column[row])
                    for key, kind, column in schema.format_in(self._ring.info_rows).fields
                }
        return {}

    def _show(self, member: Member, slot: int, obs: object, info: object) -> None:
        member.obs, member.slot = obs, slot
        self._observation(member, slot, obs)
        if slot == QUEUE and not self._ring.claims[member.row]:
            member.slot = HOME_SLOT
        self._info(member, info)

    def _is_plain(self, obs: object) -> bool:
        """Return whether an observation is one array, of just its space's shape and dtype."""
        leaf = self._tree.leaves[0] if self._tree.is_leaf and self._tree.is_fixed else None
        if leaf is None or type(obs) is not np.ndarray:
            return False
        return obs.shape == leaf.shape and bool(obs.dtype == leaf.dtype)

    def _observation(self, member: Member, slot: int, obs: object) -> None:
        if not (self._checked or self._is_plain(obs)):
            self._add(member, messages.OBS, self._dumps(member, obs, "observation"))
            return
        values = self._values(member, obs)
        row = self._claim(member.row) if slot == QUEUE else member.row
        leaves = self._ring.frames if slot == QUEUE else self._slots[slot]
        _put(leaves, row, values)
        if self.kept:
            member.kept_row = int(self._ring.kept_row(member.row, 1))
            _put(self.kept, member.kept_row, _row(leaves, row))
        elif self.doubted and slot != HOME_SLOT:
            _put(self._slots[HOME_SLOT], member.row, _row(leaves, row))
            member.slot = HOME_SLOT
        if not self._tree.is_fixed:
            loose = [value for rows, value in zip(leaves, values, strict=True) if rows is None]
            self._add(member, messages.OBS, self._dumps(member, loose, "observation"))

    def _claim(self, row: int) -> int:
        """Return the env's row of the frames: one that it has, or a free one, or its home."""
        claims = self._ring.claims
        if not claims[row]:
            with contextlib.suppress(BlockingIOError):
                os.readv(self._host.free_rows, [claims[row : row + 1].data])
        return int(claims[row]) % LAP or row

    def _reward(self, member: Member, given: object) -> None:
        reward: Any = given
        code = _REWARD_CODES.get(type(reward))
        if code is None and self._checked and not _has_objectives(reward):
            reward = as_number(reward, f"env {member.env_id}: reward")
        elif code is None:
            self._add(member, messages.REWARD, self._dumps(member, reward, "reward"))
            reward = 0.0
        self._ring.rewards[member.row], self._ring.reward_types[member.row] = reward, code or 0

    def _flags(self, member: Member, terminated: object, truncated: object) -> tuple[bool, bool]:
        """Flags for each agent pass only where nothing is checked."""
        if type(terminated) in _BOOLS and type(truncated) in _BOOLS:
            return bool(terminated), bool(truncated)
        flags: tuple[Any, Any] = (terminated, truncated)
        if not any(isinstance(each, Mapping) or np.size(each) != 1 for each in flags):
            return bool(np.ravel(flags[0])[0]), bool(np.ravel(flags[1])[0])
        if self._checked:
            raise BadValueError(
                f"env {member.env_id}: terminated and truncated are {reprlib.repr(flags)}; "
                "expected one bool each"
            )
        self._add(member, messages.FLAGS, self._dumps(member, flags, "done flags"))
        return False, False

    def _end_and_reset(
        self, stepper: Stepper, member: Member, command: int, step: tuple[Any, ...]
    ) -> None:
        """Capture the end of an episode before the reset can reuse its objects."""
        obs, *_, info = step
        if not (plain := self._is_plain(obs)):
            slot = HOME_SLOT if slot_of(command) == QUEUE else slot_of(command)
            self._observation(member, slot, obs)  # to refuse one that does not fit
            self._extras.get(member.env_id, {}).pop(messages.OBS, None)
        try:
            empty = type(info) is dict and not info
            final = (
                obs.tobytes() if plain else self._dumps(member, obs, "final observation"),
                plain,
                None if empty else self._dumps(member, _as_mapping(member, info), "info"),
            )
            self._add(member, messages.FINAL, final)
            if self._ring.layout.keeps and type(info) is not Restarted:
                saved = self._dumps(member, step, "last step")
                self._host.publish(Ended(command, member.env_id, saved))
        except Exception:
            member.episodes.allow_another()  # a new process could not give this error
            raise
        finally:  # an info that cannot be pickled must not leave the env finished
            stepper.reset(command | member.env_id, {}, False)

    def _info(self, member: Member, info: object) -> None:
        put_info, row = self._host.core.put_info, member.row
        schema_id = put_info(self.formats, row, info)
        if schema_id < 0 and type(info) is dict and self._announce(info):
            schema_id = put_info(self.formats, row, info)
        if schema_id < 0 and (info or type(info) is Restarted):
            self._add(member, messages.INFO, self._dumps(member, _as_mapping(member, info), "info"))
            schema_id = PICKLED_INFO
        self._ring.info_schemas[row] = max(schema_id, 0)

    def _announce(self, info: dict[object, Any]) -> bool:
        """Add the format of an info, if it has one that is new."""
        kinds = [(x.dtype, x.shape) if type(x) is np.ndarray else type(x) for x in info.values()]
        signature, known = (*info, *kinds), self._host.schemas
        if signature not in known and len(known) < MAX_SCHEMAS:
            known[signature] = schema_of(info)
        schema = known.get(signature)
        if schema is None or any(each.id == schema.id for each in self.formats):
            return False
        self.formats.append(schema.format_in(self._ring.info_rows))
        self._info_bytes = max(self._info_bytes, schema.dtype.itemsize)
        self._new_schemas.append(schema)
        return True

    def _dumps(self, member: Member, value: object, what: str) -> bytes:
        doing, self._mark[0] = self._mark[0], activity.mark_of(activity.TRANSFER, member.env_id)
        try:
            return pickling.dumps(value, f"env {member.env_id}: {what}", to_caller=True)
        finally:
            self._mark[0] = doing

    def _add(self, member: Member, key: str, value: bytes | Ending) -> None:
        self._extras.setdefault(member.env_id, {})[key] = value
        self._last_extras[member.env_id, key] = value


def _as_mapping(member: Member, info: object) -> Mapping[object, object]:
    if isinstance(info, Mapping):
        return info
    if info is None:
        return {}
    raise BadValueError(f"env {member.env_id}: info is {reprlib.repr(info)}; expected a dict")


def _row(leaves: Sequence[Array | None], row: int) -> list[object]:
    return [None if rows is None else rows[row, ...] for rows in leaves]


def _put(leaves: Sequence[Array | None], row: int, values: Sequence[object]) -> None:
    for rows, value in zip(leaves, values, strict=True):
        if rows is not None:
            _copy(rows[row, ...], cast(Array, value))


def _copy(place: Array, value: Array) -> None:
    """numpy loops along the last axis, which is slow for a frame with, say, reversed channels."""
    if value.size > 4096 and value.shape[-1] <= 8 and value.strides[-2:] != place.strides[-2:]:
        for channel in range(value.shape[-1]):
            place[..., channel] = value[..., channel]
    else:
        place[...] = value


def _has_objectives(reward: Array) -> bool:
    """Return whether a reward is several real numbers, as a multi-objective env's is."""
    try:
        return np.size(reward) > 1 and np.asarray(reward).dtype.kind in "biuf"
    except (TypeError, ValueError, RuntimeError):
        return False
