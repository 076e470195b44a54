"""`Stage`: a wrapper's logic. It holds no envs, so it runs in the caller or in a worker."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Mapping
from typing import Any, Generic, TypeAlias, TypeVar, cast

from shmvec._base.rows import Rows
from shmvec._base.trees import Array, Tree

Plain: TypeAlias = dict[str, Any]  # numbers, arrays and containers of them
_Target = TypeVar("_Target")


class Handle(Generic[_Target]):
    """How a stage reaches its wrapper's attributes: weakly, so that a dropped pool ends at once.

    In a worker there is only a stand-in, which the handle `keeps`.
    """

    def __init__(self, target: _Target, keeps: bool = False) -> None:
        self._kept, self._weak = target if keeps else None, None if keeps else weakref.ref(target)

    def get(self) -> _Target:
        return cast(_Target, self._kept if self._weak is None else self._weak())

    def __reduce__(self) -> tuple[object, ...]:
        return Handle, (self.get(), self._weak is None)


class Stage:
    """By itself it changes nothing."""

    changes: tuple[str, ...] = ()  # of "obs" and "infos"; a snapshot keeps the latest of those
    ending_keys: tuple[str, ...] = ()  # infos that it adds to the row that ends an episode
    converts_actions = False  # then it wants them as the policy gave them, tensors and all
    runs_users_code = False
    sees_rows_once = False  # it cannot tell the rows that a masked reset repeats from steps
    stays = False  # in the caller, as all envs share its state

    @property
    def inner(self) -> Stage:
        """The stage that has our own state, if this one adds a user's code to it."""
        return self

    def on_actions(self, actions: object, env_ids: Array) -> object:
        """Return what the envs beneath should get. They may yet refuse it."""
        return actions

    def on_sent(self, env_ids: Array) -> None:
        """Learn that they have not."""

    def on_rows(self, rows: Rows) -> Rows:
        """An error whose `env_ids` names some rows must come before any change."""
        return rows

    def tree_above(self) -> Tree:
        """Return the tree of the observations that it gives, if it `sees_rows_once`."""
        raise NotImplementedError

    def on_gap(self, env_ids: Array) -> None:
        """Learn that these envs have had a row that never came here."""

    def resize(self, size: int) -> None:
        """Make what is kept for each env. A model may change their number."""

    # Snapshots.

    def save_state(self) -> Plain:
        return {}

    def load_state(self, state: Plain) -> None:
        pass

    def on_restore(self, before: Mapping[str, object], obs: object) -> None:
        """Learn of the wrapper's earlier attributes, and of the observations beneath."""

    # Evaluations and rollouts, for a stage that learns from its rows.

    def frozen(self) -> contextlib.AbstractContextManager[object]:
        """Meanwhile it learns nothing."""
        return contextlib.nullcontext()

    def held(self) -> contextlib.AbstractContextManager[object]:
        """Meanwhile it only notes what it is to learn."""
        return contextlib.nullcontext()

    def start_holding(self, counts_endings: bool) -> None:
        """Forget those notes. From now on they are of final observations too, or are not."""

    def learn_held(self, are_starts: bool) -> None:
        pass

    def save_held(self) -> Plain | None:
        return None

    def load_held(self, state: Plain) -> None:
        pass

    def show_again(self, obs: object | None) -> object | None:
        """Return the latest observations by what it has learnt since. None means not known."""
        return None if "obs" in self.changes else obs

    # Rollouts in the workers.

    def share(self, group: range) -> Stage:
        """Return what is to be pickled for the worker of these envs."""
        return copy.copy(self)

    def report(self, group: range) -> Plain:
        """In that worker: return what has changed."""
        return {}

    def take_back(self, report: Plain, group: range) -> None:
        pass
