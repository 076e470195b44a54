"""Save the state of some layers, such as an env and its wrappers, and load it in place.

A layer with the two hooks is saved by them, and any other by its attributes. Each attribute is a
pickle of its own, largest first, and all share one memo. So the objects stay one graph, and yet a
dataset comes out as the same bytes for each env that has it. A *recipe* has the format, the names
of the layers' classes, and the keys of the blobs that make up those pickles.
"""

from __future__ import annotations

import dis
import functools
import io
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from gymnasium.wrappers import PassiveEnvChecker

from shmvec._base.envs.layers import StandIn, has_hooks
from shmvec._base.errors import SnapshotError, from_signal_handler
from shmvec._base.objects import script
from shmvec._base.objects.faithful import (
    LOCKS,
    attributes_of,
    is_users_class,
    slot_names,
    state_of,
    tie_to_other_processes,
)
from shmvec._base.objects.installed import package_of_class
from shmvec._snapshot import classes, code, files, format_1, libraries, names, views
from shmvec._snapshot.blobs import BlobReader, Blobs
from shmvec._snapshot.loading import Loading
from shmvec._snapshot.pickler import StatePickler
from shmvec._snapshot.reseeding import make_generator
from shmvec._snapshot.simulators import Spares

Recipe: TypeAlias = dict[str, Any]
Runner: TypeAlias = Callable[[Callable[[], object]], object]
_OWN_BLOB_BYTES = 1 << 13
_PICTURES = ("Surface", "Clock", "Font", "Window")  # pygame's
# Attributes of other libraries' classes that are no state, by the class's module.
_KEPT = {
    "gymnasium.core": {"_cached_spec"},
    "gymnasium.vector.sync_vector_env": {"env_fns"},
    "stable_baselines3.common.monitor": {"results_writer", "t_start"},  # its times count from that
}
_MISSING = object()
_sizes: dict[tuple[type, str], int] = {}  # of each class's large attributes, when last pickled


class Entry(NamedTuple):
    """One attribute of a layer, or with no name its hook's state. Layer -1 is anything else."""

    layer: int
    name: str
    value: Any


class UnsavedError(SnapshotError):
    entry: Entry


class Stays:
    """In the place of an attribute that is no state, so that the live one is left as it is."""


def _here(call: Callable[[], object]) -> object:
    return call()


def entries_of(layers: Sequence[Any], run: Runner | None = _here) -> list[Entry]:
    """`run` calls a hook. Without it, layers with hooks are left out."""
    found = []
    for at, layer in enumerate(layers):
        if not has_hooks(layer):
            found += [Entry(at, *each) for each in saved_attributes(layer).items()]
        elif run is not None:
            found += [Entry(at, *each) for each in _beside_hooks(layer).items()]
            found.append(Entry(at, "", run(layer.save_state)))
    return found


def _beside_hooks(layer: object) -> dict[str, object]:
    """A subclass's hooks cannot reach the state of our vector wrappers, so that is saved too."""
    bases = tuple(filter(names.is_ours, type(layer).__mro__))
    if "wrapper" not in (kinds := set(map(names.stored_class, bases))):
        return {}
    ours = _set_by_constructors(bases) | ({"frozen"} if "normalizer" in kinds else set())
    ours -= names.own_attributes(type(layer))
    public = {name: value for name, value in attributes_of(layer).items() if name in ours}
    return public | {names.OWN: names.own_state(layer)}


def saved_attributes(layer: object) -> dict[str, object]:
    kind = type(layer)
    for cls in filter(names.is_ours, kind.__mro__):
        if names.stored_class(cls) is None:
            raise SnapshotError(f"{cls.__name__} cannot be in a snapshot.")
    make_generator(layer)
    kept, ours, saved = _kept(kind.__mro__), names.own_attributes(kind), {}
    for name, value in attributes_of(layer).items():
        if name not in ours:
            is_kept = name in kept and not script.is_plain_atom(value)  # a blank layer needs those
            saved[name] = Stays if is_kept or _stays(value, layer) else value
    absent = sorted(_set_by_constructors(kind.__mro__) - saved.keys() - ours)
    more = {names.OWN: names.own_state(layer), names.ABSENT: absent}
    return saved | {name: value for name, value in more.items() if value}


