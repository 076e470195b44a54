"""`Hooks`: the stage that runs a user's `process_batch` and `process_actions`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import types
import weakref
from typing import Any, NoReturn, Protocol

import numpy as np
from gymnasium.spaces import Space

from shmvec._base import leaves
from shmvec._base.batch import Batch
from shmvec._base.errors import BadValueError
from shmvec._base.objects.fingerprints import fingerprint
from shmvec._base.rows import Rows
from shmvec._base.stage import Plain, Stage
from shmvec._base.trees import Array, Tree, digest_of, is_tensor
from shmvec._vector.bridge import is_replaced
from shmvec._vector.face import Envs

_WATCHED_BATCHES = 8  # and later only those with a final observation, as each look costs time
_SETTINGS = (
    *("num_envs", "metadata", "render_mode", "observation_space", "action_space"),
    *("single_observation_space", "single_action_space"),
)


class _Hooked(Protocol):
    def process_batch(self, batch: Batch) -> Batch: ...


class Hooks(Stage):
    """Final rule: if a wrapper changes observations, and never a final one, then a copy of it, as
    it was before that batch, is given the final ones.

    Worker rule: its copy in a worker may change only its own envs' entries, in attributes that
    have one for each env. Any other change is refused.
    """

    runs_users_code = True

    def __init__(
        self,
        wrapper: Envs,
        beneath: Envs,
        inner: Stage,
        has_finals: bool,
        group: range | None = None,
    ) -> None:
        """With a `group`, the wrapper is a copy for the worker of those envs."""
        # Weakly, so that dropping a wrapper ends its pool at once.
        self._wrapper: Any = weakref.proxy(wrapper) if group is None else wrapper
        self._name, self._inner = type(wrapper).__name__, inner
        self._tree = Tree(beneath.single_observation_space)
        self._sees_rows = is_replaced(wrapper, "process_batch")
        self.converts_actions = is_replaced(wrapper, "process_actions")
        self.changes = ("obs", "infos") if self._sees_rows else inner.changes
        self._rows: Rows | None = None  # during `process_batch`
        self._may_miss_finals, self._changes_obs = has_finals, False
        self._batches = 0
        self._digests: tuple[object, object] | None = None  # while its changes are being watched
        self._is_asked_again = False
        self._group = group
        self._at_first: dict[str, bytes] | None = None

    @property
    def inner(self) -> Stage:
        return self._inner

    def on_actions(self, actions: object, env_ids: Array) -> object:
        if self._group is not None and self._at_first is None:
            self._at_first = self._fingerprints(self._group)
        return self._wrapper.process_actions(self._inner.on_actions(actions, env_ids), env_ids)

    def on_rows(self, rows: Rows) -> Rows:
        if not self._sees_rows:
            return self._inner.on_rows(rows)
        rows.own_rewards = rows.paid().copy()  # it may change them in place
        self._batches += 1
        is_watched = rows.finals or (self._batches <= _WATCHED_BATCHES and not self._changes_obs)
        self._digests = self._digests_of(rows) if self._may_miss_finals and is_watched else None
        is_due = rows.finals and self._may_miss_finals and self._changes_obs
        earlier = self._copy() if is_due else None
        result = self._ask(self._wrapper, rows)
        self._compare(result)
        if result.finals and self._may_miss_finals and self._changes_obs:
            finals = self._finals_for(rows, result.env_ids, earlier)
            result.finals = result.finals | {"final_obs": finals}
        return result

    def pass_on(self, batch: Batch) -> Batch:
        """Run the inner stage, for `super().process_batch`."""
        if self._is_asked_again:
            return dataclasses.replace(batch, obs=self._inner.on_finals(batch.obs))
        rows = (
            rows_of(batch)
            if self._rows is None
            else self._rows.with_values(batch, bool(self._rows.finals))
        )
        self._compare(rows)
        rows = self._inner.on_rows(rows)
        self._digests = self._digests and self._digests_of(rows)
        return rows.as_batch()

    def show_again(self, obs: object | None) -> object | None:
        return None if self._sees_rows else self._inner.show_again(obs)

    def _ask(self, wrapper: _Hooked, rows: Rows) -> Rows:
        self._rows = rows
        try:
            batch = wrapper.process_batch(rows.as_batch())
        finally:
            self._rows = None
        if not isinstance(batch, Batch):
            raise TypeError(f"{self._name}.process_batch must return a Batch, not {batch!r}")
        return rows.with_values(batch, bool(rows.finals))

    # The final rule.

    def _digests_of(self, rows: Rows) -> tuple[object, object]:
        def digest(value: object) -> object:
            with contextlib.suppress(TypeError):  # of a dtype that numpy lacks, and so a new one
                return digest_of(value)
            return None

        obs = None if self._changes_obs else digest(rows.obs)
        return obs, rows.finals and digest(rows.finals["final_obs"])

    def _compare(self, rows: Rows) -> None:
        if self._digests is not None:
            obs, finals = self._digests_of(rows)
            self._changes_obs = self._changes_obs or obs != self._digests[0]
            self._may_miss_finals &= not rows.finals or finals == self._digests[1]

    def _copy(self) -> _Hooked:
        """It shares the envs, the spaces, and whatever cannot be copied."""
        wrapper = self._wrapper.process_batch.__self__
        twin: _Hooked = object.__new__(type(wrapper))
        memo = {id(x): x for x in (wrapper.env, wrapper.__shmvec__)} | {id(wrapper): twin}
        for name, value in vars(wrapper).items():
            vars(twin)[name] = value
            with contextlib.suppress(Exception):
                vars(twin)[name] = value if isinstance(value, Space) else copy.deepcopy(value, memo)
        return twin

    def _finals_for(self, rows: Rows, env_ids: Array, earlier: _Hooked | None) -> Array:
        """With no `earlier` copy, the wrapper itself will do if a call changes nothing in it."""
        ended = np.flatnonzero(rows.with_final())  # type: ignore[arg-type]
        endings = dataclasses.replace(rows, obs=rows.last_obs(self._tree)).take(self._tree, ended)
        endings.infos |= (endings.finals or {}).get("final_info", {})
        endings.finals, before = None, None if earlier else self._fingerprints(range(0))
        try:
            self._is_asked_again = True
            endings = self._ask(earlier or self._wrapper, endings)
        finally:
            self._is_asked_again = False
        if before is not None and (changed := self._changed_since(before, range(0))):
            raise BadValueError(
                f"{self._name}.process_batch has begun to change observations, but not "
                f"infos['final_obs']. It depends on `{changed}`, so shmvec cannot do that for it. "
                "Change those too, or use another autoreset mode."
            )
        tree = Tree(self._wrapper.single_observation_space)
        singles = leaves.one_by_one(tree, endings.obs, len(endings.env_ids))
        by_id = dict(zip(endings.env_ids.tolist(), singles, strict=True))
        return np.fromiter(map(by_id.get, env_ids.tolist()), object, len(env_ids))

    # The worker rule.

    def share(self, group: range) -> Stage:
        wrapper = object.__new__(self._wrapper.__class__)
        settings = {name: getattr(self._wrapper.env, name, None) for name in _SETTINGS}
        vars(wrapper).update(vars(self._wrapper), env=_LeftBehind(**settings))
        own = Hooks(wrapper, wrapper.env, self._inner.share(group), False, group)
        wrapper.__shmvec__ = types.SimpleNamespace(own=types.SimpleNamespace(stage=own))
        return own

    def report(self, group: range) -> Plain:
        if changed := self._changed_since(self._at_first or self._fingerprints(group), group):
            raise TypeError(
                f"{self._name} cannot run in the workers, as it changes its `{changed}`, which all "
                "envs share. Keep an array, list or dict with an entry for each env, or wrap each "
                "env instead, or leave in_workers off."
            )
        own = {name: self._entries(x, group) for name, x in vars(self._wrapper).items()}
        return {
            "inner": self._inner.report(group),
            "own": {x: y for x, y in own.items() if y is not None},
        }

    def take_back(self, report: Plain, group: range) -> None:
        self._inner.take_back(report["inner"], group)
        for name, entries in report["own"].items():
            value = vars(self._wrapper)[name]
            if isinstance(value, dict):
                for env_id in value.keys() & group:
                    del value[env_id]
                value.update(entries)
            else:
                value[group.start : group.stop] = entries

    def _entries(self, value: object, group: range) -> object:
        """Return these envs' entries, or None if the value does not have one for each env."""
        found: Any = value
        if isinstance(value, dict):
            return {key: value[key] for key in value.keys() & group}
        is_listed = isinstance(value, np.ndarray | list) or is_tensor(value)
        is_for_each = is_listed and leaves.row_count(value) == self._wrapper.num_envs
        return found[group.start : group.stop] if is_for_each else None

    def _fingerprints(self, but_for: range) -> dict[str, bytes]:
        def others(value: object) -> object:
            found: Any = value
            if not but_for or self._entries(value, but_for) is None:
                return value
            if isinstance(value, dict):
                return {key: each for key, each in value.items() if key not in but_for}
            return getattr(value, "dtype", None), found[: but_for.start], found[but_for.stop :]

        attributes = vars(self._wrapper).items()
        return {x: fingerprint(others(y)) for x, y in attributes if x not in ("env", "__shmvec__")}

    def _changed_since(self, before: dict[str, bytes], but_for: range) -> str | None:
        now = self._fingerprints(but_for)
        return next((x for x in before | now if before.get(x) != now.get(x)), None)


def rows_of(batch: Batch) -> Rows:
    """For a batch of the user's own making."""
    return Rows.of_reset(batch.env_ids, None, {}).with_values(batch, has_finals=True)


class _LeftBehind(types.SimpleNamespace):
    """In a worker, in the place of the envs beneath a wrapper."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"with in_workers, a wrapper cannot reach `{name}` of the envs beneath"
        )
