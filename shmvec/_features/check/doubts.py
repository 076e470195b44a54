"""Inside a worker: what is known of each of an env's layers, and what its constructor sets."""

from __future__ import annotations

import sys

from shmvec._base.envs.layers import layers_of
from shmvec._base.envs.self_contained import Doubt, doubt_about
from shmvec._base.objects import script
from shmvec._base.objects.faithful import is_users_class
from shmvec._base.objects.survey import Survey, names_in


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


def globals_of(env_fn: object) -> dict[str, object]:
    """Return a fingerprint of each global and class attribute that the user's code there names."""
    survey = Survey([env_fn])
    spaces = {"": script.shared_globals()}
    spaces |= {f"{name}.": vars(sys.modules[name]) for name in survey.own_modules}
    classes = [x for space in spaces.values() for x in space.values() if issubclass(type(x), type)]
    classes = [*survey.classes, *filter(is_users_class, classes)]
    spaces |= {f"{cls.__name__}.": dict(vars(cls)) for cls in classes}
    return {
        owner + name: script.fingerprint(space[name])
        for owner, space in spaces.items()
        for name in survey.words & space.keys()
        if not name.startswith("__")
    }


def set_by_building(env: object, env_fn: object, before: dict[str, object]) -> list[str]:
    """Return the globals that it has changed, or would with other arguments."""
    classes = {cls for layer in layers_of(env, beneath_hooks=True) for cls in type(layer).__mro__}
    codes = [
        getattr(vars(x).get("__init__"), "__code__", None) for x in filter(is_users_class, classes)
    ]
    assigned = {name for code in filter(None, codes) for name in names_in(code, "STORE_")}
    changed = {name for name, now in globals_of(env_fn).items() if before.get(name, now) != now}
    return sorted(changed or assigned)
