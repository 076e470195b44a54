"""Functions go by name, so that a restore runs the code as it is now.

A function that no import can give, such as a lambda, is known by its `Key` in a pickle. A record
beside the pickle has its name, and says which of that name's functions it was. Only the caller has
all of the script, so it writes and reads the script's records.
"""

from __future__ import annotations

import contextlib
import difflib
import functools
import hashlib
import importlib
import importlib.util
import marshal
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from shmvec._base.errors import SnapshotError
from shmvec._base.objects import pickling, script
from shmvec._base.objects.pickling import Call, Reduction
from shmvec._base.objects.survey import globals_in

if TYPE_CHECKING:
    from shmvec._snapshot.loading import Loading

Key: TypeAlias = tuple[str, str, int, str]  # the module, the bare name, the line and a digest
_Index: TypeAlias = dict[str, list[types.CodeType]]
_SCRIPT = "__main__"
_INLINED = ("<listcomp>", "<setcomp>", "<dictcomp>")  # they have no code from Python 3.12 on


class Record(TypedDict, total=False):
    """It has the code itself, or else its place among the functions of one name."""

    code: bytes
    python: bytes  # whose bytecode that is
    name: str
    namesakes: list[str]  # their digests
    at: int
    defaults: str | None


def space_of(module: str) -> dict[str, Any]:
    if module == _SCRIPT and len(script.shared_globals()) > 1:
        return script.shared_globals()
    return vars(importlib.import_module(module)) if module else {}


def look_up(space: dict[str, Any], name: str) -> object:
    first, *rest = name.split(".")
    return functools.reduce(lambda x, each: getattr(x, each, None), rest, space.get(first))


def attribute(module: str, path: tuple[str, ...]) -> object:
    found = space_of(module)[path[0]]
    return vars(found)[path[1]] if path[1:] else found


def all_classes() -> Iterator[type]:
    waiting: list[type] = [object]
    while waiting:  # the newest first
        yield (cls := waiting.pop())
        waiting += type.__subclasses__(cls)


# Functions


def reduce_function(
    function: types.FunctionType,
    loading: object,
    records: dict[Key, Record],
    spaces: dict[int, Call],
) -> Reduction:
    """What a function has captured is state. `loading` stands for the `Loading` of a restore."""
    code, module = function.__code__, _home_of(function)
    key = module, code.co_name, code.co_firstlineno, digest(code)
    records[key] = _by_value(code) if module in ("", _SCRIPT) else _in_module(module, code)
    space, home = function.__globals__, space_of(module)
    own = {}
    if space is not home:
        used = sorted(globals_in(code) & space.keys())
        own = {x: space[x] for x in used if x not in home or not _is_same(space[x], home[x])}
    private = spaces.setdefault(id(space), Call(_private_globals, module)) if own else None
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    names = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__")
    facts = {name: getattr(function, name) for name in names}
    if getattr(function, "__type_params__", ()):
        facts["__type_params__"] = function.__type_params__  # type: ignore[attr-defined, unused-ignore]
    with contextlib.suppress(NameError):  # a lazy hint may name what is not there
        facts["__annotations__"] = function.__annotations__
    is_global = look_up(home, function.__qualname__) is function
    identity = function.__qualname__, is_global, _defaults(function)
    arguments = loading, key, identity, _parameters(code), private, cells
    return _function, arguments, (loading, own, vars(function), facts), None, None, _fill_function


def _function(
    loading: Loading,
    key: Key,
    identity: tuple[str, bool, str | None],
    parameters: tuple[str, ...],
    private: dict[str, Any] | None,
    cells: dict[str, types.CellType],
) -> types.FunctionType:
    """One `def` can make many functions. Only the one that had its name is today's of that name."""
    record, (name, is_global, defaults) = loading.code[key], identity
    code, space = _code_for(key, record), private or space_of(key[0])
    is_a_copy = defaults is not None and defaults == record.get("defaults")
    ready = _with_code(code, [look_up(space, name)] * (not private and (is_global or is_a_copy)))
    fits = _parameters(code) == parameters and cells.keys() >= set(code.co_freevars)
    if not (ready or fits):  # what it had captured is of no use, but the env may have the new one
        ready = _with_code(code, loading.live.by_place.values())
    if len(ready) == 1:
        loading.ready.add(id(ready[0]))
        return ready[0]
    if not fits:
        raise SnapshotError(f"the function {name} now takes or captures other variables")
    closure = tuple(cells[variable] for variable in code.co_freevars)
    return types.FunctionType(code, space, code.co_name, None, closure)


