"""What a pickle of these objects would lack, to be put into another process's own."""

from __future__ import annotations

import contextvars
import gc
import threading
import types
from typing import NamedTuple

from shmvec._engine.inherit.paths import MISSING, Path
from shmvec._engine.inherit.picture import is_users_code


class Contents(NamedTuple):
    attributes: dict[str, object]
    value: tuple[object, ...] = ()  # of a context variable, if it has one
    cells: tuple[tuple[int, object], ...] = ()  # a function's, by position

    def put_into(self, owner: object) -> None:
        for name, each in self.attributes.items() if owner is not MISSING else ():
            setattr(owner, name, each)
        if isinstance(owner, contextvars.ContextVar) and self.value:
            owner.set(*self.value)
        if isinstance(owner, types.FunctionType) and owner.__closure__:
            for at, each in self.cells:
                owner.__closure__[at].cell_contents = each


def value_or_contents(path: Path) -> object:
    value = path.value()
    if issubclass(type(value), threading.local):
        return Contents(dict(vars(value)))
    if type(value) is contextvars.ContextVar:
        return Contents({}, tuple(x for x in [value.get(Contents)] if x is not Contents))
    if type(value) is not types.FunctionType or not _is_at_home(value, path):
        return value
    return _of_function(value)


def of_own_function(path: Path) -> Contents | None:
    """Return what a function of the user's holds, if it has attributes or a closure."""
    value = path.value()
    is_own = type(value) is types.FunctionType and is_users_code(value) and _is_at_home(value, path)
    return _of_function(value) if is_own and (value.__closure__ or vars(value)) else None


def _of_function(value: types.FunctionType) -> Contents:
    held = [
        (at, x) for at, cell in enumerate(value.__closure__ or ()) for x in gc.get_referents(cell)
    ]
    attributes = {name: x for name, x in vars(value).items() if not callable(x)}
    attributes |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    return Contents(attributes, cells=tuple(each for each in held if not callable(each[1])))


def _is_at_home(function: types.FunctionType, path: Path) -> bool:
    return (function.__module__, function.__qualname__) == (path.module, ".".join(path.names))