def dump(
    entries: list[Entry],
    layers: Sequence[object],
    blobs: Blobs,
    others: Sequence[object] = (),
    check: bool = True,
) -> Recipe:
    """Raise `UnsavedError` for an entry that does not pickle. `others` are only referred to.

    Without `check`, an object whose attributes do not pickle is left to its own pickling hooks.
    """

    def key(entry: Entry) -> tuple[type, str]:
        return type(layers[entry.layer]) if entry.layer >= 0 else object, entry.name

    ordered = sorted(entries, key=lambda entry: -_sizes.get(key(entry), 0))
    pieces = _pieces(ordered, [*layers, *others], blobs, check)
    large = {key(x): len(piece) for x, piece in zip(ordered, pieces, strict=True)}
    if new := {k: size for k, size in large.items() if size >= _OWN_BLOB_BYTES and k not in _sizes}:
        _sizes.update(new)
        return dump(entries, layers, blobs, others, check)
    count = sum(key(entry) in _sizes for entry in entries)
    keys = [*map(blobs.put, pieces[:count]), blobs.put(b"".join(pieces[count:]) + b"N.")]
    return {"format": 2, "layers": [_class_name(type(x)) for x in layers], "pieces": keys}


def read(
    recipe: Recipe,
    live: Sequence[object],
    reader: BlobReader,
    others: Sequence[object] = (),
    spares: Spares | None = None,
) -> tuple[list[Any], list[Entry]]:
    """Undo `dump`, but change no layer yet. Return the layers to load into, and the entries.

    Those are the `live` ones, and a blank one for each inner env that is not there at present.
    """
    is_old = recipe["format"] == 1
    layers = list(live)[: recipe.get("count")]
    kind = format_1.OldLoading if is_old else Loading
    loading = kind(layers, [*live, *others], reader, spares or Spares())
    if not is_old:
        layers = [_layer_for(name, live[at:], loading) for at, name in enumerate(recipe["layers"])]
    loading.layers = [*layers, *others]
    file = io.BytesIO(b"".join(map(reader.get, recipe["pieces"])))
    # A list is no entry, and has done its work by being read.
    found = [x for x in iter(loading.unpickler(file).load, None) if type(x) is not list]
    return layers, [Entry(*each) for each in (format_1.entries(found, layers) if is_old else found)]


def load(
    entries: list[Entry],
    layers: Sequence[Any],
    run: Runner = _here,
    are_all: bool = True,
) -> bool:
    """If the entries `are_all`, an attribute that they lack goes, unless the code is newer.

    Return whether one has stayed for that reason.
    """
    is_newer = False
    saved: dict[int, dict[str, Any]] = {at: {} for at in range(-1, len(layers))}
    for at, name, value in entries:
        saved[at][name] = value
    for at, layer in enumerate(layers):
        if "" in saved[at]:
            state = saved[at].pop("")
            if saved[at]:
                set_attributes(layer, saved[at], are_all=False)
            run(functools.partial(layer.load_state, state))
        elif not has_hooks(layer) or saved[at]:
            is_newer |= set_attributes(layer, saved[at], are_all)
        if type(layer) is PassiveEnvChecker and layer.checked_reset:
            _end_checks(layer)
    return is_newer


def _end_checks(checker: PassiveEnvChecker[Any, Any]) -> None:
    """They compare the first steps with the reset, which an earlier Gymnasium did not keep."""
    if getattr(checker, "_previous_data", ()) is None:
        checker.checked_step = checker.checked_data_reuse = True


def set_attributes(layer: object, saved: dict[str, Any], are_all: bool) -> bool:
    space, in_slots = state_of(layer)
    live, kept = {**(space or {}), **in_slots}, _kept(type(layer).__mro__)
    saved = dict(saved)
    absent, is_newer = saved.pop(names.ABSENT, ()), False
    for name in live.keys() - saved.keys() - kept if are_all else ():
        is_new = name in _set_by_constructors(type(layer).__mro__) and name not in absent
        is_newer |= is_new
        if not is_new and not _outlasts(live[name], layer):
            object.__delattr__(layer, name)
    slots = slot_names(type(layer))
    for name, value in saved.items():
        if (old := live.get(name, _MISSING)) is value:  # as most settings are
            continue
        if name == names.OWN:
            names.set_own_state(layer, value)
            continue
        if ((value is Stays or name in kept) and live) or (value is None and _outlasts(old, layer)):
            continue
        if type(value) in LOCKS and type(old) is type(value):  # a thread may be waiting for it
            continue
        if libraries.is_renderer(old):
            libraries.close_renderer(old)
        value = None if value is Stays else value  # a blank layer has nothing that could stay
        if space is None or name in slots:
            object.__setattr__(layer, name, value)
        else:
            space[name] = value
    return is_newer


def _class_name(kind: type) -> tuple[str, str]:
    stored = names.stored_class(kind)
    return ("shmvec", stored) if stored else (kind.__module__, kind.__qualname__)


