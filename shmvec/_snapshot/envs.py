"""Inside a worker: save and load a group's envs."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import pickle
import threading
import time
from typing import Any, NamedTuple, cast

from gymnasium import Env

from shmvec._base.envs import generators
from shmvec._base.envs.layers import core_of, has_hooks, layers_of
from shmvec._base.errors import SnapshotError, from_signal_handler
from shmvec._base.objects import pickling
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import Result, Revive
from shmvec._engine.worker import activity
from shmvec._engine.worker.group import Group
from shmvec._engine.worker.member import LostEpisode, Member
from shmvec._snapshot import layers, refusal, reseeding, ties
from shmvec._snapshot.blobs import BlobReader, Blobs
from shmvec._snapshot.layers import Entry, Recipe

# Where Gymnasium's and our RecordEpisodeStatistics keep a time of the process's own clock.
_START_TIMES = ("episode_start_time", "episode_start_times", "_started")
_one_at_a_time = threading.RLock()  # envs on threads share the blobs


@dataclasses.dataclass
class Saving:
    """What one worker's part of a snapshot shares."""

    check: bool
    self_contained: bool | None  # the pool's word for all envs
    blobs: Blobs = dataclasses.field(default_factory=Blobs)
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
    rebuilding: Revive | None  # for an env that was new


def save(group: Group, members: list[Member], parts: list[Any], saving: Saving) -> list[Result]:
    """Return a pickled `Saved` for each env. Its part has its first layers' names, and settings."""
    results: list[Result] = []
    for member, (built, settings) in zip(members, parts, strict=True):
        group.enter(member, activity.CALL)
        try:
            if saving.check:
                refusal.require_self_contained(member.env, built, saving.self_contained)
            with _one_at_a_time:
                blobs = saving.blobs
                blobs.used = set()
                recipe, is_new = _save_one(group, member, settings, saving)
                new = Blobs(
                    {key: blobs.stored[key] for key in blobs.used - saving.sent}, blobs.code
                )
                new.script_names = blobs.script_names
                saving.sent.update(new.stored)
                results.append(pickle.dumps(Saved(recipe, sorted(blobs.used), new, is_new)))
        except Exception as error:
            results.append(_failure(member, "snapshot", "cannot be saved", error))
    return results


def load(group: Group, members: list[Member], parts: list[Part], blobs: Blobs) -> list[Result]:
    """Return each env's settings. Its latest row waits in `member.restored`."""
    results: list[Result] = []
    counts = collections.Counter(key for part in parts for key in part.used)
    common = {key for key, count in counts.items() if count > 1}
    with contextlib.closing(BlobReader(blobs, common)) as reader:
        for member, part in zip(members, parts, strict=True):
            if part.rebuilding is not None:
                group.handle(part.rebuilding)
            group.enter(member, activity.CALL)
            try:
                settings = _load_one(group, member, part, reader)
                results.append(pickling.dumps(settings, "its attributes", to_caller=True))
            except Exception as error:
                results.append(_failure(member, "restore", "was not restored", error))
    return results


def _failure(member: Member, operation: str, problem: str, cause: Exception) -> Failure:
    if from_signal_handler(cause):
        raise cause
    text = str(cause) if isinstance(cause, SnapshotError) else repr(cause)
    if operation == "restore":
        text += ". It needs a reset."
    elif isinstance(cause, layers.UnsavedError):
        text += f". To save it, {refusal.HOOKS}."
    error = SnapshotError(f"env {member.env_id} {problem}: {text}")
    error.__cause__ = cause
    return Failure(member.env_id, operation, error)


