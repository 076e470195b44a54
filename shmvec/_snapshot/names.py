"""The names under which a snapshot knows shmvec's own code and state.

The keys are the stored format, so they never change. The values say where each thing is today, and
follow every move. A public function or class is stored under its public name.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import pkgutil
from collections.abc import Callable
from typing import Any, Final, NamedTuple

OWN: Final = "<shmvec>"  # among a layer's attributes, the name of our own state
ABSENT: Final = "<absent>"  # and of those that its constructor may set, but that it has not
HELPERS: Final = {
    "array": "shmvec._base.objects.faithful:_array",
    "memory": "shmvec._base.objects.faithful:_writable",
    "untyped storage": "shmvec._base.objects.faithful:_untyped_storage",
    "typed storage": "shmvec._base.objects.faithful:_typed_storage",
    "lock": "shmvec._base.objects.faithful:_new_lock",
    "cell": "shmvec._base.objects.faithful:_new_cell",
    "fill cell": "shmvec._base.objects.faithful:_fill_cell",
    "function by value": "shmvec._base.objects.faithful:_new_function",
    "set attributes": "shmvec._base.objects.pickling:set_attributes",
    "global generator": "shmvec._base.objects.pickling:_global_generator",
    "class": "shmvec._snapshot.classes:find_class",
    "function": "shmvec._snapshot.code:_function",
    "fill function": "shmvec._snapshot.code:_fill_function",
    "globals": "shmvec._snapshot.code:_private_globals",
    "constant": "shmvec._snapshot.constants:_constant",
    "fill constant": "shmvec._snapshot.constants:_fill",
    "script's global": "shmvec._snapshot.code:attribute",
    "hashed": "shmvec._snapshot.instances:_begin",
    "fill hashed": "shmvec._snapshot.instances:_fill",
    "named tuple": "shmvec._snapshot.instances:_named_tuple",
    "arrange a set": "shmvec._snapshot.sets:_arrange",
    "output": "shmvec._snapshot.files:_output",
    "holder of output": "shmvec._snapshot.files:_holder",
    "csv writer": "shmvec._snapshot.files:_csv_writer",
    "mapped file": "shmvec._snapshot.files:_mapped",
    "viewers": "shmvec._snapshot.libraries:Viewers",
    "stays": "shmvec._snapshot.layers:Stays",
    "blobs": "shmvec._snapshot.loading:inner_blobs",
    "pcg64": "shmvec._snapshot.libraries:pcg64",
    "mujoco model": "shmvec._snapshot.simulators:_model",
    "mujoco data": "shmvec._snapshot.simulators:_data",
    "surface": "shmvec._snapshot.libraries:_surface",
    "container": "shmvec._snapshot.instances:_container",
    "fill container": "shmvec._snapshot.instances:_fill_container",
    "set state and attributes": "shmvec._snapshot.instances:_set_both",
    "view of objects": "shmvec._snapshot.views:_of_objects",
    "set state": "shmvec._snapshot.names:set_own_state",
    "inside": "shmvec._snapshot.views:_inside",
    "moments": "shmvec._snapshot.earlier:Old",
    # The calls that are made again on a rebuilt env.
    "set through wrappers": "shmvec._base.envs.accessors:set_through_wrappers",
    "place a shard": "shmvec._vector.in_shard:Shard.set_place",
    "set in a shard": "shmvec._vector.in_shard:Shard.set_for_rows",
    "place a game": "shmvec.adapters._pettingzoo.game:Game.set_place",
    "set in a game": "shmvec.adapters._pettingzoo.game:Game.set_for_rows",
}


class Own(NamedTuple):
    """One of our classes. Its public attributes and a subclass's are saved as any layer's are."""

    where: str
    state: dict[str, str]  # by stored name, the attribute that holds it as plain data
    machinery: str = ""  # the attributes that are no state


_LINKS = "observation_space action_space metadata render_mode "
CLASSES: Final = {
    "shard": Own(
        "shmvec._vector.in_shard:Shard",
        {"over": "_over", "obs": "_obs"},
        _LINKS + "envs size width _trees _expected _mode _is_ales _insides _none _first_row",
    ),
    "game": Own(
        "shmvec.adapters._pettingzoo.game:Game",
        {"shown": "_shown", "columns": "_columns", "playing": "_playing"},
        _LINKS + "game _agents _rows _mode _observations _actions",
    ),
    "whole game": Own(
        "shmvec.adapters._pettingzoo.whole_game:WholeGame",
        {"active": "_active"},
        _LINKS + "game _agents _numbers",
    ),
    "turn game": Own(
        "shmvec.adapters._pettingzoo.turn_game:TurnGame",
        {"playing": "_playing", "paid": "_paid", "at reset": "_at_reset", "adds up": "_adds_up"},
        "_is_dict _tree",
    ),
    "joint game": Own(
        "shmvec.adapters._pettingzoo.joint_game:JointGame", {"shown": "_shown"}, "_blanks"
    ),
    "replayable": Own(  # its hooks save its episode
        "shmvec.wrappers:Replayable",
        {},
        "env _unsaved _start _moves _obs _rewards _keeps_world _watch",
    ),
    "atari game": Own("shmvec.adapters._atari.game:AtariGame", {}),  # it has hooks
    "face": Own("shmvec._vector.face:Face", {}),
    "wrapper": Own("shmvec._vector.wrapper:Wrapper", {"logic": "__shmvec__.state"}, "env"),
    "batch wrapper": Own("shmvec.wrappers:BatchWrapper", {}),
    "normalizer": Own("shmvec._features.normalize.wrappers:Normalizer", {}),
    "normalize observation": Own("shmvec.wrappers:NormalizeObservation", {}),
    "normalize reward": Own("shmvec.wrappers:NormalizeReward", {}),
    "episode statistics": Own("shmvec.wrappers:RecordEpisodeStatistics", {}),
    "transitions": Own("shmvec.wrappers:RecordTransitions", {}),
    "model rollout": Own("shmvec.wrappers:ModelRollout", {}),
    "statistics": Own("shmvec.wrappers:Statistics", {"all": "_plain"}),
}
_PUBLIC_MODULES = ("shmvec", "shmvec.wrappers")
_HELPER_AT = {where: name for name, where in HELPERS.items()}
_CLASS_AT = {own.where: name for name, own in CLASSES.items()}


def is_ours(code: object) -> bool:
    """What `shmvec.check` runs does not count, as its snapshots never outlive it."""
    module = f"{getattr(code, '__module__', '')}."
    return module.startswith("shmvec.") and not module.startswith("shmvec._features.check.")


def make_public(space: dict[str, Any]) -> None:
    """Have a public module's classes show, and pickle under, their public names."""
    for name in space["__all__"]:
        if isinstance(space[name], type):
            space[name].__module__ = space["__name__"]


