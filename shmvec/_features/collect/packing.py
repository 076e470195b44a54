"""In the caller: pickle a policy as it is now, with all that its code reads. See guest.py."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import Space

from shmvec._base.envs import generators
from shmvec._base.errors import NotPicklableError, from_signal_handler
from shmvec._base.objects import pickling, script
from shmvec._base.objects.faithful import FaithfulPickler, is_users_class, reduce_function
from shmvec._base.objects.pickling import Reduction
from shmvec._base.objects.survey import Survey, codes_in, globals_in
from shmvec._base.trees import is_tensor
from shmvec._features.collect import classes, constants
from shmvec._features.collect.modes import Modes

_CACHED = type(functools.cache(int))
_FRAMEWORKS = ("torch", "jax")
_OF_JAX = ("jax.", "jaxlib")
_OF_A_MODULE = ("__name__", "__package__", "__file__")
_COMMON = script.ATOMS | {tuple, dict, list}
_EMPTY = types.CellType()


class Packed(NamedTuple):
    pickled: bytes
    imports: list[str]  # the frameworks that a worker must set up before they are used
    modes: Modes
    caller: int  # its process


class Renewed(NamedTuple):
    """A generator stays behind, and one of its kind is seeded in each worker."""

    number: int
    kind: type | None  # None for JAX's keys
    details: Any  # the class of a numpy generator's bits, or the keys' kind and shape


class Jitted(NamedTuple):
    """Pickled apart, so that a worker can tell if it has compiled the same function before."""

    pickled: bytes


def pack(value: object, what: str, environment: Mapping[str, str]) -> Packed:
    """The user's own code goes by value, with the globals that it reads. Libraries' goes by name,
    with the constants that it reads. `environment` is the one that the workers got."""
    shared = _Shared(value)
    try:
        pickled = pickling.dump_with(_Pickler(file := io.BytesIO(), shared), file, value)
    except Exception as error:
        if from_signal_handler(error):
            raise
        raise NotPicklableError(
            f"{what} cannot be sent to the workers: {str(error).rstrip('.')}. Give it only what "
            "it needs, on the CPU, or leave in_workers off and pass batch_size instead."
        ) from error
    finally:
        for module in shared.by_value:
            with contextlib.suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)
    imports = [name for name in _FRAMEWORKS if name in shared.imports]
    read = constants.read_by(frozenset(shared.by_name), frozenset(shared.names))
    return Packed(pickled, imports, Modes.now(environment, read), os.getpid())


def is_generator(obj: object) -> bool:
    kind = type(obj)
    names = "Generator", "RandomState", "Random", "PRNGKeyArray"
    return kind.__name__ in names and not is_users_class(kind)


def is_flaxs_noise(obj: object) -> bool:
    """Its streams keep their key, and count their draws."""
    return type(obj).__name__ in ("RngKey", "RngCount") and type(obj).__module__.startswith("flax.")


class _Shared:
    """Among the picklers of one value."""

    def __init__(self, value: object) -> None:
        self.by_value: list[types.ModuleType] = []  # registered with cloudpickle, for now
        self.words = functools.cache(lambda: Survey([value]).words)
        self.stand_ins: dict[int, tuple[object, Renewed | Jitted | None]] = {}
        self.imports: set[str] = set()
        self.by_name: set[object] = set()  # the functions, classes and modules of unknown libraries
        self.names: set[str] = set()  # that the user's functions have


class _Pickler(FaithfulPickler):
    def __init__(self, file: io.BytesIO, shared: _Shared, part: object = None) -> None:
        """`part` is the jitted function that it pickles, if it is for one."""
        super().__init__(file)
        self._shared, self._part, self._meetings = shared, part, 0
        self._constant: list[object] = []  # keys
        self._spaces: dict[int, dict[str, object]] = {}  # what stands for each module's globals

    def persistent_id(self, obj: object) -> Renewed | Jitted | str | None:
        if type(obj) in _COMMON:
            return None
        if obj is classes.HERE:
            return "classes"
        known = self._shared.stand_ins
        if self._part is not None and is_flaxs_noise(obj):  # a jitted function cannot advance it
            self._constant += sys.modules["jax"].tree.leaves(obj)
        if self._constant and any(obj is each for each in self._constant):
            return None
        if is_generator(obj) and obj is not generators.PYTHON and obj is not generators.NUMPY:
            self._shared.imports |= {"jax"} if hasattr(obj, "dtype") else set()
            number = sum(type(each) is Renewed for _, each in known.values())
            return known.setdefault(id(obj), (obj, Renewed(number, *_kind_of(obj))))[1]
        if type(obj).__name__ != "PjitFunction":
            return None
        if self._part is not None:
            self._meetings += obj is self._part
        elif id(obj) not in known:
            part = _Pickler(file := io.BytesIO(), self._shared, obj)
            pickled = pickling.dump_with(part, file, obj)
            # One that captures its own holder must stay with it.
            known[id(obj)] = obj, Jitted(pickled) if part._meetings == 1 else None
        return None if self._part is not None else known[id(obj)][1]

    def reducer_override(self, given: object) -> Reduction:
        obj: Any = given
        kind = type(obj)
        if is_tensor(obj) and obj.device.type != "cpu":
            raise TypeError(f"it holds a tensor on {obj.device}")
        if f"{obj.__name__ if kind is types.ModuleType else kind.__module__}.".startswith(_OF_JAX):
            self._shared.imports.add("jax")
        if self._part is None and isinstance(obj, Space) and vars(obj).get("_np_random", 0) is None:
            # It would seed itself from the system, as it draws.
            return object.__new__, (kind,), vars(obj) | {"_np_random": np.random.default_rng()}
        if kind is types.ModuleType and script.is_users_module(obj):
            words = self._shared.words()
            return _new_module, (obj.__name__,), {x: y for x, y in vars(obj).items() if x in words}
        if kind is _CACHED and is_users_class(obj):
            if obj.__wrapped__.__code__.co_argcount == 0:  # as for a model that is loaded once
                return functools.partial, (_itself, obj())
            return functools.cache, (obj.__wrapped__,)
        if kind is types.FunctionType and _is_users(obj):
            return self._reduce_function(obj)
        if kind is types.FunctionType or issubclass(kind, type):  # a library may have wrapped it
            self._register(sys.modules.get(obj.__module__))
        if constants.is_unknown(obj):
            self._shared.by_name.add(obj)
        reduced: Reduction = super().reducer_override(obj)
        if reduced is not NotImplemented and issubclass(kind, type) and len(reduced) > 2:
            return classes.reduction(obj, reduced)
        return reduced

    def _reduce_function(self, function: types.FunctionType) -> Reduction:
        """cloudpickle's way takes a millisecond, as it looks through all imported modules."""
        space = function.__globals__
        self._shared.imports |= _imports_of(function)
        about = {name: space[name] for name in _OF_A_MODULE if name in space}
        own = self._spaces.setdefault(id(space), about)
        make, parts, state, *_ = reduce_function(function, own)
        if state[1].pop("__annotate__", None):  # it holds all of a method's class
            with contextlib.suppress(NameError):
                state[1]["__annotations__"] = function.__annotations__
        read = {name: space[name] for name in sorted(globals_in(function.__code__) & space.keys())}
        held = [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY]
        names = {name for each in codes_in(function.__code__) for name in each.co_names}
        self._shared.names |= names
        inner = _submodules(sorted(names), [*read.values(), *held])
        return make, parts, (state, read, inner), None, None, _fill_function

    def _register(self, module: types.ModuleType | None) -> None:
        if module is None or not script.is_users_module(module):
            return
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            self._shared.by_value.append(module)
            cloudpickle.register_pickle_by_value(module)


