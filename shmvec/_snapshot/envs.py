"""Inside a worker: save and load a group's envs."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import threading
from typing import Any, NamedTuple

from shmvec._data import pickling
from shmvec._data.failures import Failure
from shmvec._data.messages import Result
from shmvec._errors import SnapshotError, from_signal_handler
from shmvec._group import activity, generators
from shmvec._group.building import has_hooks, layers_of
from shmvec._group.group import Group
from shmvec._group.member import LostEpisode, Member
from shmvec._snapshot import layers, refusal
from shmvec._snapshot.layers import Entry
from shmvec._snapshot.pickler import BlobReader
from shmvec._snapshot.stored import Blobs

_one_at_a_time = threading.RLock()  # envs on threads share the blobs


@dataclasses.dataclass
class Saving:
    """What one worker's part of a snapshot shares."""

    self_contained: bool | None  # the user's word for all envs
    blobs: Blobs = dataclasses.field(default_factory=Blobs)
    sent: set[bytes] = dataclasses.field(default_factory=set)


class Loading(NamedTuple):
    """One env's part of a restore."""

    recipe: list[bytes]
    seed: int | None
    needs_reset: bool
    is_a_resume: bool  # of the whole pool


def save(group: Group, members: list[Member], parts: list[Any], saving: Saving) -> list[Result]:
    """Return each env's recipe, the keys of its blobs, and those blobs that are new."""
    results: list[Result] = []
    for member, (built, own) in zip(members, parts, strict=True):
        group.enter(member, activity.CALL)
        try:
            refusal.require_self_contained(member.env, built, saving.self_contained)
            with _one_at_a_time:
                saving.blobs.used = set()
                recipe = _save_one(group, member, own, saving)
                new = {key: saving.blobs.stored[key] for key in saving.blobs.used - saving.sent}
                saving.sent.update(new)
                results.append(pickle.dumps((recipe, sorted(saving.blobs.used), new)))
        except Exception as error:
            results.append(_failure(member, "snapshot", "cannot be saved", error))
    return results


def load(group: Group, members: list[Member], parts: list[Loading], blobs: Blobs) -> list[Result]:
    """Return each env's settings. Its latest row waits in `member.restored`."""
    results: list[Result] = []
    with contextlib.closing(BlobReader(blobs)) as reader:
        for member, part in zip(members, parts, strict=True):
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


def _save_one(group: Group, member: Member, settings: Any, saving: Saving) -> list[bytes]:
    lost = member.driver if isinstance(member.driver, LostEpisode) else None
    own = layers_of(member.env)
    beside = {
        "row": group.loop.writer.latest(member),
        "reset_due": member.reset_due,
        "lost": lost and (lost.seed, lost.early_start),
        "options": member.options and pickling.loads(member.options),
        "settings": [(name, *map(pickling.loads, call)) for name, call in settings],
        "generators": None if group.is_threaded else generators.save(),
    }
    entries = layers.entries_of(own, group.awaited) + [Entry(-1, *each) for each in beside.items()]
    return layers.dump(entries, own, saving.blobs)


def _load_one(group: Group, member: Member, part: Loading, reader: BlobReader) -> object:
    own = layers_of(member.env)
    entries = layers.read(part.recipe, own, reader)
    beside: dict[str, Any] = {name: value for at, name, value in entries if at < 0}
    was_lost, member.restored = isinstance(member.driver, LostEpisode), None
    member.driver = member.base_driver
    member.set_options(beside["options"] and pickling.dumps(beside["options"], "", to_caller=True))
    kept = generators.save() if group.shares_generators else None
    if any(map(has_hooks, own)):  # they may not cover what `set_attr` gave
        for _, function, arguments in beside["settings"]:
            function(member.env, *arguments)
        if part.needs_reset or was_lost:
            member.driver.reset()
    layers.load(entries, own, group.awaited)
    resumes_callers = part.is_a_resume and part.seed is None and not group.is_threaded
    if beside["generators"] and (kept is None or resumes_callers):
        generators.load(beside["generators"])
    elif kept is not None and not group.is_threaded:
        generators.load(kept)
    if part.seed is not None:
        generators.start_anew(own, part.seed, with_globals=kept is None)
    member.reset_due, member.restored = beside["reset_due"], beside["row"]
    if beside["lost"]:
        member.driver = LostEpisode(member, beside["lost"][0], None)
        member.driver.early_start = beside["lost"][1]
    return beside["settings"], beside["options"]
