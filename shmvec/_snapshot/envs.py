"""Inside a worker: the jobs that save and load its envs."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import Env

from shmvec._base.envs import generators
from shmvec._base.envs.layers import core_of, has_hooks, layers_of
from shmvec._base.errors import SnapshotError, from_signal_handler
from shmvec._base.objects import pickling
from shmvec._engine import Record, Result, Seat
from shmvec._snapshot import layers, refusal, reseeding, ties
from shmvec._snapshot.blobs import BlobReader, Blobs
from shmvec._snapshot.layers import Entry, Recipe
from shmvec._snapshot.origins import Origins
from shmvec._snapshot.simulators import Spares

# Where Gymnasium's RecordEpisodeStatistics keep a time of the process's own clock.
_START_TIMES = ("episode_start_time", "episode_start_times")
_one_at_a_time = threading.RLock()  # envs on threads share the blobs


@dataclasses.dataclass
class Saving:
    """What one worker's part of a snapshot shares."""

    check: bool
    self_contained: bool | None  # the pool's word for all envs
    blobs: Blobs = dataclasses.field(default_factory=lambda: Blobs(origins=Origins()))
    sent: set[bytes] = dataclasses.field(default_factory=set)


class Saved(NamedTuple):
    """One env's part of a snapshot."""

    recipe: Recipe
    used: list[bytes]  # the keys of its blobs
    new: Blobs  # those that no env before it has sent
    is_new: bool  # whether it has hooks, and was rebuilt but has not been reset


class Part(NamedTuple):
    """One env's part of a restore."""

    recipe: Recipe
    used: list[bytes]
    seed: int | None
    needs_reset: bool
    is_a_resume: bool  # of the whole pool
    rebuilding: Record | None  # for an env that was new


def save(seats: list[Seat], parts: list[tuple[Any, Any]], saving: Saving) -> list[Result]:
    """Return a `Saved` for each env. Its part has its first layers' names, and its settings."""

    def one(seat: Seat, built: Sequence[str], settings: dict[str, tuple[bytes, bytes]]) -> bytes:
        if saving.check:
            refusal.require_self_contained(seat.env, built, saving.self_contained)
        with _one_at_a_time:
            blobs = saving.blobs
            blobs.used = set()
            recipe, is_new = _save_one(seat, settings, saving)
            new = Blobs({key: blobs.stored[key] for key in blobs.used - saving.sent}, blobs.code)
            new.script_names = blobs.script_names
            saving.sent.update(new.stored)
            return pickle.dumps(Saved(recipe, sorted(blobs.used), new, is_new))

    pairs = zip(seats, parts, strict=True)
    return [_attempt(seat, "snapshot", functools.partial(one, seat, *part)) for seat, part in pairs]


def load(seats: list[Seat], parts: list[Part], blobs: Blobs) -> list[Result]:
    """Return each env's settings and reset options."""
    results = []
    counts = collections.Counter(key for part in parts for key in part.used)
    common = {key for key, count in counts.items() if count > 1}
    with contextlib.closing(BlobReader(blobs, common)) as reader:
        for seat, part in zip(seats, parts, strict=True):
            if (record := part.rebuilding) is not None:
                seat.rebuild(record["factory"], record["counts"]["builds"], record["entropy"])
            results.append(
                _attempt(seat, "restore", functools.partial(_load_one, seat, part, reader))
            )
    return results


def _attempt(seat: Seat, operation: str, work: Callable[[], bytes]) -> Result:
    def explained() -> bytes:
        try:
            return work()
        except Exception as cause:
            if from_signal_handler(cause):
                raise
            text = str(cause) if isinstance(cause, SnapshotError) else repr(cause)
            if operation == "restore":
                text = f"was not restored: {text}. It needs a reset."
            elif isinstance(cause, layers.UnsavedError):
                text = f"cannot be saved: {text}. To save it, {refusal.HOOKS}."
            else:
                text = f"cannot be saved: {text}"
            raise SnapshotError(f"env {seat.env_id} {text}") from cause

    return seat.attempt(operation, explained)


