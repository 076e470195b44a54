"""Which envs may be saved by their attributes."""

from __future__ import annotations

import types
from collections.abc import Container

from shmvec._base.envs.layers import has_hooks, layers_of
from shmvec._base.envs.self_contained import doubt_about
from shmvec._base.errors import SnapshotError
from shmvec._base.objects.faithful import is_plain_class

HOOKS = (
    "give it the methods save_state() and load_state(state), or, for a single env "
    "that is not async, wrap it in shmvec.wrappers.Replayable"
)
_ON_YOUR_WORD = "snapshot(check=False) saves its attributes on your word."


def require_self_contained(env: object, built: Container[str], said: bool | None) -> None:
    """Refuse an env unless each layer above its hooks is known to be self-contained.

    `said` is the pool's `self_contained`. `built` names the layers that the factory made: an inner
    env that came later is the state of the layer that holds it.
    """
    judged = [x for x in layers_of(env) if type(x).__name__ in built and not has_hooks(x)]
    for kind in map(type, judged):
        if not is_plain_class(kind) and type(kind.__new__) is not types.FunctionType:
            raise SnapshotError(
                f"{kind.__name__} has a compiled base, whose state is in no attribute. To save it, "
                f"{HOOKS}. {_ON_YOUR_WORD}"
            )
    if said:
        return
    if judged and said is False:
        raise SnapshotError(
            f"the pool has self_contained=False, so the attributes of {type(judged[-1]).__name__} "
            f"may not be all of its state. Leave that argument out, {HOOKS}. {_ON_YOUR_WORD}"
        )
    # The others come last, only so that holding them does not count against a layer.
    everything = {id(x): x for x in (*judged, *layers_of(env, beneath_hooks=True))}
    doubt = doubt_about(list(everything.values())) if judged else None
    if doubt is not None and any(type(x).__name__ == doubt.layer for x in judged):
        raise SnapshotError(f"{doubt.in_full()} If not, {HOOKS}. {_ON_YOUR_WORD}")
