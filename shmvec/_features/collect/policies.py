"""Send a policy to the workers as it is now, and give it noise of its own there."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from shmvec._base.envs import generators
from shmvec._base.errors import NotPicklableError, from_signal_handler
from shmvec._base.objects import script
from shmvec._base.objects.faithful import FaithfulPickler, is_users_class
from shmvec._base.objects.pickling import Reduction
from shmvec._base.objects.survey import Survey, codes_in, names_in
from shmvec._base.trees import is_tensor
from shmvec._engine import Crew

_CACHED = type(functools.cache(int))


def pack(policy: object, what: str) -> bytes:
    """The user's own code goes by value, with the globals that it reads, and libraries' by name."""
    pickler = _PolicyPickler(file := io.BytesIO(), policy)
    try:
        pickler.dump(policy)
    except Exception as error:
        if from_signal_handler(error):
            raise
        raise NotPicklableError(
            f"{what} cannot be sent to the workers: {error}. Give it only what it needs, on "
            "the CPU, or leave in_workers off and pass batch_size instead."
        ) from error
    finally:
        for module in pickler.by_value:
            with contextlib.suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class _PolicyPickler(FaithfulPickler):
    def __init__(self, file: io.BytesIO, policy: object) -> None:
        super().__init__(file)
        self.by_value: list[types.ModuleType] = []  # registered with cloudpickle, for now
        self._words = functools.cache(lambda: Survey([policy]).words)
        self._generators: dict[int, tuple[int, type, type | None]] = {}

    def persistent_id(self, obj: object) -> tuple[int, type, type | None] | None:
        """A generator stays behind, and one of its kind is seeded in each worker."""
        kind = type(obj)
        if kind.__name__ not in ("Generator", "RandomState", "Random") or is_users_class(kind):
            return None
        if obj is generators.PYTHON or obj is generators.NUMPY:
            return None
        bits = type(obj.bit_generator) if type(obj) is np.random.Generator else None
        return self._generators.setdefault(id(obj), (len(self._generators), kind, bits))

    def reducer_override(self, given: object) -> Reduction:
        obj: Any = given
        kind = type(obj)
        if is_tensor(obj) and obj.device.type != "cpu":
            raise TypeError(
                f"it holds a tensor on {obj.device}, and each worker would need that GPU"
            )
        if kind is types.ModuleType and script.is_users_module(obj):
            named = {name: value for name, value in vars(obj).items() if name in self._words()}
            return _new_module, (obj.__name__,), named
        if kind is _CACHED and is_users_class(obj):
            if obj.__wrapped__.__code__.co_argcount == 0:  # as for a model that is loaded once
                return functools.partial, (_itself, obj())
            return functools.cache, (obj.__wrapped__,)
        if kind is types.FunctionType or issubclass(kind, type):
            self._register(sys.modules.get(obj.__module__))
        reduced: Reduction = super().reducer_override(obj)
        is_by_value = reduced is not NotImplemented
        if is_by_value and kind is types.FunctionType:
            _refuse_own_imports(obj)
        if (
            is_by_value
            and issubclass(kind, type)
            and reduced[0].__name__.startswith("_make_skeleton")
        ):
            # Without its tracking id, or cloudpickle would change a class that the envs use too.
            return reduced[0], (*reduced[1][:-2], None, reduced[1][-1]), *reduced[2:]
        return reduced

    def _register(self, module: types.ModuleType | None) -> None:
        if module is None or not script.is_users_module(module):
            return
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            self.by_value.append(module)
            cloudpickle.register_pickle_by_value(module)


def _refuse_own_imports(function: types.FunctionType) -> None:
    for name in (x for code in codes_in(function.__code__) for x in names_in(code, "IMPORT_NAME")):
        relative = f"{function.__globals__.get('__package__')}.{name}".rstrip(".")
        if any(script.is_users_module(sys.modules.get(each)) for each in (name, relative)):
            raise TypeError(
                f"{function.__qualname__} imports {name or relative} as it runs, and would find a "
                "worker's stale copy. Import that at the top of its file"
            )


def _new_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def _itself(value: object) -> object:
    return value


class Noise:
    """In a worker: global generators of its own for a user's code, and new ones for its own."""

    def __init__(self, crew: Crew, stream: int, seeds: np.random.SeedSequence) -> None:
        self._aside, self._seeds = functools.partial(crew.aside, stream), seeds
        self._made: dict[int, object] = {}
        self._torch_state: Any = None

    def load(self, packed: bytes) -> object:
        """It runs as that code does, as unpickling may draw too."""
        loaded = self._aside(self._load, packed)
        if "torch" in sys.modules:
            seed = self._seeds.generate_state(3).item(2)
            self._torch_state = sys.modules["torch"].Generator().manual_seed(seed).get_state()
        return loaded

    def run(self, function: Callable[..., object], *arguments: object) -> object:
        if self._torch_state is None:
            return self._aside(function, *arguments)
        of_torch = sys.modules["torch"].default_generator
        envs_state = of_torch.get_state()
        try:
            of_torch.set_state(self._torch_state)
            return self._aside(function, *arguments)
        finally:
            self._torch_state = of_torch.get_state()
            of_torch.set_state(envs_state)

    def _load(self, packed: bytes) -> object:
        unpickler = _PolicyUnpickler(io.BytesIO(packed))
        unpickler.make_generator = self._generator
        loaded = unpickler.load()
        python, numpy = self._seeds.generate_state(2).tolist()
        random.seed(python)
        np.random.mtrand.set_bit_generator(np.random.MT19937(numpy))  # the envs keep theirs
        return loaded

    def _generator(self, number: int, kind: type[Any], bits: type | None) -> object:
        if number not in self._made:
            seed = int(self._seeds.generate_state(4 + number)[-1])
            if kind.__module__.startswith("torch"):
                self._made[number] = kind().manual_seed(seed)
            else:
                self._made[number] = kind(seed if bits is None else bits(seed))
        return self._made[number]


class _PolicyUnpickler(pickle.Unpickler):
    make_generator: Callable[..., object]

    def persistent_load(self, reference: tuple[object, ...]) -> object:
        return self.make_generator(*reference)