def _kind_of(generator: object) -> tuple[type | None, object]:
    found: Any = generator
    if type(found).__name__ == "PRNGKeyArray":
        return None, (str(sys.modules["jax"].random.key_impl(found)), found.shape)
    return type(found), type(found.bit_generator) if type(found) is np.random.Generator else None


def _is_users(function: types.FunctionType) -> bool:
    space = function.__globals__
    module = sys.modules.get(space.get("__name__", ""))
    return space is script.own_globals() or script.is_users_module(module)


def _submodules(names: list[str], values: list[object]) -> list[types.ModuleType]:
    """Return those that code reaches as attributes, which a worker may have yet to import."""
    found = [each for each in values if isinstance(each, types.ModuleType)]
    found = [each for each in found if not script.is_users_module(each)]
    for module in found:  # which grows
        inner = (sys.modules.get(f"{module.__name__}.{name}") for name in names)
        found += [each for each in inner if type(each) is types.ModuleType and each not in found]
    return found


def _fill_function(
    function: types.FunctionType, parts: tuple[pickling.State, dict[str, object], object]
) -> None:
    pickling.set_attributes(function, parts[0])
    function.__globals__.update(parts[1], __builtins__=vars(builtins))


def _imports_of(function: types.FunctionType) -> set[str]:
    """Return the packages that it imports as it runs, and refuse the user's own."""
    names = globals_in(function.__code__, "IMPORT_NAME")
    for name in names:
        relative = f"{function.__globals__.get('__package__')}.{name}".rstrip(".")
        if any(script.is_users_module(sys.modules.get(each)) for each in (name, relative)):
            raise TypeError(
                f"{function.__qualname__} imports {name or relative} as it runs, and would find a "
                "worker's stale copy. Import that at the top of its file"
            )
    return {name.partition(".")[0] for name in names}


def _new_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def _itself(value: object) -> object:
    return value
