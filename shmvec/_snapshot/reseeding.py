"""Start anew every generator that an env holds."""

from __future__ import annotations

import itertools
import operator
import random
import re
import sys
from collections.abc import Sequence
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.utils import seeding

from shmvec._base.envs import generators
from shmvec._base.envs.layers import has_hooks, layers_of
from shmvec._base.objects.faithful import state_of
from shmvec._snapshot.holdings import walk

_LAZY = gymnasium.Space, gymnasium.Env, gymnasium.vector.VectorEnv  # they make theirs at first use
_WRAPPERS = gymnasium.Wrapper, gymnasium.vector.VectorWrapper
_NUMPYS = np.random.Generator, np.random.RandomState, np.random.BitGenerator
_KEY = re.compile("key|rng|seed|random", re.IGNORECASE)


def make_generator(obj: object, seed: np.random.SeedSequence | None = None) -> None:
    """Have a space or an env make its generator now, or else each copy would make another."""
    kind = type(obj)
    is_lazy = issubclass(kind, _LAZY) and not issubclass(kind, _WRAPPERS)
    if is_lazy and getattr(obj, "_np_random", False) is None:
        number = _number(seed or np.random.SeedSequence())
        # The base classes' methods do nothing else, and reach no other's generator.
        if isinstance(obj, gymnasium.Space):
            gymnasium.Space.seed(obj, number)
        elif isinstance(obj, gymnasium.Env):
            gymnasium.Env.reset(obj, seed=number)
        elif isinstance(obj, gymnasium.vector.VectorEnv):
            gymnasium.vector.VectorEnv.reset(obj, seed=number)


def start_anew(env: object, seed: int, salt: int = 0) -> None:
    """Give each generator a stream that follows from the seed and from its place in the env.

    `np_random` is as a reset would set it, and a shard's next env gets the next seed.
    """
    seeds, own = itertools.count(seed), layers_of(env)
    done: list[object] = [generators.PYTHON, generators.NUMPY]
    kinds: tuple[type, ...] = (*_NUMPYS, *_LAZY, np.random.SeedSequence, random.Random)
    if torch := sys.modules.get("torch"):
        done, kinds = [*done, torch.default_generator], (*kinds, torch.Generator)
    for layer in own:
        if hasattr(type(layer), "__shmvec_seed__"):  # a `Replayable`, which must note it
            layer.__shmvec_seed__(next(seeds))
            done += [layer, *(obj for _, obj in walk([layer.env]))]
        else:
            done += seed_np_random(layer, seeds)
    closed = {id(_source_of(obj)) for obj in done}
    for place, obj in walk(own, closed):
        if issubclass(type(obj), kinds) and id(_source_of(obj)) not in closed:
            _restart(obj, np.random.SeedSequence([seed, salt, int.from_bytes(place, "little")]))
            closed |= {id(_source_of(obj))} - {id(obj)}
    if "jax" in sys.modules:
        for place, obj in list(walk(own, closed)):
            if id(obj) not in closed:
                _replace_jax_keys(obj, [seed, salt, int.from_bytes(place, "little")])


def _replace_jax_keys(holder: object, entropy: list[int]) -> None:
    """A key cannot be changed, so its holder gets another."""
    parts: Any = holder if isinstance(holder, dict | list) else state_of(holder)[0] or {}
    named = parts.items() if isinstance(parts, dict) else enumerate(parts)
    for at, (name, old) in enumerate(named):
        if (new := _with_new_keys(old, name, [*entropy, at])) is not old:
            parts[name] = new


def _with_new_keys(value: object, name: object, entropy: list[int]) -> object:
    jax = sys.modules["jax"]
    if isinstance(value, tuple):
        named = enumerate(zip(getattr(value, "_fields", [name] * len(value)), value, strict=False))
        new = [_with_new_keys(each, field, [*entropy, at]) for at, (field, each) in named]
        return value if all(map(operator.is_, new, value)) else tuple.__new__(type(value), new)
    if not isinstance(value, jax.Array):
        return value
    is_typed = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    # Only its name tells a key of the older kind from any two numbers.
    if not (
        is_typed or (value.dtype == np.uint32 and value.shape == (2,) and _KEY.search(str(name)))
    ):
        return value
    old = jax.random.key_data(value)
    words = np.random.SeedSequence(entropy).generate_state(old.size).reshape(old.shape)
    key = jax.random.wrap_key_data(words, impl=jax.random.key_impl(value))
    return key if is_typed else jax.random.key_data(key)


def seed_np_random(layer: object, seeds: itertools.count[int]) -> Sequence[object]:
    """Return the generator that took the next seed, if the layer has one."""
    core = layer.unwrapped if has_hooks(layer) and hasattr(layer, "unwrapped") else layer
    names = getattr(core, "__dict__", {})
    is_env = isinstance(core, gymnasium.Env) and not isinstance(core, gymnasium.Wrapper)
    old: Any = names.get("_np_random", names.get("np_random"))
    if not (is_env or isinstance(old, np.random.Generator)):
        return []
    new, names["_np_random_seed"] = seeding.np_random(next(seeds))
    if type(getattr(old, "bit_generator", None)) is not type(new.bit_generator):
        names["np_random" if "np_random" in names else "_np_random"] = new
        return [new]
    _take_over(old.bit_generator, new.bit_generator)  # others may hold it too
    return [old]


def _source_of(obj: object) -> object:
    """Several of numpy's generators may draw from one source of bits."""
    if issubclass(type(obj), np.random.RandomState):
        return cast(np.random.RandomState, obj)._bit_generator  # noqa: SLF001 (it has no public name)
    is_generator = issubclass(type(obj), np.random.Generator)
    return cast(np.random.Generator, obj).bit_generator if is_generator else obj


def _restart(obj: object, seed: np.random.SeedSequence) -> None:
    if isinstance(bits := _source_of(obj), np.random.BitGenerator):
        _take_over(bits, type(bits)(seed))
        if isinstance(obj, np.random.RandomState):  # drop a left-over normal draw
            obj.set_state({**bits.state, "has_gauss": 0, "gauss": 0.0})
    elif isinstance(obj, np.random.SeedSequence):
        _restart_sequence(obj, seed)
    elif isinstance(obj, random.Random):
        obj.seed(_number(seed))
    elif isinstance(obj, _LAZY):
        make_generator(obj, seed)
    else:
        cast(Any, obj).manual_seed(_number(seed))  # torch's


def _take_over(bits: np.random.BitGenerator, new: np.random.BitGenerator) -> None:
    """Unlike `state`, this includes what `spawn` starts from."""
    cast(Any, bits).__setstate__(new.__getstate__())
    if bits.seed_seq is not new.seed_seq:  # as before numpy 2
        _restart_sequence(bits.seed_seq, cast(np.random.SeedSequence, new.seed_seq))


def _restart_sequence(sequence: object, seed: np.random.SeedSequence) -> None:
    if type(sequence) is np.random.SeedSequence:
        np.random.SeedSequence.__init__(sequence, **seed.state)


def _number(seed: np.random.SeedSequence) -> int:
    return int(seed.generate_state(1, np.uint64)[0])
