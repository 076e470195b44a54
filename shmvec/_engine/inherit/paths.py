"""Name a piece of a module's data, so that another process finds its own."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any, Final, NamedTuple

MISSING: Final = object()


class Path(NamedTuple):
    """A module's attribute, or one of its classes' or functions'."""

    module: str
    names: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join((self.module, *self.names))

    def owner(self) -> Any:
        found: Any = sys.modules.get(self.module) or importlib.import_module(self.module)
        for name in self.names[:-1]:
            found = vars(found).get(name, MISSING) if found is not MISSING else found
        return found

    def value(self) -> Any:
        owner, name = self.owner(), self.names[-1]
        if owner is MISSING or type(owner) is types.FunctionType:
            return getattr(owner, name, MISSING)
        return vars(owner).get(name, MISSING)
