"""Objects that an env tells apart by identity, such as `TILES["coin"]`, come back as themselves.

Each is saved with its content too, which is used if the program has another in its place by then.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import hashlib
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from shmvec._base.objects import faithful, pickling, script
from shmvec._base.objects.pickling import Reduction, State
from shmvec._base.objects.survey import Survey, globals_in
from shmvec._snapshot import code

if TYPE_CHECKING:
    from shmvec._snapshot.loading import Loading

# A module, a global's name, and then steps: an attribute's name, or a key in a tuple of one.
# An entry whose key is an object goes by its position, as ("key", 0) and ("value", 0).
Way: TypeAlias = tuple[object, ...]
_DEEPEST, _LONGEST = 6, 10_000
_OWN_PARTS, _TABLES_PARTS = 24, 100_000


@functools.lru_cache(maxsize=64)
def named_by(classes: tuple[type, ...]) -> dict[int, Way]:
    """Return, by `id`, the objects of the user's that lie in the globals that these classes use."""
    survey = Survey([each for each in classes if faithful.is_users_class(each)])
    # Not any word: `self.sim` may be what a factory took from a global `sim`, which is state.
    in_script = {cls.__name__ for cls in survey.classes}
    in_script.update(*(globals_in(each.__code__) for each in survey.script_functions))
    found: dict[int, Way] = {}
    for module in ["__main__", *survey.own_modules] if survey.words else ():
        space, used = code.space_of(module), in_script if module == "__main__" else survey.words
        for name in sorted(used & space.keys()):
            found = {id(x): way for x, way in _within(space[name], (module, name))} | found
    return found


def reduce(
    obj: object, way: Way, loading: object, wholes: dict[object, str | None]
) -> Reduction | None:
    """One that leads to many others, as in a graph, is known by the summary of its whole table."""
    if _follow(way) is not obj:
        return None
    own = _summary(obj, _OWN_PARTS)
    if (summary := own or _summary_of_table(way, wholes)) is None:
        return None
    arguments = loading, way, type(obj), summary, own is None
    return _constant, arguments, faithful.state_of(obj), None, None, _fill


def _summary_of_table(way: Way, wholes: dict[object, str | None]) -> str | None:
    if way[:2] not in wholes:
        wholes[way[:2]] = _summary(_follow(way[:2]), _TABLES_PARTS)
    return wholes[way[:2]]


def _within(root: object, start: Way) -> Iterator[tuple[object, Way]]:
    """Nearest first, so that each has its shortest way."""
    found, seen = [(root, start)], {id(root)}
    for value, way in found:
        if _is_object(value):
            yield value, way
        for step, part in _parts(value) if len(way) <= _DEEPEST else ():
            if id(part) not in seen and not script.is_plain_atom(part):
                seen.add(id(part))
                found.append((part, (*way, step)))


def _is_object(value: object) -> bool:
    kind = type(value)
    return kind is object or (faithful.is_plain_class(kind) and faithful.is_users_class(kind))


def _parts(value: object) -> list[tuple[object, object]]:
    if isinstance(value, dict) and len(value) <= _LONGEST and not script.is_module_space(value):
        parts: list[tuple[object, object]] = []
        for at, (key, each) in enumerate(dict.items(value)):
            if script.is_plain(key):
                parts.append(((key,), each))
            else:
                parts += (("key", at), key), (("value", at), each)
        return parts
    if isinstance(value, list | tuple) and len(value) <= _LONGEST:
        return [((at,), each) for at, each in enumerate(value)]
    if isinstance(value, type):
        return list(vars(value).items()) if faithful.is_users_class(value) else []
    if _is_object(value) or type(value) is types.SimpleNamespace:
        return list(faithful.attributes_of(value).items())
    return []


def _follow(way: Way) -> object:
    with contextlib.suppress(ImportError, LookupError, TypeError):
        found = code.space_of(str(way[0]))[str(way[1])]
        for step in way[2:]:
            match step:
                case "key", int(at):
                    found = list(found)[at]
                case "value", int(at):
                    found = list(found.values())[at]
                case (key,):
                    found = found[key]
                case _:
                    found = dict(_parts(found))[step]
        return found
    return None


def _summary(obj: object, most_parts: int) -> str | None:
    """Return a hash of all its content, or None if that cannot be read or is too much."""
    found, numbers, words = [obj], {id(obj): 0}, list[object]()
    for value in found:
        if (content := _content(value, is_root=value is obj)) is None:
            return None
        words += type(value).__name__, content[0]
        for step, part in content[1]:
            if not script.is_plain_atom(part) and id(part) not in numbers:
                numbers[id(part)] = len(found)
                found.append(part)
            words.append((step, [part] if script.is_plain_atom(part) else numbers[id(part)]))
            if len(found) > most_parts:
                return None
    return hashlib.blake2b(ascii(words).encode(), digest_size=16).hexdigest()


def _content(value: object, is_root: bool) -> tuple[object, list[tuple[object, object]]] | None:
    """Return what can be written down of a value, and its parts."""
    if type(value) in (set, frozenset) and script.is_plain(value):
        return sorted(map(repr, value)), []  # type: ignore[call-overload]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return (value.shape, value.dtype.str, hashlib.sha256(value.tobytes()).digest()), []
    if isinstance(value, types.FunctionType):
        held = value.__defaults__, value.__kwdefaults__, *gc.get_referents(*value.__closure__ or ())
        name = code.digest(value.__code__) if "<" in value.__qualname__ else value.__qualname__
        return name, list(enumerate(held))
    if isinstance(value, type | types.BuiltinFunctionType):
        data = [x for x in _parts(value) if not hasattr(x[1], "__get__")] if is_root else []
        return value.__qualname__, [x for x in data if not str(x[0]).startswith("_")]
    if isinstance(value, enum.Enum | bytes | complex | range):
        return getattr(value, "name", value), []
    if isinstance(value, dict | list | tuple):
        return (None, _parts(value)) if len(value) <= _LONGEST else None
    is_readable = _is_object(value) or type(value) is types.SimpleNamespace
    return (None, _parts(value)) if is_readable else None


def _constant(loading: Loading, way: Way, kind: type, summary: str, is_tables: bool) -> object:
    found, root = _follow(way), way[:2]
    if is_tables:
        found = found if _summary_of_table(way, loading.wholes) == summary else None
    elif type(found) is not kind or _summary(found, _OWN_PARTS) != summary:
        # It may have moved, as when the script has put another before it.
        if root not in loading.tables:
            loading.tables[root] = {
                _summary(x, _OWN_PARTS): x for x, _ in _within(_follow(root), root)
            }
        found = loading.tables[root].pop(summary, None)  # two that are alike stay two
    return found if type(found) is kind else object.__new__(kind)


def _fill(obj: object, state: State) -> None:
    if not any(faithful.state_of(obj)):  # it is a copy
        pickling.set_attributes(obj, state)
