"""`Hooks`: the stage that runs a user's `process_batch` and `process_actions`."""

from __future__ import annotations

import types
from typing import Any, NoReturn

import numpy as np

from shmvec._base import leaves
from shmvec._base.batch import Batch
from shmvec._base.objects.faithful import attributes_of, state_of
from shmvec._base.objects.fingerprints import fingerprint
from shmvec._base.rows import Rows
from shmvec._base.stage import Handle, Plain, Stage
from shmvec._base.trees import Array, Tree, is_tensor
from shmvec._vector.face import Envs, is_replaced
from shmvec._vector.finals import FinalsWatch

_NOT_USERS = ("shmvec.", "gymnasium.", "builtins", "typing")
_SETTINGS = (
    *("num_envs", "metadata", "render_mode", "observation_space", "action_space"),
    *("single_observation_space", "single_action_space"),
)


class Hooks(Stage):
    """Worker rule: a wrapper's copy in a worker may change only its own envs' entries, in
    attributes that have one for each env. Any other change is refused.
    """

    runs_users_code = True

    def __init__(
        self, wrapper: Envs, inner: Stage, watch: FinalsWatch | None, group: range | None = None
    ) -> None:
        """With a `group`, the wrapper is a copy for the worker of those envs."""
        self._handle = Handle[Any](wrapper, keeps=group is not None)
        self._name, self._inner, self._watch = type(wrapper).__name__, inner, watch
        self.sees_rows_once = is_replaced(wrapper, "process_batch")
        self.converts_actions = is_replaced(wrapper, "process_actions")
        self.changes = ("obs", "infos") if self.sees_rows_once else inner.changes
        self._rows: Rows | None = None  # during `process_batch`
        self._group = group
        self._at_first: dict[str, bytes] | None = None

    @property
    def inner(self) -> Stage:
        return self._inner

    def on_actions(self, actions: object, env_ids: Array) -> object:
        if self._group is not None and self._at_first is None:
            self._at_first = self._fingerprints(self._group)
        actions = self._inner.on_actions(actions, env_ids)
        return self._handle.get().process_actions(actions, env_ids)

    def on_rows(self, rows: Rows) -> Rows:
        if not self.sees_rows_once:
            return self._inner.on_rows(rows)
        rows.own_rewards = rows.paid().copy()  # it may change them in place
        if self._watch is not None:
            self._watch.before(rows)
        self._rows = rows
        try:
            batch = self._handle.get().process_batch(rows.as_batch())
        finally:
            self._rows = None
        if not isinstance(batch, Batch):
            raise TypeError(f"{self._name}.process_batch must return a Batch, not {batch!r}")
        result = rows.with_values(batch, bool(rows.finals))
        if self._watch is not None:
            self._watch.after(result)
            self._watch.judge(result)
            self._watch = None if self._watch.is_content else self._watch
        return result

    def pass_on(self, batch: Batch) -> Batch:
        """Run the inner stage, for `super().process_batch`. Its changes are not the user's."""
        if self._rows is None:
            return self._inner.on_rows(rows_of(batch)).as_batch()
        rows = self._rows.with_values(batch, bool(self._rows.finals))
        if self._watch is not None:
            self._watch.after(rows)
        rows = self._inner.on_rows(rows)
        if self._watch is not None:
            self._watch.before(rows)
        return rows.as_batch()

    def tree_above(self) -> Tree:
        return Tree(self._handle.get().single_observation_space)

    def show_again(self, obs: object | None) -> object | None:
        return None if self.sees_rows_once else self._inner.show_again(obs)

    # The worker rule.

    def share(self, group: range) -> Stage:
        original = self._handle.get()
        wrapper = object.__new__(type(original))
        settings = {name: getattr(original.env, name, None) for name in _SETTINGS}
        vars(wrapper).update(vars(original), env=_LeftBehind(**settings))
        for name, value in state_of(original)[1].items():
            object.__setattr__(wrapper, name, value)
        own = Hooks(wrapper, self._inner.share(group), None, group)
        wrapper.__shmvec__ = types.SimpleNamespace(own=types.SimpleNamespace(stage=own))
        return own

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_at_first": None}  # they hold only within one process

    def report(self, group: range) -> Plain:
        now = self._fingerprints(group)
        before = now if self._at_first is None else self._at_first
        if changed := next((x for x in before | now if before.get(x) != now.get(x)), None):
            raise TypeError(
                f"{self._name} cannot run in the workers, as it changes its `{changed}`, which all "
                "envs share. Let __init__ make an array, list or dict with an entry for each env, "
                "or wrap each env instead, or leave in_workers off."
            )
        own = {
            name: self._entries(x, group) for name, x in attributes_of(self._handle.get()).items()
        }
        return {
            "inner": self._inner.report(group),
            "own": {x: y for x, y in own.items() if y is not None},
        }

    def take_back(self, report: Plain, group: range) -> None:
        self._inner.take_back(report["inner"], group)
        for name, entries in report["own"].items():
            value = getattr(self._handle.get(), name)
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
        is_for_each = is_listed and leaves.row_count(value) == self._handle.get().num_envs
        return found[group.start : group.stop] if is_for_each else None

    def _fingerprints(self, but_for: range) -> dict[str, bytes]:
        def others(value: object) -> object:
            found: Any = value
            if self._entries(value, but_for) is None:
                return value
            if isinstance(value, dict):
                return {key: each for key, each in value.items() if key not in but_for}
            return getattr(value, "dtype", None), found[: but_for.start], found[but_for.stop :]

        wrapper = self._handle.get()
        classes = [x for x in type(wrapper).__mro__ if not x.__module__.startswith(_NOT_USERS)]
        shared = {x: y for cls in classes for x, y in vars(cls).items() if not x.startswith("__")}
        shared = {x: y for x, y in shared.items() if not hasattr(type(y), "__get__")}
        own = {x: y for x, y in attributes_of(wrapper).items() if x not in ("env", "__shmvec__")}
        return {x: fingerprint(others(own[x]) if x in own else shared[x]) for x in shared | own}


def rows_of(batch: Batch) -> Rows:
    """For a batch of the user's own making."""
    return Rows.of_reset(batch.env_ids, None, {}).with_values(batch, has_finals=True)


class _LeftBehind(types.SimpleNamespace):
    """In a worker, in the place of the envs beneath a wrapper."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"with in_workers, a wrapper cannot reach `{name}` of the envs beneath"
        )