@functools.cache
def name_of(code: Callable[..., object]) -> str:
    """Return the stored name of one of our functions or classes."""
    name = code.__name__
    for module in _PUBLIC_MODULES:
        if getattr(importlib.import_module(module), name, None) is code:
            return f"{module}.{name}"
    if _where(code) not in _HELPER_AT:
        raise TypeError(f"shmvec's own {code.__qualname__} has no stored form")
    return _HELPER_AT[_where(code)]


@functools.cache
def named(name: str) -> Callable[..., object]:
    found: Callable[..., object] = pkgutil.resolve_name(HELPERS.get(name, name))
    return found


def stored_class(kind: type) -> str | None:
    return _CLASS_AT.get(_where(kind))


def own_attributes(kind: type) -> frozenset[str]:
    """Return the attributes that are saved by `own_state`, or not at all."""
    return _layout(kind)[1]


def own_state(obj: object) -> dict[str, object]:
    state = {}
    for name, path in _layout(type(obj))[0].items():
        with contextlib.suppress(AttributeError):
            state[name] = operator.attrgetter(path)(obj)
    return state


def set_own_state(obj: object, state: dict[str, object]) -> None:
    paths = _layout(type(obj))[0]
    for name, value in state.items():
        *holders, last = paths[name].split(".")
        setattr(functools.reduce(getattr, holders, obj), last, value)


def _layout(kind: type) -> tuple[dict[str, str], frozenset[str]]:
    return _layout_of(kind.__mro__)


@functools.lru_cache(maxsize=256)
def _layout_of(bases: tuple[type, ...]) -> tuple[dict[str, str], frozenset[str]]:
    classes = [CLASSES[name] for cls in bases if (name := stored_class(cls))]
    paths = {name: path for own in classes for name, path in own.state.items()}
    machinery = {name for own in classes for name in own.machinery.split()}
    return paths, frozenset(machinery | {path.partition(".")[0] for path in paths.values()})


def _where(code: Callable[..., object]) -> str:
    return f"{getattr(code, '__module__', '')}:{code.__qualname__}"
