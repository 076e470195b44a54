"""Save and restore the state of the global `numpy.random`, ten times as fast as numpy does.

`get_state` and `set_state` copy the Mersenne Twister's words one by one, for about 90 us each.
"""

from __future__ import annotations

import ctypes
import pickle

# By name, as generators.py may put traps in their place on the module.
from numpy.random import MT19937, get_state, set_state, standard_normal
from numpy.random.mtrand import get_bit_generator

_TWISTER_BYTES = 624 * 4 + 4  # numpy's mt19937_state: the words, and the position in them
_ANY_WORDS = [1] * 624

# The generator's bytes, and the second of a pair of normal draws if one is left over.
State = tuple[bytes, float | None]


def save() -> State:
    bits = get_bit_generator()
    if type(bits) is not MT19937:
        return pickle.dumps(get_state(legacy=False)), None
    address = bits.ctypes.state_address
    words, draw = ctypes.string_at(address, _TWISTER_BYTES), standard_normal()
    was_left_over = ctypes.string_at(address, _TWISTER_BYTES) == words
    state = words, draw if was_left_over else None
    restore(state)
    return state


def restore(state: State) -> None:
    bits, (words, left_over) = get_bit_generator(), state
    if type(bits) is not MT19937:
        set_state(pickle.loads(words))
        return
    set_state(("MT19937", _ANY_WORDS, 0, left_over is not None, left_over or 0.0))  # type: ignore[arg-type]
    ctypes.memmove(bits.ctypes.state_address, words, _TWISTER_BYTES)
