"""Find what a policy has changed in itself, by name. In a worker, that would be lost."""

from __future__ import annotations

import collections
import contextlib
import enum
import pickle
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, cast

import numpy as np
from gymnasium.utils import EzPickle

from shmvec._base.errors import BadValueError
from shmvec._base.objects import script
from shmvec._base.objects.faithful import attributes_of, is_users_class
from shmvec._base.trees import is_tensor
from shmvec._features.collect.classes import is_own_attribute
from shmvec._features.collect.packing import is_flaxs_noise, is_generator

_Parts: TypeAlias = Iterable[tuple[str, object]]
_Place: TypeAlias = tuple[str, int]
_KEEP_NO_STATE = (("jaxlib", "PjitFunction"), ("torch", "autocast"))
_MOST_NAMES = 4
_LONG = 100
_ELSEWHERE = "or leave in_workers off and pass batch_size."


class Watch:
    """It sees what a pickle would: an attribute that `__getstate__` leaves out is free."""

    def __init__(self, policy: object, classes: Iterable[type], what: str = "the policy") -> None:
        self._policy, self._classes, self._what = policy, list(classes), what
        self._in_streams: list[object] = []
        self._before, self._keys = self._look()

    def require_unchanged(self, renewed_keys: list[object]) -> None:
        (now, keys), before = self._look(), self._before
        if now != before:
            changed = [*{x[0]: 0 for x in now | before if now.get(x) != before.get(x)}]
            names = [x for x in changed if not any(_holds(y, x) for y in changed[:99])]
            listed = ", ".join(names[:_MOST_NAMES]) + ", and more" * (len(names) > _MOST_NAMES)
            raise BadValueError(
                f"{self._what} changes {listed}, which would be lost with its copy in the worker. "
                "Keep an episode's state in `memory`, change the rest between calls, put a module "
                f"in eval() mode, let __getstate__ drop a cache, {_ELSEWHERE}"
            )
        for key in renewed_keys:
            places = [at for at, held in self._keys.items() if held is key]
            if all(keys[at] is key for at in places) and not any(
                x is key for x in self._in_streams
            ):
                name = places[0][0] if places else "that a jitted function captures"
                raise BadValueError(
                    f"the policy never replaces the JAX key {name}, so it is not known whether "
                    "each worker needs another. Split it at each call and keep the new key, or "
                    f"hold a constant one as jax.random.key_data(key), {_ELSEWHERE}"
                )

    def _look(self) -> tuple[dict[_Place, object], dict[_Place, object]]:
        """Return something to compare for each name, and JAX's keys."""
        found: dict[_Place, object] = {}
        counts = collections.Counter[str]()
        seen: dict[int, tuple[str, object]] = {}  # it keeps temporaries alive
        waiting, keys = collections.deque([("policy", self._policy)]), dict[_Place, object]()
        for cls in self._classes:
            own = [(x, y) for x, y in vars(cls).items() if is_own_attribute(x, y)]
            waiting += [(f"{cls.__qualname__}.{name}", value) for name, value in own]
        while waiting:
            name, value = waiting.popleft()
            place = name, counts[name]  # several things may go by one name
            counts[name] += 1
            if type(value) in script.ATOMS:
                found[place] = (value,) if value == value else "nan"
            elif is_generator(value):
                found[place] = type(value)
                keys |= {place: value} if hasattr(value, "dtype") else {}
            elif is_flaxs_noise(value):
                found[place] = type(value)
                self._in_streams += sys.modules["jax"].tree.leaves(value)
            elif id(value) in seen and type(value) is not tuple:
                found[place] = seen[id(value)][0]
            else:
                seen[id(value)] = name, value
                found[place], parts = _opened(value, name)
                waiting += parts
        return found, keys


def _holds(outer: str, inner: str) -> bool:
    return inner.startswith((f"{outer}.", f"{outer}["))


