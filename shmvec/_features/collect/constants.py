"""Find the plain data that a policy reads in installed packages, whose code travels by name."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import TypeAlias, cast

from shmvec._base.objects import script
from shmvec._base.objects.survey import codes_in, globals_in
from shmvec._engine import is_known

# A module's name, and the attributes that lead on from it. A named tuple is far slower to pickle.
Constant: TypeAlias = tuple[str, ...]


def get(constant: Constant) -> object:
    found: object = sys.modules[constant[0]]
    for name in constant[1:]:
        found = vars(found)[name]
    return found


def put(constant: Constant, value: object) -> None:
    if isinstance(holder := get(constant[:-1]), type):
        type.__setattr__(holder, constant[-1], value)
    else:  # which may be frozen
        vars(holder)[constant[-1]] = value


def is_unknown(obj: object) -> bool:
    """Return whether it is a module of a library that we do not know, or has its name in one."""
    if type(obj) is types.ModuleType:
        name: object = obj.__name__
    elif type(obj) is types.FunctionType or issubclass(type(obj), type):
        name = None if "<locals>" in cast(type, obj).__qualname__ else obj.__module__
    else:
        return False
    if type(name) is not str or name not in sys.modules or is_known(name):
        return False
    return not script.is_users_module(sys.modules[name])


def read_by(roots: frozenset[object], words: frozenset[str]) -> dict[Constant, object]:
    """`roots` are the libraries' functions, classes and modules, and `words` the user's names."""
    found = {}
    for constant in _Walk.of(roots, words):
        try:
            value = get(constant)
        except (KeyError, TypeError):  # it has gone since
            continue
        if script.is_plain(value):
            found[constant] = value
    return found


class _Walk:
    """It follows names, from code to modules and on. What that code assigns is its own state."""

    def __init__(self, words: frozenset[str]) -> None:
        self._words, self._assigned = set(words), set[str]()
        self._holders: dict[int, tuple[Constant, object]] = {}

    @staticmethod
    @functools.lru_cache(maxsize=8)
    def of(roots: frozenset[object], words: frozenset[str]) -> list[Constant]:
        walk, size = _Walk(words), None
        for root in roots:
            walk._visit(root)
        while size != (size := (len(walk._words), len(walk._holders))):
            for constant, value in list(walk._named()):
                walk._visit(value, constant)
        return [constant for constant, value in walk._named() if walk._is_setting(constant, value)]

    def _named(self) -> Iterator[tuple[Constant, object]]:
        for place, holder in self._holders.values():
            for name in vars(holder).keys() & self._words:
                yield (*place, name), vars(holder)[name]

    def _is_setting(self, constant: Constant, value: object) -> bool:
        name = constant[-1]
        is_modules_atom = len(constant) == 2 and script.is_plain_atom(value)
        if name in self._assigned or name.startswith("__" if is_modules_atom else "_"):
            return False
        return script.is_plain(value)

    def _visit(self, obj: object, place: Constant | None = None) -> None:
        kind = type(obj)
        if id(obj) in self._holders:
            return
        if kind in (classmethod, staticmethod, property):
            self._visit(getattr(obj, "fget" if kind is property else "__func__"))
        elif type(obj) is types.FunctionType:
            self._visit_function(obj)
        elif type(obj) is types.ModuleType and is_unknown(obj):
            self._holders[id(obj)] = (obj.__name__,), obj
        elif is_unknown(obj):
            self._visit_class(cast(type, obj))
        elif place and (is_unknown(kind) or kind is types.SimpleNamespace):
            if kind.__dictoffset__ and not issubclass(kind, type):
                self._holders[id(obj)] = place, obj
            self._visit(kind)

    def _visit_function(self, function: types.FunctionType) -> None:
        if is_unknown(module := sys.modules.get(function.__globals__.get("__name__", ""))):
            self._words.update(*(each.co_names for each in codes_in(function.__code__)))
            self._assigned |= globals_in(function.__code__, "STORE_GLOBAL")
            self._visit(module)
        self._visit(vars(function).get("__wrapped__"))

    def _visit_class(self, cls: type) -> None:
        self._holders[id(cls)] = (cls.__module__, *cls.__qualname__.split(".")), cls
        for each in (*cls.__bases__, *vars(cls).values()):  # any method may be called
            self._visit(each)
