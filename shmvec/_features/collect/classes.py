"""The user's classes, in a policy that runs in a worker.

Class rule: a class that the worker has already is the same class for the policy. It has the
attributes that the caller sent while the policy runs, and the worker's own while the envs do.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, Final, NamedTuple, TypeAlias

from shmvec._base.objects import pickling, script
from shmvec._base.objects.pickling import Reduction

HERE: Final = object()  # it unpickles as the worker's `Classes`
_ABSENT: Final = object()
_OF_PYTHON = ("_abc_impl", "_generate_next_value_", "__annotate_func__", "__annotations__")
_Attributes: TypeAlias = dict[type, dict[str, object]]


class _Name(NamedTuple):
    token: int
    module: str
    qualname: str
    bases: tuple[type, ...]
    members: list[str]  # of an enum

    @classmethod
    def of(cls, kind: type, token: int) -> _Name:
        members = list(getattr(kind, "_member_names_", ()))
        return cls(token, kind.__module__, kind.__qualname__, kind.__bases__, members)


def reduction(cls: type, by_value: Reduction) -> Reduction:
    """In the caller. `by_value` is cloudpickle's, which would change the envs' class for good."""
    make, arguments, state, _, _, setter = by_value
    found = HERE, tuple(_Name.of(cls, id(cls))), make, arguments
    return _find, found, (HERE, setter, state, _as_a_pytree(cls)), None, None, _fill


def _as_a_pytree(cls: type) -> tuple[str, tuple[object, ...]] | None:
    """Return how the class was registered with JAX, which has no public way to ask."""
    node = getattr(sys.modules.get("jax._src.tree_util"), "_registry", {}).get(cls)
    if node is None:
        return None
    if not getattr(node[0], "__qualname__", "").startswith("register_dataclass."):
        return "register_pytree_node", tuple(node)
    held = inspect.getclosurevars(node[0]).nonlocals
    data, meta = held["data_fields"], held["meta_fields"]
    dropped = getattr(cls, "__dataclass_fields__", {}).keys() - {*data, *meta}
    return "register_dataclass", (data, meta, list(dropped))


def is_own_attribute(name: str, value: object) -> bool:
    """Return whether it is code or data of the user's, and not what Python keeps of a class."""
    if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
        return False
    is_special = len(name) > 2 and name[0] == name[-1] == "_"
    return hasattr(value, "__get__") if is_special else name not in _OF_PYTHON


class Classes:
    """In a worker: those of one policy. Unpickling leaves them entered."""

    def __init__(self) -> None:
        self.is_new: dict[type, bool] = {}
        self._filled: set[type] = set()
        self._fixed: dict[type, set[str]] = {}  # the names that are never swapped
        self._ours: _Attributes = {}
        self._theirs: _Attributes = {}  # while it is entered

    def enter(self) -> None:
        if self._ours:
            self._theirs = self._current()
            self._put(self._ours)

    def leave(self) -> None:
        """After an interrupt, it can be called again."""
        if self._theirs:
            self._ours = self._current()
            self._put(self._theirs)
            self._theirs = {}

    def find(self, name: _Name, make: Callable[..., type], arguments: tuple[object, ...]) -> type:
        for found in pickling.class_sent_as(name.token), _imported(name):
            if isinstance(found, type) and _Name.of(found, name.token) == name:
                self.is_new.setdefault(found, False)
                return found
        made = make(*arguments)  # or the one that cloudpickle has made before
        self.is_new.setdefault(made, not pickling.was_received(made))
        return made

    def fill(self, cls: type, setter: Callable[..., object], state: tuple[Any, object]) -> None:
        if cls in self._filled:
            return
        self._filled.add(cls)
        if self.is_new[cls]:
            setter(cls, state)
            return
        fixed = {name for name, x in vars(cls).items() if not is_own_attribute(name, x)}
        self._fixed[cls] = fixed = fixed | {*getattr(cls, "_member_map_", ()), *_OF_PYTHON}
        self._theirs[cls] = self._current()[cls]
        own = {x: y for x, y in state[0].items() if x not in fixed and is_own_attribute(x, y)}
        self._ours[cls] = own
        self._put({cls: own})

    def _current(self) -> _Attributes:
        return {
            cls: {name: cls.__dict__[name] for name in cls.__dict__.keys() - fixed}
            for cls, fixed in self._fixed.items()
        }

    def _put(self, attributes: _Attributes) -> None:
        for cls, own in attributes.items():
            for name in cls.__dict__.keys() - self._fixed[cls] - own.keys():
                type.__delattr__(cls, name)
            for name, value in own.items():
                if cls.__dict__.get(name, _ABSENT) is not value:
                    type.__setattr__(cls, name, value)


def _imported(name: _Name) -> object:
    """A module is never imported for this, as it may build a whole trainer."""
    found: object = sys.modules.get(name.module)
    if not script.is_users_module(found):
        return None
    for part in name.qualname.split("."):
        found = getattr(found, part, None)
    return found


def _find(
    classes: Classes, name: tuple[Any, ...], make: Callable[..., type], given: tuple[object, ...]
) -> type:
    return classes.find(_Name(*name), make, given)


def _fill(cls: type, parts: tuple[Classes, Callable[..., object], Any, Any]) -> None:
    classes, setter, state, node = parts
    classes.fill(cls, setter, state)
    if node:
        with contextlib.suppress(ValueError):  # it is registered already
            getattr(importlib.import_module("jax.tree_util"), node[0])(cls, *node[1])
