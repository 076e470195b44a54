"""Check that a kind of env comes back: save, step, reset with another seed, step, load, and step.

That is done to a stand-in, so that the env is unchanged even if it fails: to itself in a fork where
that is safe, and else to a spare that its factory builds.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import pickle
import signal
from collections.abc import Callable
from typing import Any

from shmvec._data.trees import digest_of
from shmvec._errors import SnapshotError
from shmvec._group import generators
from shmvec._group.building import layers_of
from shmvec._group.group import Group
from shmvec._group.member import Member
from shmvec._inherit import forking
from shmvec._snapshot import layers
from shmvec._snapshot.pickler import BlobReader
from shmvec._snapshot.stored import Blobs

_STEPS = 24
_OTHER_SEED = 987_654


def once_for_its_kind(group: Group, member: Member) -> None:
    spec = getattr(getattr(member.env, "unwrapped", None), "spec", None)
    kind = *map(type, layers_of(member.env)), getattr(spec, "id", None)
    if kind not in group.checked_kinds:
        problem = _on_a_spare(group, member) if forking.hazard() else _in_a_fork(group, member)
        if problem:
            raise SnapshotError(f"{problem}, so a check found that it does not come back")
        group.checked_kinds.add(kind)


def _in_a_fork(group: Group, member: Member) -> str:
    reader, writer = os.pipe()
    state, pid = generators.save(), os.fork()
    if pid == 0:
        try:
            generators.load(state)  # a fork reseeds `random`
            os.write(writer, pickle.dumps(_problem_with(group, member)[:2000]))
        finally:
            os._exit(0)
    try:
        os.close(writer)
        answer = os.read(reader, 1 << 16)
    finally:
        os.close(reader)
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return pickle.loads(answer) if answer else "its process crashed"


def _on_a_spare(group: Group, member: Member) -> str:
    state = generators.save()
    try:
        with group.spare_for(member) as spare:
            try:
                spare.driver.reset(seed=0)
            except Exception:  # it may need options that only the caller has
                return ""
            return _problem_with(group, spare)
    finally:
        generators.load(state)


def _problem_with(group: Group, member: Member) -> str:
    own, blobs, driver = layers_of(member.env), Blobs(level=0), member.with_options()
    space = copy.deepcopy(
        getattr(member.env, "block_action_space", None) or member.env.action_space
    )
    space.seed(0)
    run = functools.partial(_outcomes, driver, [space.sample() for _ in range(_STEPS)])
    try:
        recipe = layers.dump(layers.entries_of(own, group.awaited), own, blobs)
        state = None if group.is_threaded else generators.save()

        def load() -> None:
            with contextlib.closing(BlobReader(blobs)) as reader:
                layers.load(layers.read(recipe, own, reader), own, group.awaited)
            if state is not None:
                generators.load(state)

        before = run(member.reset_due)
        _outcome(lambda: driver.reset(seed=_OTHER_SEED))
        run(False)
        load()
        after = run(member.reset_due)
        load()  # for a simulator outside this process
    except Exception as error:
        return f"saving and loading it raised {error!r}"
    for at, (one, other) in enumerate(zip(before, after, strict=False)):
        if one != other:
            return f"once it was saved and loaded, the same actions gave another result {at + 1}"
    return ""


def _outcomes(driver: Any, actions: list[object], is_over: bool) -> list[object]:
    seen = []
    for action in actions:
        if is_over:
            seen.append(_outcome(driver.reset)[0])
        digest, is_over = _outcome(functools.partial(driver.step, copy.deepcopy(action)))
        seen.append(digest)
    return [*seen, _outcome(driver.reset)[0]]


def _outcome(call: Callable[[], Any]) -> tuple[object, bool]:
    """Return what to compare, and whether the episode ended. Infos may hold the time of day."""
    try:
        *values, _ = call()
        return digest_of(values), any(values[2:])
    except Exception as error:  # as for an action that is illegal now, which is no verdict
        return type(error), False
