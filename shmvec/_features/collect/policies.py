"""Send a policy to the workers as it is now, and give it noise of its own there."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import random
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, cast

import cloudpickle
import numpy as np

from shmvec._base.envs import generators
from shmvec._base.errors import NotPicklableError, from_signal_handler
from shmvec._base.objects import script
from shmvec._base.objects.faithful import FaithfulPickler, is_users_class
from shmvec._base.objects.survey import Survey, codes_in, names_in
from shmvec._base.trees import is_tensor
from shmvec._engine.core import Core
from shmvec._engine.core.streams import Streams
from shmvec._engine.worker.streams import new_streams

_CACHED = type(functools.cache(int))


def pack(policy: object) -> bytes:
    """The user's own code goes by value, with the globals that it reads, and libraries' by name."""
    pickler = _PolicyPickler(file := io.BytesIO(), policy)
    try:
        pickler.dump(policy)
    except Exception as error:
        if from_signal_handler(error):
            raise
        raise NotPicklableError(
            f"the policy cannot be sent to the workers: {error}. Give it only what it needs, on "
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

    def persistent_id(self, obj: Any) -> tuple[int, type, type | None] | None:
        """A generator stays behind, and one of its kind is seeded in each worker."""
        kind = type(obj)
        if kind.__name__ not in ("Generator", "RandomState", "Random") or is_users_class(kind):
            return None
        if obj is generators.PYTHON or obj is generators.NUMPY:
            return None
        bits = type(obj.bit_generator) if kind is np.random.Generator else None
        return self._generators.setdefault(id(obj), (len(self._generators), kind, bits))

    def reducer_override(self, obj: Any) -> Any:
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
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            return reduced
        if kind is types.FunctionType:
            _refuse_own_imports(obj)
        if issubclass(kind, type) and reduced[0].__name__.startswith("_make_skeleton"):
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


class NoisyPolicy:
    """In a worker: the policy, which has global generators of its own while it runs."""

    def __init__(self, core: Core, packed: bytes, noise: np.random.SeedSequence) -> None:
        self._streams, self._noise = _second_stream(cast(Hashable, core)), noise
        self._made: dict[int, object] = {}
        self._torch_state: Any = None
        self._policy: Callable[..., Any] = self._load
        self(packed)
        if "torch" in sys.modules:
            seed = noise.generate_state(3).item(2)
            self._torch_state = sys.modules["torch"].Generator().manual_seed(seed).get_state()

    def __call__(self, *arguments: object) -> object:
        of_torch = None if self._torch_state is None else sys.modules["torch"].default_generator
        envs_state = of_torch and of_torch.get_state()
        try:
            self._streams.hand_to(1)
            if of_torch is not None:
                of_torch.set_state(self._torch_state)
            return self._policy(*arguments)
        finally:
            self._streams.hand_to(0)
            if of_torch is not None:
                self._torch_state = of_torch.get_state()
                of_torch.set_state(envs_state)

    def _load(self, packed: bytes) -> None:
        """It runs as the policy does, as unpickling may draw too."""
        unpickler = _PolicyUnpickler(io.BytesIO(packed))
        unpickler.make_generator = self._generator
        self._policy = unpickler.load()
        python, numpy = self._noise.generate_state(2).tolist()
        random.seed(python)
        np.random.mtrand.set_bit_generator(np.random.MT19937(numpy))  # the envs keep theirs

    def _generator(self, number: int, kind: Any, bits: Any) -> object:
        if number not in self._made:
            seed = int(self._noise.generate_state(4 + number)[-1])
            if kind.__module__.startswith("torch"):
                self._made[number] = kind().manual_seed(seed)
            else:
                self._made[number] = kind(seed if bits is None else bits(seed))
        return self._made[number]


class _PolicyUnpickler(pickle.Unpickler):
    make_generator: Callable[..., object]

    def persistent_load(self, reference: tuple[object, ...]) -> object:
        return self.make_generator(*reference)


@functools.cache
def _second_stream(core: Core) -> Streams:
    """Seat 0 is whichever env held the generators last, and seat 1 the policy."""
    return new_streams(core, 2)
