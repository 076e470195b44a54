"""What a pool's global generators start from. It follows from the state of the caller's.

A seeded script must repeat, two pools must differ, and the caller must draw what it would have
drawn without them. So each pool counts itself in bits of the caller's generators that no draw uses:
a Mersenne Twister reads only the top bit of its first word, and seeding sets the count anew.
"""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import pickle
import random
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from shmvec._base.envs.generators import Entropy

_UNUSED_BITS = (1 << 31) - 1
_TORCHS_FIRST_WORD = 3  # of 64 bits, after the seed and the position
_counts = contextvars.ContextVar("counts", default=True)


def for_new_pool() -> Entropy:
    kind = type(np.random.mtrand.get_bit_generator())
    of_python = _take(random.getstate, _count_in_python)
    of_numpy = _take(lambda: np.random.get_state(legacy=False), _count_in_numpy)
    if (torch := sys.modules.get("torch")) is None:
        return Entropy(of_python, of_numpy, secrets.randbits(128), kind)
    of_torch = _take(lambda: np.from_dlpack(torch.get_rng_state()).tobytes(), _count_in_torch)
    return Entropy(of_python, of_numpy, of_torch, kind)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For pools of our own, which must not change the seeds of the caller's later ones."""
    token = _counts.set(False)
    try:
        yield
    finally:
        _counts.reset(token)


def _take(read: Callable[[], object], count: Callable[[], None]) -> int:
    """A write would undo what another thread draws meanwhile, and a moving state needs no count."""
    digest = _digest(read())
    if threading.active_count() > 1:
        time.sleep(0.001)
    if _counts.get() and _digest(read()) == digest:
        count()
    return digest


def _count_in_python() -> None:
    version, (first, *words), normal = random.getstate()
    random.setstate((version, (_counted(first), *words), normal))


def _count_in_numpy() -> None:
    bits = np.random.mtrand.get_bit_generator()
    if type(bits) is not np.random.MT19937:  # another kind has no bits to spare
        np.random.random()
        return
    with bits.lock:
        state = bits.state
        words = state["state"]["key"]
        words[0] = _counted(int(words[0]))
        bits.state = state


def _count_in_torch() -> None:
    torch = sys.modules["torch"]
    words = np.from_dlpack(torch.get_rng_state()).view(np.uint64).copy()
    words[_TORCHS_FIRST_WORD] = _counted(int(words[_TORCHS_FIRST_WORD]))
    torch.set_rng_state(torch.from_numpy(words.view(np.uint8)))


def _counted(word: int) -> int:
    return word & ~_UNUSED_BITS | (word + 1) & _UNUSED_BITS


def _digest(state: object) -> int:
    return int.from_bytes(hashlib.blake2b(pickle.dumps(state), digest_size=16).digest(), "little")
