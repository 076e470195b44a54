"""Where earlier releases kept what their snapshots, and their users' own pickles, name.

Since then a public class pickles under its public name, so this table is complete.
"""

from __future__ import annotations

import functools
import sys
import types
from typing import Any, Final, NoReturn

from shmvec._base import errors
from shmvec._snapshot import names

# Each old place, and the stored name that its code has in names.py.
NAMES: Final = {
    "shmvec._data.faithful:_array": "array",
    "shmvec._data.faithful:_writable": "memory",
    "shmvec._data.faithful:_untyped_storage": "untyped storage",
    "shmvec._data.faithful:_typed_storage": "typed storage",
    "shmvec._data.faithful:_new_lock": "lock",
    "shmvec._data.faithful:_new_cell": "cell",
    "shmvec._data.faithful:_fill_cell": "fill cell",
    "shmvec._data.faithful:_new_function": "function by value",
    "shmvec._data.pickling:set_attributes": "set attributes",
    "shmvec._data.pickling:_global_generator": "global generator",
    "shmvec._snapshot.pickler:_find_class": "class",
    "shmvec._snapshot.layers:_Stays": "stays",
    "shmvec._group.accessors:set_through_wrappers": "set through wrappers",
    "shmvec._vector.in_shard:Shard.set_place": "place a shard",
    "shmvec._vector.in_shard:Shard.set_for_rows": "set in a shard",
    "shmvec.adapters._game:Game.set_place": "place a game",
    "shmvec.adapters._game:Game.set_for_rows": "set in a game",
    "shmvec._vector.batch:Batch": "shmvec.Batch",
    "shmvec._vector.batch:Transitions": "shmvec.Transitions",
    "shmvec._collect.rollout:Decision": "shmvec.Decision",
    "shmvec._collect.rollout:Rollout": "shmvec.Rollout",
    "shmvec._episodes.passes:EpisodeResult": "shmvec.EpisodeResult",
    "shmvec._pool.stats:Stats": "shmvec.Stats",
    "shmvec.wrappers._base:BatchWrapper": "shmvec.wrappers.BatchWrapper",
    "shmvec.wrappers._normalize:NormalizeObservation": "shmvec.wrappers.NormalizeObservation",
    "shmvec.wrappers._normalize:NormalizeReward": "shmvec.wrappers.NormalizeReward",
    "shmvec.wrappers._replayable:Replayable": "shmvec.wrappers.Replayable",
    "shmvec._errors:ShmvecError": "shmvec.ShmvecError",
    "shmvec._errors:SnapshotError": "shmvec.SnapshotError",
    "shmvec._errors:StepTimeoutError": "shmvec.StepTimeoutError",
    "shmvec._errors:WorkerDiedError": "shmvec.WorkerDiedError",
    "shmvec._statistics.moments:Moments": "moments",
    "shmvec._statistics.statistics:Statistics": "shmvec.wrappers.Statistics",
    "shmvec._transport.ray_options:RayBackend": "shmvec.RayBackend",
    # Before 0.3.
    "shmvec._engine.backends.ray_options:RayBackend": "shmvec.RayBackend",
    "shmvec.wrappers._moments:Moments": "moments",
    "shmvec.wrappers._pass:EpisodeResult": "shmvec.EpisodeResult",
    "shmvec.wrappers._statistics:Statistics": "shmvec.wrappers.Statistics",
    "shmvec.wrappers._transitions:Transitions": "shmvec.Transitions",
}
# The errors that have no public name. Any may have ended an evaluation, and so hold its `results`.
_ERRORS: Final = {
    "shmvec._errors:BadValueError": errors.BadValueError,
    "shmvec._errors:BusyError": errors.BusyError,
    "shmvec._errors:ClosedError": errors.ClosedError,
    "shmvec._errors:FactoryNotPortableError": errors.FactoryNotPortableError,
    "shmvec._errors:NotInFlightError": errors.NotInFlightError,
    "shmvec._errors:NotPicklableError": errors.NotPicklableError,
    "shmvec._errors:ReentryError": errors.ReentryError,
    "shmvec._errors:ResetNeededError": errors.ResetNeededError,
    "shmvec._errors:ResourceError": errors.ResourceError,
    "shmvec._errors:SharedLoopError": errors.SharedLoopError,
}


def let_pickle_find() -> None:
    """`pickle.load` imports the old modules, so stand-ins take the places of those that moved."""
    for old, stored in NAMES.items():
        module = old.partition(":")[0]
        if stored.startswith("shmvec.") or stored == "moments":
            for place in (module.rpartition(".")[0], module):
                stand_in = types.ModuleType(place)
                vars(stand_in)["__getattr__"] = functools.partial(_find, place)
                sys.modules.setdefault(place, stand_in)


def _find(module: str, name: str) -> object:
    if f"{module}:{name}" in _ERRORS:
        return _ERRORS[f"{module}:{name}"]
    if f"{module}:{name}" not in NAMES:
        raise AttributeError(f"{module} of an earlier shmvec had no {name} that can be stored")
    return names.named(NAMES[f"{module}:{name}"])


def statistics(attributes: dict[str, Any]) -> dict[str, object]:
    """Return the state of a `Statistics` that was pickled by its attributes."""
    moments = {path: (x.count, x.mean, x.squares) for path, x in attributes["_moments"].items()}
    settings = {name: attributes[f"_{name}"] for name in ("kind", "clip", "epsilon")}
    return settings | {"moments": moments, "only starts": False}


class Old:
    """Stands in for one of our private objects, and holds its attributes for whoever reads them."""

    def __new__(cls, *_: object) -> Old:
        return object.__new__(cls)

    def __reduce__(self) -> NoReturn:
        raise errors.SnapshotError("it is one of an earlier shmvec's own objects")
