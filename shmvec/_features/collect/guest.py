"""In a worker: run a user's code beside the envs, so that neither disturbs the other."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from shmvec._base.objects import pickling
from shmvec._engine import Crew
from shmvec._features.collect.classes import Classes
from shmvec._features.collect.modes import Modes
from shmvec._features.collect.packing import Jitted, Packed, Renewed

_Result = TypeVar("_Result")
_MOST_TRACES = 8
_MOST_UNSWEPT_BYTES = 1 << 26
_unswept_bytes = 0
_compiled: dict[int, dict[Jitted, Any]] = {}  # by stream, the functions of its latest guest


class Guest(contextlib.AbstractContextManager["Guest"]):
    """It has noise of its own, and the caller's modes and attributes of classes."""

    def __init__(self, crew: Crew, stream: int, seeds: np.random.SeedSequence) -> None:
        self.classes, self._swaps = Classes(), True
        self._aside = functools.partial(crew.aside, stream)
        self._stream, self._seeds = stream, seeds
        self.keys: list[object] = []  # JAX's, as they were renewed
        self._renewals = 0  # how often a generator was asked for
        self._made: dict[int, object] = {}
        self._jitted: dict[Jitted, object] = {}
        self._modes: Modes | None = None
        self._torch_state: Any = None

    def __exit__(self, *_: object) -> None:
        self.classes.leave()

    def load(self, packed: Packed) -> object:
        """It runs as that code does, as unpickling may draw too."""
        torch = sys.modules.get("torch")
        envs_state = torch and torch.get_rng_state()
        self._aside(_import, packed.imports)
        if packed.caller != os.getpid():
            _keep_jax_off_the_gpu()
        _sweep(len(packed.pickled))
        of_jax = packed.modes._replace(torch=None).unlike_here()  # it rounds arrays as they arrive
        with self, of_jax.held() if of_jax else contextlib.nullcontext():
            loaded = self._aside(self._load, packed)
        if torch:
            torch.set_rng_state(envs_state)
        if "torch" in sys.modules:
            seed = self._seeds.generate_state(3).item(2)
            self._torch_state = sys.modules["torch"].Generator().manual_seed(seed).get_state()
        self._modes, _compiled[self._stream] = packed.modes.unlike_here(), self._jitted
        return loaded

    def stay(self) -> None:
        """Leave its classes entered, beside envs that cannot see them. A swap takes 30 us."""
        self.classes.enter()
        self._swaps = False

    def run(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        try:
            if self._swaps:
                self.classes.enter()
            if self._modes is None:
                return self._with_noise(function, arguments)
            with self._modes.held():
                return self._with_noise(function, arguments)
        finally:
            if self._swaps:
                self.classes.leave()

    def _with_noise(
        self, function: Callable[..., _Result], arguments: tuple[object, ...]
    ) -> _Result:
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

    def _load(self, packed: Packed) -> object:
        loaded = pickling.loads(packed.pickled, self._resolve)
        python, numpy = self._seeds.generate_state(2).tolist()
        random.seed(python)
        np.random.mtrand.set_bit_generator(np.random.MT19937(numpy))
        return loaded

    def _resolve(self, stand_in: Renewed | Jitted | str) -> object:
        if isinstance(stand_in, Renewed):
            self._renewals += 1
            if stand_in.number not in self._made:
                self._made[stand_in.number] = self._generator(*stand_in)
            return self._made[stand_in.number]
        if not isinstance(stand_in, Jitted):
            return self.classes
        if stand_in not in self._jitted:
            before = self._renewals
            new = pickling.loads(stand_in.pickled, self._resolve)  # also for its classes
            old = _compiled.get(self._stream, {}).get(stand_in, new)
            if old._cache_size() > _MOST_TRACES:  # noqa: SLF001
                sys.modules["jax"].clear_caches()  # they keep each static argument, as a policy
            self._jitted[stand_in] = new if self._renewals > before else old
        return self._jitted[stand_in]

    def _generator(self, number: int, kind: type[Any] | None, details: Any) -> object:  # noqa: ANN401
        seed = int(self._seeds.generate_state(4 + number)[-1])
        if kind is None:
            keys = importlib.import_module("jax.random")
            self.keys.append(keys.split(keys.key(np.uint32(seed), impl=details[0]), details[1]))
            return self.keys[-1]
        if kind.__module__.startswith("torch"):
            return kind().manual_seed(seed)
        return kind(seed if details is None else details(seed))


def _import(names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(ImportError):  # the policy will meet it, or expects it
            importlib.import_module(name)


def _sweep(size: int) -> None:
    """Functions and their globals form cycles, so earlier weights wait for a full collection."""
    global _unswept_bytes
    _unswept_bytes += size
    if _unswept_bytes > _MOST_UNSWEPT_BYTES:
        _unswept_bytes = 0
        gc.collect()


def _keep_jax_off_the_gpu() -> None:
    """Each worker would claim most of its memory. Envs that use JAX have their devices by now."""
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", "cpu")
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