def _save_one(
    seat: Seat, settings: dict[str, tuple[bytes, bytes]], saving: Saving
) -> tuple[Recipe, bool]:
    own = layers_of(seat.env)
    beneath = _beneath_hooks(own)
    # Hooks may ask only an env that has been reset. A restore builds such a one anew instead.
    is_new = bool(beneath) and seat.is_unstarted
    entries, tied = layers.entries_of(own, None if is_new else seat.run), list[ties.Tie]()
    if beneath:
        cast(Origins, saving.blobs.origins).forget_mappings()
        entries, tied = ties.untie(entries, own, beneath)
    may_use_torch = beneath or not saving.check  # a self-contained env does not
    beside = seat.save() | {
        "settings": [(name, *map(pickling.loads, call)) for name, call in settings.items()],
        # As bytes, which spares the pickler a look at each of their 1,250 numbers.
        "generators": None if seat.is_threaded else _pickled_generators(),
        "torch": generators.save_torch() if seat.is_alone and may_use_torch else None,
        "np_random": getattr(core_of(seat.env), "np_random", None) if is_new else None,
        "clock": time.perf_counter() if any(map(_is_timed, own)) else None,
        "ties": tied,
        "generators beneath": ties.generator_states(beneath),
    }
    entries += [Entry(-1, *each) for each in beside.items()]
    return layers.dump(entries, own, saving.blobs, beneath, saving.check), is_new


def _load_one(seat: Seat, part: Part, reader: BlobReader) -> bytes:
    live, spares = layers_of(seat.env), Spares.take_from(seat.env)
    own, entries = layers.read(part.recipe, live, reader, _beneath_hooks(live), spares)
    beside: dict[str, Any] = {name: value for at, name, value in entries if at < 0}
    was_lost = seat.begin_loading(beside)
    kept = generators.save() if seat.shares_generators else None
    has_any_hooks = any(map(has_hooks, own))
    kept_torch = generators.save_torch() if has_any_hooks and not seat.is_alone else None
    if has_any_hooks:  # they may not cover what `set_attr` gave
        for _, function, arguments in beside["settings"]:
            function(seat.env, *arguments)
        if not part.rebuilding and (part.needs_reset or was_lost or _lacks_hooks(own, live)):
            seat.reset()
            live = layers_of(seat.env)  # a reset may build inner envs
            own, entries = layers.read(part.recipe, live, reader, _beneath_hooks(live))
        if _lacks_hooks(own, live):
            raise SnapshotError("it had an inner env with hooks, which its reset has not built")
    is_newer = layers.load(entries, own, seat.run)
    if not (is_newer or has_any_hooks):  # either may keep what the env held before
        spares.leave_with(seat.env)
    beneath = _beneath_hooks(own) if has_any_hooks else []
    ties.tie(beside.get("ties", []), own, beneath)
    ties.load_generators(beside.get("generators beneath", {}), beneath)
    if beside.get("np_random") is not None:
        cast(Env[Any, Any], core_of(seat.env)).np_random = beside["np_random"]
    if beside.get("clock") is not None:
        _move_clocks(own, time.perf_counter() - beside["clock"])
    _load_generators(seat, part, beside, kept)
    if not seat.is_threaded:
        generators.load_torch(kept_torch)
    seat.finish_loading(beside, part.seed)
    return pickling.dumps((beside["settings"], beside["options"]), "its attributes", to_caller=True)


def _load_generators(seat: Seat, part: Part, beside: dict[str, Any], kept: object) -> None:
    """`kept` is the state that the global ones had, if they are not this env's own."""
    resumes_callers = part.is_a_resume and part.seed is None and not seat.is_threaded
    if beside["generators"] and (kept is None or resumes_callers):
        generators.load(_unpickled_generators(beside["generators"]))
    elif kept is not None and not seat.is_threaded:
        generators.load(kept)
    if seat.is_alone:
        generators.load_torch(beside.get("torch"))
    if part.seed is not None:
        reseeding.start_anew(seat.env, part.seed)
        if kept is None:
            generators.start_anew(part.seed, with_torch=seat.is_alone)


def _pickled_generators() -> bytes:
    python, bits, numpy = cast("tuple[object, type, dict[str, Any]]", generators.save())
    if bits is np.random.MT19937:  # numpy loads its numbers 15 times as fast from a list
        numpy["state"]["key"] = numpy["state"]["key"].tolist()
    return pickle.dumps((python, bits, numpy), 4)


_unpickled_generators = functools.lru_cache(maxsize=1)(pickle.loads)  # loading only reads them


def _beneath_hooks(own: list[Any]) -> list[Any]:
    """Return the layers with hooks, and all that they wrap."""
    return [x for layer in own if has_hooks(layer) for x in layers_of(layer, beneath_hooks=True)]


def _lacks_hooks(own: list[Any], live: list[Any]) -> bool:
    return any(has_hooks(layer) and not any(layer is x for x in live) for layer in own)


def _is_timed(layer: object) -> bool:
    is_recorder = any(cls.__name__ == "RecordEpisodeStatistics" for cls in type(layer).__mro__)
    return is_recorder and not has_hooks(layer)


def _move_clocks(own: list[Any], seconds: float) -> None:
    for attributes in (vars(layer) for layer in own if _is_timed(layer)):
        for name in attributes.keys() & _START_TIMES:
            attributes[name] = attributes[name] + seconds