def _layer_for(name: tuple[str, str], live: Sequence[object], loading: Loading) -> object:
    """The first of `live` will do if its class is called the same, wherever that has moved."""
    if live and _class_name(type(live[0]))[1].split(".")[-1] == name[1].split(".")[-1]:
        return live[0]
    if name[0] == "shmvec":
        raise SnapshotError(f"it had a {name[1]} inside, which it has not built here")
    code.space_of(name[0])  # imports it
    return object.__new__(classes.find_class(loading, *name, None))


@functools.lru_cache(maxsize=256)
def _kept(bases: tuple[type, ...]) -> frozenset[str]:
    of_libraries = (_KEPT.get(cls.__module__, ()) for cls in bases)
    return names.own_attributes(bases[0]).union(*of_libraries)


@functools.lru_cache(maxsize=256)
def _set_by_constructors(bases: tuple[type, ...]) -> frozenset[str]:
    methods = (vars(cls).get("__init__") for cls in bases)
    codes = [each.__code__ for each in methods if type(each) is types.FunctionType]
    steps = (step for each in codes for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def _paints(layer: object) -> bool:
    """A user's env that does not render can have a pygame Surface only as its state."""
    return is_users_class(type(layer)) and attributes_of(layer).get("render_mode") is None


def _outlasts(value: object, layer: object) -> bool:
    """Return whether a live attribute stays where the snapshot has nothing."""
    return _stays(value, layer) or type(value) in LOCKS or files.is_output(value)


def _stays(value: object, layer: object) -> bool:
    """What only draws, or joins the env to other threads or processes, is not its own state."""
    kind = type(value)
    if kind in script.ATOMS:
        return False
    if kind in (list, tuple, dict):
        items = value.values() if type(value) is dict else cast("Iterable[object]", value)
        return bool(value) and all(_stays(x, layer) or type(x) in LOCKS for x in items)
    if kind is np.memmap:
        return files.is_mapping(value, "r+", "w+")
    module = package_of_class(kind)
    if module == "pygame":
        return kind.__name__ in _PICTURES and not (kind.__name__ == "Surface" and _paints(layer))
    is_shared = module == "multiprocessing" and kind.__name__.startswith("Synchronized")
    if kind is np.ndarray or module == "torch":
        return tie_to_other_processes(value) is not None
    return is_shared or issubclass(kind, threading.Semaphore | threading.Event | StandIn)


def _pieces(
    entries: list[Entry], layers: Sequence[object], blobs: Blobs, check: bool
) -> list[bytes]:
    """Pickle again whenever a try has taught something: whose hooks to trust, or what overlaps."""
    trusted: set[type] = set()
    regions: list[views.Region] = []
    while True:
        file, pieces = io.BytesIO(), []
        pickler = StatePickler(file, layers, blobs, trusted, regions)
        for entry in entries:
            pickler.bypassed, pickler.is_hooks_state = set(), not entry.name
            try:
                pickler.dump(tuple(entry))
            except Exception as cause:
                if check or not pickler.bypassed or from_signal_handler(cause):
                    raise _unsaved(entry, layers, cause) from None
                trusted |= pickler.bypassed
                break
            pieces.append(file.getvalue())
            file.seek(0)
            file.truncate()
        else:
            try:
                is_done = bool(regions) or not (regions := pickler.shared_regions())
            except views.CopiedViewError as cause:
                raise _unsaved(entries[cause.at], layers, cause) from None
            if is_done:
                pickler.finish()
                if file.tell():
                    pieces[-1] += file.getvalue()
                return pieces


def _unsaved(entry: Entry, layers: Sequence[object], cause: Exception) -> Exception:
    if from_signal_handler(cause):
        return cause
    owner = f"{type(layers[entry.layer]).__name__}." if entry.layer >= 0 else ""
    path = owner + (entry.name or "save_state()") + _path_in(entry.value, layers)
    error = UnsavedError(f"{path} cannot be pickled ({cause})")
    error.entry = entry
    return error


def _path_in(value: object, layers: Sequence[object], depth: int = 0) -> str:
    """Return the way from a value to the part of it that does not pickle."""
    parts: Iterable[tuple[str, object]]
    if isinstance(value, dict):
        parts = ((f"[{key!r}]", each) for key, each in value.items())
    elif isinstance(value, list | tuple):
        parts = ((f"[{at}]", each) for at, each in enumerate(value))
    else:
        parts = ((f".{name}", each) for name, each in attributes_of(value).items())
    for step, part in parts if depth < 8 else ():
        try:
            StatePickler(io.BytesIO(), [*layers, value], Blobs(level=0)).dump(part)
        except Exception:
            return step + _path_in(part, [*layers, value], depth + 1)
    return ""