def _save_one(group: Group, member: Member, settings: Any, saving: Saving) -> tuple[Recipe, bool]:
    lost = member.driver if isinstance(member.driver, LostEpisode) else None
    own = layers_of(member.env)
    beneath = _beneath_hooks(own)
    # Hooks may ask only an env that has been reset. A restore builds such a one anew instead.
    is_new = bool(beneath) and lost is not None and lost.early_start is None
    entries, tied = layers.entries_of(own, None if is_new else group.run), list[ties.Tie]()
    if beneath:
        entries, tied = ties.untie(entries, own, beneath)
    may_use_torch = beneath or not saving.check  # a self-contained env does not
    beside = {
        "row": group.loop.writer.latest(member),
        "reset_due": member.reset_due,
        "lost": lost and (lost.seed, lost.early_start),
        "options": member.options and pickling.loads(member.options),
        "settings": [(name, *map(pickling.loads, call)) for name, call in settings],
        # As bytes, which spares the pickler a look at each of their 1,250 numbers.
        "generators": None if group.is_threaded else pickle.dumps(generators.save(), 4),
        "torch": generators.save_torch() if group.is_alone and may_use_torch else None,
        "np_random": getattr(core_of(member.env), "np_random", None) if is_new else None,
        "clock": time.perf_counter() if any(map(_is_timed, own)) else None,
        "ties": tied,
        "generators beneath": ties.generator_states(beneath),
    }
    entries += [Entry(-1, *each) for each in beside.items()]
    return layers.dump(entries, own, saving.blobs, beneath, saving.check), is_new


def _load_one(group: Group, member: Member, part: Part, reader: BlobReader) -> object:
    live = layers_of(member.env)
    own, entries = layers.read(part.recipe, live, reader, _beneath_hooks(live))
    beside: dict[str, Any] = {name: value for at, name, value in entries if at < 0}
    was_lost, member.restored = isinstance(member.driver, LostEpisode), None
    member.driver = member.base_driver
    member.set_options(beside["options"] and pickling.dumps(beside["options"], "", to_caller=True))
    kept = generators.save() if group.shares_generators else None
    has_any_hooks = any(map(has_hooks, own))
    kept_torch = generators.save_torch() if has_any_hooks and not group.is_alone else None
    if has_any_hooks:  # they may not cover what `set_attr` gave
        for _, function, arguments in beside["settings"]:
            function(member.env, *arguments)
        if not part.rebuilding and (part.needs_reset or was_lost or _lacks_hooks(own, live)):
            member.driver.reset()
            live = layers_of(member.env)  # a reset may build inner envs
            own, entries = layers.read(part.recipe, live, reader, _beneath_hooks(live))
        if _lacks_hooks(own, live):
            raise SnapshotError("it had an inner env with hooks, which its reset has not built")
    layers.load(entries, own, group.run)
    beneath = _beneath_hooks(own) if has_any_hooks else []
    ties.tie(beside.get("ties", []), own, beneath)
    ties.load_generators(beside.get("generators beneath", {}), beneath)
    if beside.get("np_random") is not None:
        cast(Env[Any, Any], core_of(member.env)).np_random = beside["np_random"]
    if beside.get("clock") is not None:
        _move_clocks(own, time.perf_counter() - beside["clock"])
    _load_generators(group, member, part, beside, kept)
    if not group.is_threaded:
        generators.load_torch(kept_torch)
    member.reset_due, member.restored = beside["reset_due"], beside["row"]
    if beside["lost"]:
        seed, early_start = beside["lost"]
        member.driver = LostEpisode(member, seed if part.seed is None else part.seed, None)
        member.driver.early_start = early_start
    return beside["settings"], beside["options"]


def _load_generators(
    group: Group, member: Member, part: Part, beside: dict[str, Any], kept: object
) -> None:
    """`kept` is the state that the global ones had, if they are not this env's own."""
    resumes_callers = part.is_a_resume and part.seed is None and not group.is_threaded
    if beside["generators"] and (kept is None or resumes_callers):
        generators.load(pickle.loads(beside["generators"]))
    elif kept is not None and not group.is_threaded:
        generators.load(kept)
    if group.is_alone:
        generators.load_torch(beside.get("torch"))
    if part.seed is not None:
        reseeding.start_anew(member.env, part.seed)
        if kept is None:
            generators.start_anew(part.seed, with_torch=group.is_alone)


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
