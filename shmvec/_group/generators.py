"""Give each env of a group its own state of the global `random` and `numpy.random`.

Swapping states costs as much as a cheap env's step. So a group swaps only during its first steps,
and from then on only a generator that some env has used. For the others it sets a trap, which
brings the swapping back just before a first draw.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shmvec._group import activity, numpy_state
from shmvec._group.member import Member

_log = logging.getLogger("shmvec")
_TRIAL_TURNS = 8  # for each env


def callers_entropy() -> tuple[int, ...]:
    """Return a number for each generator that follows from its state, and leave that as it is."""
    torch_seed = sys.modules["torch"].initial_seed() if "torch" in sys.modules else None
    states = (*positions(), random.SystemRandom().random())
    states = (*states[:2], states[2] if torch_seed is None else torch_seed)
    digests = (hashlib.blake2b(pickle.dumps(state), digest_size=16).digest() for state in states)
    return tuple(int.from_bytes(digest, "little") for digest in digests)


def seed_all(entropy: tuple[int, ...], env_id: int, rebuilds: int) -> None:
    random.seed(_seed(entropy[0], env_id, rebuilds))
    np.random.seed(_seed(entropy[1], env_id, rebuilds))
    _seed_torch(entropy[2], env_id, rebuilds)


def _seed_torch(entropy: int, env_id: int, rebuilds: int) -> None:
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(_seed(entropy, env_id, rebuilds))


def positions() -> tuple[Any, bytes]:
    """Unlike `numpy_state.save`, this is safe while other threads draw."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


class _Generator:
    """One global generator, and the states of the envs that have used it."""

    def __init__(self, module: Any, entropy: int) -> None:
        self.module, self.entropy = module, entropy
        self.get: Any = numpy_state.save if module is np.random else random.getstate
        self.set: Any = numpy_state.restore if module is np.random else random.setstate
        self.seed = module.seed
        self.states: dict[int, Any] = {}
        self.swapped = True
        self.used = False
        self.holder: int | None = None  # whose state it has now
        self.untouched: Any = None  # that state, if the env had not drawn from it yet
        self.originals: dict[str, Any] = {}  # the functions that traps stand in for

    def hand_to(self, env_id: int, builds: int) -> None:
        self.put_away()
        self.holder = env_id
        if env_id in self.states:
            self.set(self.states[env_id])
        else:
            self.seed(_seed(self.entropy, env_id, builds))
            self.untouched = self.get()

    def put_away(self) -> None:
        if self.holder is not None and (state := self.get()) != self.untouched:
            self.states[self.holder], self.used = state, True
        self.holder = self.untouched = None


class Generators:
    def __init__(self, members: dict[int, Member], mark: memoryview, entropy: Any) -> None:
        self._members = members
        self._mark = mark
        self._builds: dict[int, int] = {}
        self._all = [_Generator(random, entropy[0]), _Generator(np.random, entropy[1])]
        self._trial = _TRIAL_TURNS * len(members)
        self._torch_entropy = entropy[2]

    def before_build(self, env_id: int, rebuilds: int) -> None:
        if env_id == next(iter(self._members)):
            _seed_torch(self._torch_entropy, env_id, rebuilds)
        self._builds[env_id] = rebuilds
        for generator in self._all:
            generator.put_away()
            generator.states.pop(env_id, None)
        self.hand_to(env_id)

    def driver_for(self, member: Member) -> Any:
        """Return what to step in place of an env: a stand-in while states are being swapped."""
        swapping = any(each.swapped for each in self._all)
        return _InTurn(member, self._take_turn) if swapping else member.env

    def hand_to(self, env_id: int) -> None:
        for generator in self._all:
            if generator.swapped and generator.holder != env_id:
                generator.hand_to(env_id, self._builds.get(env_id, 0))

    def look(self) -> None:
        """Notice draws that got past a trap, through a function that was bound before it."""
        for generator in self._all:
            if not generator.swapped and generator.get() != generator.untouched:
                _log.warning(
                    "Envs that share a worker have begun to draw from the global %s. Their first "
                    "draws came from one stream. Pass num_workers=num_envs to avoid that.",
                    generator.module.__name__,
                )
                self._resume(generator)

    def _take_turn(self, env_id: int) -> None:
        self._trial -= 1
        if self._trial == 0:
            for generator in self._all:
                generator.put_away()
                if not generator.used:
                    self._suspend(generator)
            self._set_drivers()
        self.hand_to(env_id)

    def _suspend(self, generator: _Generator) -> None:
        generator.swapped, generator.untouched = False, generator.get()
        if "numba" in sys.modules:  # it compiles these functions, and knows them by identity
            return
        for name in generator.module.__all__:
            function = getattr(generator.module, name)
            if callable(function) and not isinstance(function, type) and name != "default_rng":
                generator.originals[name] = function
                setattr(generator.module, name, self._trap(generator, function))

    def _trap(self, generator: _Generator, function: Any) -> Any:
        @functools.wraps(function)
        def trap(*args: Any, **kwargs: Any) -> Any:
            if not generator.swapped:
                self._resume(generator)
                self.hand_to(activity.read_mark(self._mark[0])[1])
            return function(*args, **kwargs)

        return trap

    def _resume(self, generator: _Generator) -> None:
        generator.swapped, generator.untouched = True, None
        vars(generator.module).update(generator.originals)
        self._set_drivers()

    def _set_drivers(self) -> None:
        for member in self._members.values():
            live, member.live = member.live, self.driver_for(member)
            if member.driver is live:
                member.driver = member.live


class _InTurn:
    def __init__(self, member: Member, take_turn: Callable[[int], None]) -> None:
        self._member, self._take_turn = member, take_turn

    def step(self, action: Any) -> Any:
        self._take_turn(self._member.env_id)
        return self._member.env.step(action)

    def reset(self, **kwargs: Any) -> Any:
        self._take_turn(self._member.env_id)
        return self._member.env.reset(**kwargs)


def _seed(entropy: int, env_id: int, builds: int) -> int:
    digest = hashlib.blake2b(repr((entropy, env_id, builds)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")
