"""The global generators of `random`, `numpy.random` and torch: seed, save and watch them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import random
import sys
from types import MethodType
from typing import Any, Final, NamedTuple, cast

import numpy as np

from shmvec._base.trees import Array

# The objects behind the two modules' functions.
PYTHON: Final = cast(random.Random, cast(MethodType, random.seed).__self__)
NUMPY: Final = cast(np.random.RandomState, cast(MethodType, np.random.rand).__self__)


class Entropy(NamedTuple):
    """What the envs' global generators start from."""

    python: int
    numpy: int
    torch: int
    bit_generator: type[np.random.BitGenerator]


def mark_of(generator: object) -> bytes:
    """Return something that changes with each draw. It is far quicker than asking for the state."""
    return _whole_body(generator).tobytes()


def mark_of_globals() -> tuple[object, ...]:
    bits = np.random.mtrand.get_bit_generator()
    return vars(PYTHON)["gauss_next"], mark_of(PYTHON), mark_of(NUMPY), mark_of(bits)


def seed_for(entropy: Entropy, env_id: int, rebuilds: int, with_torch: bool) -> None:
    """Seed the generators that are in place. torch's is one for the whole worker."""
    random.seed(_seed(entropy.python, env_id, rebuilds))
    # A new one, as the old may be another env's too. This also drops a left-over normal draw.
    np.random.mtrand.set_bit_generator(entropy.bit_generator(0))
    np.random.seed(_seed(entropy.numpy, env_id, rebuilds))
    if with_torch and "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(_seed(entropy.torch, env_id, rebuilds))


def branch_off(env_id: int, rebuilds: int) -> None:
    """Seed them anew from their own states, which a factory may have made the same as before."""
    torch, bits = sys.modules.get("torch"), type(np.random.mtrand.get_bit_generator())
    numbers = random.getrandbits(64), np.random.randint(2**63), torch.initial_seed() if torch else 0
    seed_for(Entropy(*numbers, bits), env_id, rebuilds, with_torch=True)


def start_anew(seed: int, with_torch: bool) -> None:
    """Seed them as a script would."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if with_torch and "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed % 2**64)


def save() -> tuple[object, type, object]:
    bits = type(np.random.mtrand.get_bit_generator())
    return random.getstate(), bits, np.random.get_state(legacy=False)


def load(state: object) -> None:
    python, bits, numpy = cast("tuple[Any, ...]", state)
    random.setstate(python)
    if type(np.random.mtrand.get_bit_generator()) is not bits:
        np.random.mtrand.set_bit_generator(bits(0))
    np.random.set_state(numpy)


def save_torch() -> bytes | None:
    torch = sys.modules.get("torch")
    return None if torch is None else bytes(torch.get_rng_state().numpy())


def load_torch(state: bytes | None) -> None:
    if state is not None and ("torch" in sys.modules or importlib.util.find_spec("torch")):
        torch = importlib.import_module("torch")
        torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


@functools.lru_cache(maxsize=1024)  # which keeps the generator alive
def _whole_body(generator: object) -> memoryview:
    return body_of(generator, type(generator)).data


def body_of(generator: object, c_type: type) -> Array:
    start = object.__basicsize__
    memory = (ctypes.c_uint8 * (c_type.__basicsize__ - start)).from_address(id(generator) + start)
    return np.frombuffer(memoryview(memory), np.uint8)


def _seed(entropy: int, env_id: int, builds: int) -> int:
    digest = hashlib.blake2b(repr((entropy, env_id, builds)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")
