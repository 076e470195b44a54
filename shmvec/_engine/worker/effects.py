"""Tell a `call` that only asks from one that may have changed its env, as a rebuild loses that."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shmvec._base.envs.layers import layers_of
from shmvec._base.objects import script

_DATA = script.ATOMS | {list, dict, set, tuple, np.ndarray}


class Method(NamedTuple):
    """What the user has called by its name. It may also be a plain attribute."""

    name: str
    has_arguments: bool


def watched(
    env: object, name: str, has_arguments: bool, call: Callable[[], object]
) -> tuple[object, bool]:
    """Return its result, and False if it takes nothing, gives something, and changes no layer."""
    if name == "render" or has_arguments:
        return call(), name != "render"
    layers = layers_of(env, beneath_hooks=True)
    if not any(callable(inspect.getattr_static(each, name, None)) for each in layers):
        return call(), False
    before, result = _attributes(layers), call()
    return result, result is None or _attributes(layers) != before


def _attributes(layers: list[object]) -> list[object]:
    """Not through `vars`, which gives a layer a real dict, and so slows each of its steps."""
    held = gc.get_referents(*layers)
    held += gc.get_referents(*(each for each in held if type(each) is dict))
    # Any other object is held too, so that no new one gets its `id`.
    return [script.fingerprint(x) if type(x) in _DATA else (id(x), x) for x in held]
