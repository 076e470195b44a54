"""Find what some factories refer to, by looking. None of the user's code runs."""

from __future__ import annotations

import dis
import functools
import gc
import logging
import modulefinder
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator

from gymnasium.envs import registration

from shmvec._base.objects import script
from shmvec._base.objects.installed import package_of_class

_MOST_OBJECTS = 100_000  # what lies beyond is data, and unlikely to name more code
_NAMING = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "IMPORT_NAME")
_EXECUTORS = "concurrent.futures.thread"  # which `import shmvec` should not pay for
_LONG = 1000  # items of a container, of which the first will do


class Survey:
    """It follows names through the script and the user's own modules, and stops at libraries."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.words: set[str] = set()  # names and short strings
        self.modules: set[str] = set()  # where what was found is defined, or what it imports
        self.imports: set[str] = set()  # all that the user's functions may import as they run
        self.classes: list[type] = []  # those of the script and of functions, which have no import
        self.script_functions: list[types.FunctionType] = []
        self.uses_executor = False  # one whose threads have started
        self.asks_for_subclasses = False
        self._own_spaces: dict[str, dict[str, object]] = {}
        self._codes: set[types.CodeType] = set()
        self._seen: dict[int, object] = {}
        self._waiting = deque(roots)
        looked_up: set[str] = set()
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.popleft())
            for word in self.words - looked_up:
                self._look_up(word)
                looked_up.add(word)
            for space in self._own_spaces.values():  # any word may be one of a module's attributes
                self._add(space[word] for word in space.keys() & self.words)

    @property
    def own_modules(self) -> list[str]:
        return sorted(self._own_spaces)

    def modules_to_import(self) -> list[str]:
        """Return the modules that the envs will need, to import them once for all workers."""
        prepares_imports = not self.words.isdisjoint({"environ", "putenv", "chdir"})
        return sorted(
            x for x in self.modules - {"__main__"} if x in sys.modules or not prepares_imports
        )

    def _add(self, objects: Iterable[object]) -> None:
        if len(self._seen) < _MOST_OBJECTS:
            self._waiting.extend(each for each in objects if id(each) not in self._seen)

    def _visit(self, found: object) -> None:
        if id(found) in self._seen:
            return
        self._seen[id(found)], kind = found, type(found)
        if type(found) is str:
            self.words.update([found] * (len(found) < 200))
        elif type(found) is types.FunctionType:
            self._visit_function(found)
        elif issubclass(kind, types.ModuleType):
            self._note_module(vars(found).get("__name__"))
        elif issubclass(kind, type):
            self._visit_class(found)  # type: ignore[arg-type]
        elif type(found) is dict and script.is_module_space(found):
            self._note_module(found["__name__"])  # of a compiled function
        elif type(found) is types.BuiltinFunctionType and found.__module__:
            self._note_module(found.__module__)
        elif package_of_class(kind) == "numba":  # which leads to all of its compiler
            self._add([kind, getattr(found, "__dict__", {}).get("__wrapped__")])
        elif issubclass(kind, getattr(sys.modules.get(_EXECUTORS), "ThreadPoolExecutor", ())):
            self.uses_executor |= bool(vars(found).get("_threads"))
        elif not issubclass(kind, logging.Logger):  # which leads to every handler of the process
            self._add([kind, *gc.get_referents(found)[:_LONG]])

    def _visit_class(self, cls: type) -> None:
        module = vars(cls).get("__module__")
        self._note_module(module)
        if has_no_import := module == "__main__" or "<locals>" in cls.__qualname__:
            self.classes.append(cls)
        if has_no_import or module in self._own_spaces:
            self._add([*cls.__bases__, *vars(cls).values()])

    def _visit_function(self, function: types.FunctionType) -> None:
        space = function.__globals__
        self._note_module(space.get("__name__"))
        if space is script.own_globals():
            self.script_functions.append(function)
        is_users = space is script.own_globals() or space.get("__name__") in self._own_spaces
        self._add([function.__closure__, function.__defaults__, function.__kwdefaults__])
        for code in codes_in(function.__code__):
            if code not in self._codes:
                self._codes.add(code)
                self.words.update(code.co_names)
                self._add(code.co_consts)
                if is_users:
                    self.asks_for_subclasses |= "__subclasses__" in code.co_names
                    self._add(space[name] for name in names_in(code, "LOAD_") if name in space)
                    imported = list(imports_in(code, space.get("__package__")))
                    self.imports.update(imported)
                    self._add(filter(script.is_users_module, map(sys.modules.get, imported)))
                else:
                    named = map(space.get, code.co_names)
                    self._add(
                        x for x in named if type(x) is type(function) and x.__globals__ is space
                    )

    def _look_up(self, word: str) -> None:
        """A word may be an env's id."""
        package, _, env_id = word.rpartition(":")
        if (spec := registration.registry.get(env_id)) is None:
            return
        self._add([spec])
        self.modules.update([package] * bool(package))
        if isinstance(spec.entry_point, str):
            module, _, name = spec.entry_point.partition(":")
            self.modules.add(module)
            self._add([getattr(sys.modules.get(module), "__dict__", {}).get(name)])

    def _note_module(self, name: object) -> None:
        if isinstance(name, str) and name in sys.modules:
            self.modules.add(name)
            if script.is_users_module(sys.modules[name]):
                self._own_spaces[name] = vars(sys.modules[name])


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from codes_in(constant)


def imports_in(code: types.CodeType, package: str | None) -> Iterator[str]:
    """Yield what the code's import statements name. Some are attributes, and not modules."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return
    for kind, found in modulefinder.ModuleFinder().scan_opcodes(code):
        if kind == "absolute_import":
            inner, name = found
        elif kind == "relative_import":
            level, inner, name = found
            name = f"{(package or '').rsplit('.', level - 1)[0]}.{name}".rstrip(".")
        else:
            continue
        yield name
        yield from (f"{name}.{each}" for each in inner or ())


def names_in(code: types.CodeType, operation: str) -> list[str]:
    """Return the global names that operations of this kind take."""
    kinds = {dis.opmap[name] for name in _NAMING if name.startswith(operation)}
    if kinds.isdisjoint(code.co_code[::2]):
        return []
    return [each.argval for each in dis.get_instructions(code) if each.opcode in kinds]


@functools.lru_cache(maxsize=1024)
def globals_in(code: types.CodeType, operation: str = "LOAD_") -> frozenset[str]:
    """As `names_in`, but with those of the functions that it defines."""
    return frozenset(name for each in codes_in(code) for name in names_in(each, operation))
