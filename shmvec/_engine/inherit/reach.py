"""Find the libraries that envs may use, now or on some later step. Nothing is imported for it."""

from __future__ import annotations

import contextlib
import importlib.util
import pkgutil
import sys
import types
from collections import deque
from collections.abc import Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from gymnasium.envs import registration

from shmvec._base.objects import script
from shmvec._base.objects.installed import package_of
from shmvec._base.objects.survey import Survey, codes_in, imports_in

# The libraries that we know. Any other is compared in full, and its imports are followed.
# These keep their settings in their own Python data, and little else there.
PLAIN = {"gymnasium", "ale_py", "minigrid", "pettingzoo", "stable_baselines3", "tianshou"}
# These are full of caches. Their settings are public constants, or are carried by our code.
RUNTIMES = {
    *("numpy", "scipy", "numba", "pandas", "polars", "sklearn"),
    *("torch", "jax", "jaxlib", "flax", "optax"),
    *("mujoco", "Box2D", "OpenGL", "glfw", "pygame", "cv2", "PIL", "matplotlib"),
    *("omegaconf", "hydra", "absl"),
}
# These serve the process, and not the envs.
BYSTANDERS = {
    *("__main__", "sys", "shmvec", "cloudpickle", "typing_extensions"),
    *("IPython", "ipykernel", "pytest", "_pytest", "psutil", "rich", "tqdm"),
}
_COMPUTED_IMPORTS = frozenset({"import_module", "__import__"})
_MOST_UNKNOWN = 300  # modules to read, the nearest first


def is_known(module: str) -> bool:
    package = package_of(module)
    listed = any(package in each for each in (PLAIN, RUNTIMES, BYSTANDERS, sys.stdlib_module_names))
    return listed and not script.is_users_module(sys.modules.get(module))


class Reach:
    """It takes over where the survey stops, and follows import statements up to known libraries."""

    def __init__(self, survey: Survey) -> None:
        self.modules: set[str] = set()
        self.beyond: set[str] = set()  # what the known ones among them import
        self.native: set[str] = set()  # packages whose state is not Python's
        self.doubts: dict[str, str] = {}  # by package: why more may matter than can be seen
        self.uses_executor = survey.uses_executor
        self._unknown = 0
        self._packages: set[str] = set()
        if not survey.words.isdisjoint(_COMPUTED_IMPORTS):
            self.doubts["__main__"] = "the envs import a module by a computed name"
        if survey.asks_for_subclasses:
            self.doubts["__main__"] = "the envs ask for subclasses, which the script may have made"
        self._waiting = deque(sorted({*survey.modules, *survey.imports, *_named_in(survey)}))
        followed = set(survey.own_modules)  # of which the survey has found the parts that matter
        while self._waiting:
            if (name := self._waiting.popleft()) not in self.modules and (spec := _spec_of(name)):
                if is_known(name):
                    self._visit_known(spec)
                elif name in followed and not isinstance(spec.loader, ExtensionFileLoader):
                    self.modules.add(name)
                elif self._unknown < _MOST_UNKNOWN:
                    self._visit_unknown(spec)
                else:
                    self.doubts[package_of(name)] = f"{package_of(name)} is too much to compare"

    def note_native(self, package: str) -> None:
        self.native.add(package)
        self.doubts[package] = f"{package} keeps state outside Python"

    def note_cache(self, module: str) -> None:
        self.doubts[package_of(module)] = f"{module} has cached results, which may be settings"

    def _visit_known(self, spec: ModuleSpec) -> None:
        self.modules.add(name := spec.name)
        if package_of(name) == "pettingzoo":  # its registry is compared, so all must have filled it
            self._waiting.extend(sorted(_homes_of_games()))
        if package_of(name) in PLAIN and name not in sys.modules:
            self.beyond.update(*(imports_in(code, spec.parent) for code in _codes_of(spec)))
        elif package_of(name) in PLAIN:
            held = list(vars(sys.modules[name]).values())
            self.beyond.update(each.__name__ for each in held if type(each) is types.ModuleType)

    def _visit_unknown(self, spec: ModuleSpec) -> None:
        name, package, loaded = spec.name, package_of(spec.name), sys.modules.get(spec.name)
        self.modules.add(name)
        self._unknown += 1
        if loaded and isinstance(spec.loader, ExtensionFileLoader):
            self.note_native(package)
        if loaded and package not in self._packages and _is_librarys(loaded):
            self._packages.add(package)  # any of its modules may hold the settings of another
            self._waiting.extend(x for x in list(sys.modules) if package_of(x) == package)
        self._waiting.append(name.rpartition(".")[0] or name)
        for code in _codes_of(spec):
            if not _COMPUTED_IMPORTS.isdisjoint(code.co_names):
                self.doubts.setdefault(package, f"{name} imports a module by a computed name")
            self._waiting.extend(imports_in(code, spec.parent))
            ids = [x for x in code.co_consts if type(x) is str and x in registration.registry]
            self._waiting.extend(map(_home_of, ids))


def _is_librarys(module: types.ModuleType) -> bool:
    """A namespace package has no file, and is nobody's."""
    return bool(vars(module).get("__file__")) and not script.is_users_module(module)


def _named_in(survey: Survey) -> Iterator[str]:
    """Yield the modules that strings stand for, as in "package:Env-v0" or "package.Class"."""
    ids = registration.registry.keys()
    for word in survey.words:
        module, _, name = word.rpartition(".")
        if ":" in word:
            yield word.partition(":")[0]
        elif name in getattr(sys.modules.get(module), "__dict__", ()):
            yield module
        elif word in sys.modules and not survey.words.isdisjoint(_COMPUTED_IMPORTS):
            yield word
    if "make" in survey.words and "gymnasium" in survey.modules and ids.isdisjoint(survey.words):
        # The id is computed, so it may be any.
        yield from (x for x in map(_home_of, list(ids)) if x in sys.modules or not is_known(x))


def _homes_of_games() -> set[str]:
    """Return the packages that have registered games with PettingZoo."""
    own = getattr(sys.modules.get("pettingzoo"), "__dict__", {})
    specs = [*own.get("aec_registry", {}).values(), *own.get("parallel_registry", {}).values()]
    return {package_of(_module_of(x.entry_point)) for x in specs} & sys.modules.keys()


def _home_of(env_id: str) -> str:
    return _module_of(registration.registry[env_id].entry_point)


def _module_of(entry: object) -> str:
    return entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")


def _spec_of(name: str) -> ModuleSpec | None:
    """Find a module without importing it, or its packages."""
    if name in sys.modules:
        if not issubclass(type(sys.modules[name]), types.ModuleType):
            return None
        spec = vars(sys.modules[name]).get("__spec__")
        return spec if spec and spec.name == name else ModuleSpec(name, None)
    with contextlib.suppress(ImportError, KeyError, ValueError):
        if "." not in name:
            return importlib.util.find_spec(name)
        parent = _spec_of(name.rpartition(".")[0])
        for folder in (parent and parent.submodule_search_locations) or ():
            if (finder := pkgutil.get_importer(folder)) and (spec := finder.find_spec(name)):
                return spec
    return None


def _codes_of(spec: ModuleSpec) -> Iterator[types.CodeType]:
    try:
        code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
    except (AttributeError, ImportError, OSError, SyntaxError):
        code = None
    return codes_in(code) if code else iter(())
