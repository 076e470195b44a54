"""Keep images clear of a slow case of `memcpy`.

On AMD's Zen 3 it is nine times slower if the target starts 1 to 31 bytes further into a page than
the source. An env that reuses such a frame would halve its pool's rate for a whole run. Numpy's
unary plus copies integers exactly, at any address, and is only a little slower than the usual case.
"""

from __future__ import annotations

from typing import Any

import numpy as np

_IMAGE_BYTES = 16 * 1024
_PAGE = 4096
_SLOW_DISTANCES = range(1, 32)


class _CopiedByPlus(np.ndarray):
    def __setitem__(self, key: Any, value: Any) -> None:
        place = self.view(np.ndarray)
        if type(value) is np.ndarray and value.dtype == place.dtype:
            np.positive(value, place[key])
        else:
            place[key] = value


def is_image(place: Any) -> bool:
    return bool(place.nbytes >= _IMAGE_BYTES and place.dtype.kind in "iu")


def suited_to(source: Any, place: Any) -> Any:
    """Return a view of `place` that is quick to assign `source` to."""
    if type(source) is not np.ndarray or place is None or not is_image(place):
        return place
    slow = (place.ctypes.data - source.ctypes.data) % _PAGE in _SLOW_DISTANCES
    return place.view(_CopiedByPlus if slow else np.ndarray)
