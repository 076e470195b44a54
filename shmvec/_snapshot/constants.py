"""Objects that an env tells apart by identity, such as `TILES["coin"]`, come back as themselves.

Each is saved with its content too, which is used if the program has another in its place by then.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TypeAlias

from shmvec._data import faithful, pickling, script
from shmvec._inherit.survey import Survey
from shmvec._snapshot import code

# A module, a global's name, and then attributes' names, or keys in tuples of one.
Way: TypeAlias = tuple[object, ...]
_DEEPEST, _LONGEST = 4, 10_000


@functools.lru_cache(maxsize=64)
def named_by(classes: tuple[type, ...]) -> dict[int, Way]:
    """Return, by `id`, the objects of the user's that lie in the globals that these classes use."""
    survey = Survey([each for each in classes if faithful.is_users_class(each)])
    # Not any word: `self.sim` may be what a factory took from a global `sim`, which is state.
    in_script = {cls.__name__ for cls in survey.classes}
    in_script.update(*(code.globals_in(each.__code__) for each in survey.script_functions))
    found: dict[int, Way] = {}
    for module in ["__main__", *survey.own_modules] if survey.words else ():
        space, used = code.space_of(module), in_script if module == "__main__" else survey.words
        for name in sorted(used & space.keys()):
            found = dict(_within(space[name], (module, name))) | found
    return found


def reduce(obj: object, way: Way) -> tuple[object, ...] | None:
    state = faithful.state_of(obj)
    if _follow(way) is not obj or not all(script.is_plain(part) for part in state):
        return None
    return _constant, (way, type(obj), state)


def _within(value: object, way: Way) -> Iterator[tuple[int, Way]]:
    kind, parts = type(value), list[tuple[object, object]]()
    if type(value) is dict and len(value) <= _LONGEST:
        parts = [((key,), each) for key, each in value.items() if script.is_plain(key)]
    elif (type(value) is list or type(value) is tuple) and len(value) <= _LONGEST:
        parts = [((at,), each) for at, each in enumerate(value)]
    elif issubclass(kind, type):
        parts = list(vars(value).items()) if faithful.is_users_class(value) else []  # type: ignore[arg-type]
    elif kind is object or (kind.__new__ is object.__new__ and faithful.is_users_class(kind)):
        yield id(value), way
    for step, part in parts if len(way) <= _DEEPEST else ():
        yield from _within(part, (*way, step))


def _follow(way: Way) -> object:
    with contextlib.suppress(ImportError, LookupError, TypeError):
        found = code.space_of(str(way[0]))[str(way[1])]
        for step in way[2:]:
            found = found[step[0]] if isinstance(step, tuple) else vars(found)[str(step)]
        return found
    return None


def _constant(way: Way, kind: type, state: object) -> object:
    live = _follow(way)
    if type(live) is kind and _is_same(faithful.state_of(live), state):
        return live
    copy: object = object.__new__(kind)
    pickling.set_attributes(copy, state)
    return copy


def _is_same(live: tuple[object, object], saved: object) -> bool:
    return all(map(script.is_plain, live)) and live == saved
