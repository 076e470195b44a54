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


def put(path: Path, value: object) -> None:
    """Make this process's data what `value_or_contents` gave in another."""
    if type(value) is not Contents:
        if (owner := path.owner()) is not MISSING:
            setattr(owner, path.names[-1], value)
    elif (own := path.value()) is not MISSING:
        for name, each in value.attributes.items():
            setattr(own, name, each)
        if isinstance(own, contextvars.ContextVar) and value.value:
            own.set(*value.value)
        if isinstance(own, types.FunctionType) and own.__closure__:
            for at, each in value.cells:
                own.__closure__[at].cell_contents = each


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
    if type(value) is not types.FunctionType or not (value.__closure__ or vars(value)):
        return None
    return _of_function(value) if is_users_code(value) and _is_at_home(value, path) else None


def _of_function(value: types.FunctionType) -> Contents:
    held = [
        (at, x) for at, cell in enumerate(value.__closure__ or ()) for x in gc.get_referents(cell)
    ]
    attributes = {name: x for name, x in vars(value).items() if not callable(x)}
    attributes |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    return Contents(attributes, cells=tuple(each for each in held if not callable(each[1])))


def _is_at_home(function: types.FunctionType, path: Path) -> bool:
    return (function.__module__, function.__qualname__) == (path.module, ".".join(path.names))
