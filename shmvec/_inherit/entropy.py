"""What a pool's global generators start from. It follows from the state of the caller's.

A seeded script must repeat, two pools must differ, and the caller must draw what it would have
drawn without them. So each pool counts itself in bits of the caller's generators that no draw uses:
a Mersenne Twister reads only the top bit of its first word, and seeding sets the count anew.
"""

from __future__ import annotations

import hashlib
import pickle
import random
import secrets
import sys

import numpy as np

from shmvec._data.messages import Entropy

_UNUSED_BITS = (1 << 31) - 1
_TORCHS_FIRST_WORD = 3  # of 64 bits, after the seed and the position


def for_new_pool() -> Entropy:
    kind = type(np.random.mtrand.get_bit_generator())
    return Entropy(_of_python(), _of_numpy(), _of_torch(), kind)


def _of_python() -> int:
    version, (first, *words), normal = state = random.getstate()
    random.setstate((version, (_counted(first), *words), normal))
    return _digest(state)


def _of_numpy() -> int:
    state = np.random.get_state(legacy=False)
    digest = _digest(pickle.dumps(state))
    if state["bit_generator"] == "MT19937":
        words = state["state"]["key"]
        words[0] = _counted(int(words[0]))
        np.random.set_state(state)
    else:  # another kind has no bits to spare
        np.random.random()
    return digest


def _of_torch() -> int:
    if (torch := sys.modules.get("torch")) is None:
        return secrets.randbits(128)
    state = torch.get_rng_state()
    words = np.from_dlpack(state).view(np.uint64).copy()
    digest = _digest(words.tobytes())
    words[_TORCHS_FIRST_WORD] = _counted(int(words[_TORCHS_FIRST_WORD]))
    torch.set_rng_state(torch.from_numpy(words.view(np.uint8)))
    return digest


def _counted(word: int) -> int:
    return word & ~_UNUSED_BITS | (word + 1) & _UNUSED_BITS


def _digest(state: object) -> int:
    return int.from_bytes(hashlib.blake2b(pickle.dumps(state), digest_size=16).digest(), "little")
