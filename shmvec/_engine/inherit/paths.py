"""Name each piece of a module's data, so that another process finds its own."""

from __future__ import annotations

import enum
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Final, NamedTuple, cast

MISSING: Final = object()
_CODE = (types.FunctionType, classmethod, staticmethod, property)
_OF_ANY_MODULE = {
    *vars(types.ModuleType("")),
    *("__all__", "__builtins__", "__cached__", "__file__", "__path__", "__warningregistry__"),
}


class Path(NamedTuple):
    """A module's attribute, or one of its classes' or functions'."""

    module: str
    names: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join((self.module, *self.names))

    def owner(self) -> object:
        found: object = sys.modules.get(self.module) or importlib.import_module(self.module)
        for name in self.names[:-1]:
            found = vars(found).get(name, MISSING) if found is not MISSING else found
        return found

    def value(self) -> object:
        owner, name = self.owner(), self.names[-1]
        if owner is MISSING or type(owner) is types.FunctionType:
            return getattr(owner, name, MISSING)
        return vars(owner).get(name, MISSING)


def attributes(module: str) -> Iterator[tuple[Path, object]]:
    """Yield what a module and its classes hold."""

    def within(owner: object, names: tuple[str, ...]) -> Iterator[tuple[Path, object]]:
        for name, value in held_by(owner).items():
            kind = type(value)
            if issubclass(kind, types.ModuleType) and f"{module}.{name}" in sys.modules:
                continue
            yield (path := Path(module, (*names, name))), value
            is_here = issubclass(kind, type) and vars(value).get("__module__") == module
            if is_here and cast(type, value).__qualname__ == ".".join(path.names):
                yield from within(value, path.names)

    return within(sys.modules[module], ())


def held_by(owner: object) -> dict[str, object]:
    """Return the attributes of a module or a class, but for Python's own book-keeping."""

    def is_pythons(name: str, value: object) -> bool:
        if name.startswith(("__annotat", "__conditional_annotat", "_abc_")):
            return True
        if issubclass(type(owner), types.ModuleType):
            return name in _OF_ANY_MODULE
        if issubclass(type(owner), enum.EnumMeta) and name.startswith("_") and name.endswith("_"):
            return name != "_member_map_"
        return name.startswith("__") and type(value) not in _CODE

    held = list(vars(owner).items())
    return {name: x for name, x in held if type(name) is str and not is_pythons(name, x)}