def _with_code(code: types.CodeType, objects: Iterable[object]) -> list[types.FunctionType]:
    return [x for x in objects if type(x) is types.FunctionType and x.__code__ == code]


def _defaults(function: object) -> str | None:
    """Return all that tells a function from others of its code, if that is plain."""
    if type(function) is not types.FunctionType or function.__closure__ or vars(function):
        return None
    defaults = function.__defaults__, function.__kwdefaults__
    return repr(defaults) if all(map(script.is_plain, defaults)) else None


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    loading, own, attributes, facts = state
    if id(function) not in loading.ready:
        function.__globals__.update(own)
        pickling.set_attributes(function, (attributes, facts))


def _private_globals(module: str) -> dict[str, object]:
    """For a function whose globals were not its module's: a capture's copy, or sent by value."""
    return {"__name__": module, **space_of(module)}


def _home_of(function: types.FunctionType) -> str:
    """Return the module of a function's code, or "" if there is none."""
    module = function.__globals__.get("__name__")
    with contextlib.suppress(Exception):
        importlib.import_module(str(module))
        return str(module)
    return ""


def _is_same(one: object, other: object) -> bool:
    is_equal_atom = script.is_plain_atom(one) and type(one) is type(other) and one == other
    return one is other or is_equal_atom


def _parameters(code: types.CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


# Records


def name_scripts_code(records: dict[Key, Record]) -> None:
    """In the caller: put names in the place of the script's code, wherever it has one."""
    keys = [key for key, record in records.items() if key[0] == _SCRIPT and "code" in record]
    index = _index(_SCRIPT) if keys else {}
    for key in keys:
        if found := _located(marshal.loads(records[key]["code"]), index):
            named = look_up(script.own_globals(), found["name"])  # an env holds a copy of it
            records[key] = found | {"defaults": _defaults(named)}


def with_scripts_code(records: dict[Key, Record]) -> tuple[dict[Key, Record], set[str]]:
    """In the caller: return records with the script's present code, and the globals it needs."""
    keys = [key for key in records if key[0] == _SCRIPT]
    index, found, needed = _index(_SCRIPT) if keys else {}, dict(records), set()
    for key in keys:
        code = _code_for(key, records[key], index)
        found[key] = _by_value(code) | {"defaults": records[key].get("defaults")}
        needed |= {*globals_in(code), records[key].get("name", "")}
    return found, needed


def lacking(_env: object, names: list[str]) -> list[str]:
    """In a worker: return those of the script's globals that never came here."""
    space = script.shared_globals()
    space.setdefault("__builtins__", __builtins__)  # so that `space_of` sees that it is in use
    wanted = {name for name in names if name not in space}
    for cls in all_classes() if wanted else ():  # to send a class again would reset it
        if cls.__qualname__ in wanted and getattr(cls, "__module__", "") == _SCRIPT:
            space.setdefault(cls.__qualname__, cls)
    return [name for name in names if name not in space]


def supply(_env: object, values: dict[str, object]) -> None:
    for name, value in values.items():
        script.shared_globals().setdefault(name, value)


def _by_value(code: types.CodeType) -> Record:
    return {"code": marshal.dumps(code), "python": importlib.util.MAGIC_NUMBER}


@functools.lru_cache(maxsize=1024)
def _in_module(module: str, code: types.CodeType) -> Record:
    return _located(code, _index(module)) or _by_value(code)


def _located(code: types.CodeType, index: _Index) -> Record | None:
    for name, namesakes in index.items():
        for at, each in enumerate(namesakes):
            if each.co_firstlineno == code.co_firstlineno and digest(each) == digest(code):
                return {"name": name, "namesakes": list(map(digest, namesakes)), "at": at}
    return None


def _code_for(key: Key, record: Record, index: _Index | None = None) -> types.CodeType:
    if "code" in record:
        if record["python"] != importlib.util.MAGIC_NUMBER:
            raise SnapshotError(f"the function {key[1]} has no name, and is of another Python")
        return marshal.loads(record["code"])  # type: ignore[no-any-return]
    index = _index(key[0]) if index is None else index
    now, then, at = index.get(record["name"], []), record["namesakes"], record["at"]
    digests = list(map(digest, now))
    if digests == then:
        return now[at]
    unchanged = [x for each in (now, *index.values()) for x in each if digest(x) == key[3]]
    if digests.count(key[3]) == then.count(key[3]):
        return unchanged[0]
    for _, start, end, new_start, new_end in difflib.SequenceMatcher(
        None, then, digests, autojunk=False
    ).get_opcodes():
        if start <= at < end and end - start == new_end - new_start:
            return now[new_start + at - start]
    if unchanged:  # it has moved
        return unchanged[0]
    problem = "cannot be told from the others of that name" if now else "is gone"
    raise SnapshotError(f"the snapshot's function {record['name']} in {key[0]} {problem}")


def _index(module: str) -> _Index:
    """Return the code of a module's functions by name, in the order of the source."""
    space = script.own_globals() if module == _SCRIPT else space_of(module)
    whole = _scripts_code() if module == _SCRIPT else _modules_code(module)
    return _by_name([("", whole)] if whole else []) | _by_name(_defined_in(space, space, ""))


def _by_name(roots: Iterable[tuple[str, types.CodeType]]) -> _Index:
    index: _Index = {}
    for root, code in roots:
        for name, each in _named(code, root):
            index.setdefault(name, []).append(each)
    return index


def _defined_in(
    members: Mapping[str, Any], space: dict[str, object], prefix: str
) -> Iterator[tuple[str, types.CodeType]]:
    """A notebook has no other source than what it has defined."""
    for name, value in list(members.items()):
        kind = type(value)
        if kind is types.FunctionType and value.__globals__ is space:
            if value.__code__.co_name == name and value.__qualname__ == prefix + name:
                yield prefix + name, value.__code__
        elif issubclass(kind, type) and value.__qualname__ == f"{prefix}{name}":
            is_own = getattr(value, "__module__", None) == space["__name__"]
            yield from _defined_in(vars(value), space, f"{prefix}{name}.") if is_own else ()


def _named(code: types.CodeType, name: str) -> Iterator[tuple[str, types.CodeType]]:
    if code.co_name not in _INLINED:
        yield name, code
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            is_skipped = inner.co_name in _INLINED
            yield from _named(inner, name if is_skipped else f"{name}.{inner.co_name}".lstrip("."))


def _scripts_code() -> types.CodeType | None:
    """Return the code that is running, which its file may no longer hold."""
    space, found = script.own_globals(), None
    # Nothing else shows another thread's stack. A name for the dict would tie this frame to itself.
    frame = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
    while frame is not None:
        is_script = frame.f_code.co_filename in (space.get("__file__"), "<string>")
        found = frame.f_code if is_script and frame.f_globals is space else found
        frame = frame.f_back
    return found if found and found.co_name == "<module>" else None


@functools.cache
def _modules_code(module: str) -> types.CodeType | None:
    with contextlib.suppress(Exception):  # not every loader gives it
        return space_of(module)["__loader__"].get_code(module)  # type: ignore[no-any-return]
    return None


@functools.lru_cache(maxsize=4096)
def digest(code: types.CodeType) -> str:
    """Return a hash of what some code does, wherever in its file it is."""
    constants = [digest(x) if type(x) is types.CodeType else x for x in code.co_consts]
    constants = [sorted(map(repr, x)) if type(x) is frozenset else x for x in constants]
    facts = code.co_name, code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants
    return hashlib.blake2b(ascii(facts).encode(), digest_size=8).hexdigest()
