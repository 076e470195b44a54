"""Inside a worker: what is known of each of an env's layers."""

from __future__ import annotations

from shmvec._data.messages import Doubt
from shmvec._group.building import layers_of
from shmvec._group.self_contained import doubt_about


def doubts_about(env: object) -> list[Doubt]:
    """Return one for each class that is not known to be self-contained, outermost first."""
    layers = layers_of(env, beneath_hooks=True)
    one_of_each = {type(layer): layer for layer in layers}.values()
    found = (doubt_about([first, *layers]) for first in one_of_each)
    return list(dict.fromkeys(filter(None, found)))


def claims_of(env: object) -> list[str]:
    """Return the names of the classes that say that they are self-contained."""
    kinds = dict.fromkeys(map(type, layers_of(env, beneath_hooks=True)))
    return [kind.__name__ for kind in kinds if vars(kind).get("self_contained")]