def _opened(given: object, name: str) -> tuple[object, _Parts]:
    """Return what can be compared of an object itself, and what it holds."""
    value: Any = given
    kind = type(value)
    if kind is dict and "__builtins__" in value:  # a function's globals
        return kind, _named("", value)
    if kind is dict or kind is collections.OrderedDict:
        if len(value) > _LONG and script.ATOMS.issuperset(map(type, value.values())):
            return dict(value), ()
        return kind, [(f"{name}[{key!r}]", each) for key, each in value.items()]
    if kind is list or kind is tuple:
        if script.ATOMS.issuperset(map(type, value)):
            return list(value), ()
        return kind, [(f"{name}[{at}]", each) for at, each in enumerate(value)]
    if kind is set or kind is frozenset:
        return frozenset(value), ()
    if is_tensor(value) and value.layout == sys.modules["torch"].strided:
        content = value.detach().resolve_conj().resolve_neg().reshape(-1)
        content = content.int_repr() if value.is_quantized else content
        if content.stride() != (1,):
            content = content.new_empty(len(content)).copy_(content)
        grad = [(f"{name}.grad", value.grad)] if value.is_leaf else []
        return (
            value.dtype,
            value.shape,
            _sum(content.view(sys.modules["torch"].uint8).numpy()),
        ), grad
    if isinstance(value, np.ndarray | np.generic) or kind.__name__ == "ArrayImpl":
        if not (array := np.asarray(value)).dtype.hasobject:
            return (array.dtype, array.shape, _sum(array)), ()
        return array.shape, [(name, array.ravel().tolist())]
    if kind is types.FunctionType:
        return value.__code__, _of_function(value, name)
    if kind is types.ModuleType and sys.modules.get(value.__name__) is not value:
        return kind, _named(f"{value.__name__}.", vars(value))
    if isinstance(value, type | types.ModuleType | enum.Enum):
        return id(value), ()
    if kind in (types.MethodType, classmethod, staticmethod):
        return kind, [(name, getattr(value, x, None)) for x in ("__self__", "__func__")]
    if kind is property:
        return kind, [(name, value.fget)]
    return kind, _of_object(value, name)


def _of_function(function: types.FunctionType, name: str) -> Iterator[tuple[str, object]]:
    """Of one that came by value. A library's own state is the worker's."""
    if script.is_module_space(cast("dict[object, object]", function.__globals__)):
        return
    for variable, cell in zip(
        function.__code__.co_freevars, function.__closure__ or (), strict=True
    ):
        with contextlib.suppress(ValueError):  # it is empty
            yield variable, cell.cell_contents
    yield from _named(f"{name}.", vars(function))
    yield f"{name}.__defaults__", (function.__defaults__, function.__kwdefaults__)
    yield "", function.__globals__


def _of_object(value: object, name: str) -> Iterator[tuple[str, object]]:
    reduced: Any = None
    kind = type(value)
    if (kind.__module__.partition(".")[0], kind.__name__) in _KEEP_NO_STATE:
        return
    if not isinstance(value, EzPickle):
        with contextlib.suppress(Exception):
            reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):  # such as a function with a cache
        yield name, getattr(value, "__wrapped__", None)
        return
    if reduced is None:
        yield from _named(f"{name}.", attributes_of(value))
        return
    parts: Any = (*reduced, None, None, None)[1:5]
    arguments, state, items, pairs = parts
    if kind.__module__ == "stable_baselines3.common.distributions":  # each call makes it anew
        state = {key: each for key, each in state.items() if key != "distribution"}
    if is_users_class(kind) and type(state) is dict:  # one that it makes itself is not renewed
        dropped = {x: y for x, y in attributes_of(value).items() if x not in state}
        yield from _named(
            f"{name}.", {x: _state_of(y) for x, y in dropped.items() if is_generator(y)}
        )
    has_slots = type(state) is tuple and len(state) == 2 and type(state[1]) is dict
    for part in filter(lambda x: x is not None, state if has_slots else [state]):
        yield from _named(f"{name}.", part) if type(part) is dict else [(name, part)]
    yield from [(name, each) for each in (*arguments, [*(items or ())], dict(pairs or ()))]


def _state_of(generator: Any) -> object:  # noqa: ANN401
    is_torchs = type(generator).__module__.startswith("torch")
    return generator.get_state() if is_torchs else pickle.dumps(generator)


def _named(prefix: str, attributes: dict[str, object]) -> _Parts:
    """In one order, as that decides under which name a shared object is met."""
    names = sorted((x for x in attributes if not str(x).startswith("__")), key=str)
    return [(f"{prefix}{name}", attributes[name]) for name in names]


def _sum(array: np.ndarray[Any, Any]) -> int:
    return zlib.crc32(array.ravel("K").view(np.uint8).data)
