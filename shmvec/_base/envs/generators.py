"""Give each env of a group its own state of the global `random` and `numpy.random`.

Rule: before an env runs, both generators get that env's state, whether or not it will draw. What is
swapped is the C body of the two objects, so a draw by any name for them finds it.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import hashlib
import importlib.util
import random
import sys
from typing import Any

import numpy as np

from shmvec._base.trees import Array
from shmvec._engine.core import Core
from shmvec._engine.core.streams import Streams
from shmvec._engine.wire.messages import Entropy


def mark_of(generator: object) -> bytes:
    """Return something that changes with each draw. It is far quicker than asking for the state."""
    return _whole_body(generator).tobytes()


def mark_of_globals() -> tuple[object, ...]:
    python, numpy = random._inst, np.random.mtrand
    left_over = vars(python)["gauss_next"]
    return left_over, mark_of(python), mark_of(numpy._rand), mark_of(numpy.get_bit_generator())


def seed_for(entropy: Entropy, env_id: int, rebuilds: int, with_torch: bool) -> None:
    """Seed the generators that are in place. torch's is one for the whole worker."""
    random.seed(_seed(entropy.python, env_id, rebuilds))
    # A new one, as the old may be another env's too. This also drops a left-over normal draw.
    np.random.mtrand.set_bit_generator(entropy.bit_generator(0))
    np.random.seed(_seed(entropy.numpy, env_id, rebuilds))
    if with_torch and "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(_seed(entropy.torch, env_id, rebuilds))


def save() -> tuple[object, type, object]:
    bits = type(np.random.mtrand.get_bit_generator())
    return random.getstate(), bits, np.random.get_state(legacy=False)


def load(state: Any) -> None:
    python, bits, numpy = state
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


def new_streams(core: Core, count: int) -> Streams:
    """Return the means to swap, with the present state as each of `count` envs' own."""
    python, numpy = random._inst, np.random.mtrand._rand
    # numpy's body points to its bit generator and lock, so each copy must own a reference to them.
    for owned in gc.get_referents(numpy) * (count - 1):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owned))
    first, second = _body(python, random.Random.__mro__[1]), _body(numpy, type(numpy))
    stored = np.tile(first, (count, 1)), np.tile(second, (count, 1))
    return core.Streams((first, second), stored, python, [None] * count)


@functools.lru_cache(maxsize=1024)  # which keeps the generator alive
def _whole_body(generator: object) -> memoryview:
    return _body(generator, type(generator)).data


def _body(generator: object, c_type: type) -> Array:
    start = object.__basicsize__
    memory = (ctypes.c_uint8 * (c_type.__basicsize__ - start)).from_address(id(generator) + start)
    return np.frombuffer(memoryview(memory), np.uint8)


def _seed(entropy: int, env_id: int, builds: int) -> int:
    digest = hashlib.blake2b(repr((entropy, env_id, builds)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")
