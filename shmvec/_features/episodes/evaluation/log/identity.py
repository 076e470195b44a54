"""Whose a log is: what an evaluation must share with the one that began it."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import reprlib
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple, TypeAlias

from gymnasium import Wrapper
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from shmvec._base.envs.layers import layers_of
from shmvec._base.errors import BadValueError
from shmvec._base.objects import pickling
from shmvec._base.objects.installed import package_of_class
from shmvec._engine import Job, Pool, Result, Seat
from shmvec._features.episodes.evaluation.log.digests import Digests
from shmvec._features.episodes.evaluation.log.values import Writer
from shmvec._vector.face import Envs, layers

Header: TypeAlias = dict[str, object]
# By name, a text to show and the digest that counts.
Facts: TypeAlias = dict[str, tuple[str, str]]

_LABEL: Final = "a look at the envs for the log"
_ABSENT: Final = ("none", "")
_LONGEST_TEXT: Final = 200
# Gymnasium's wrappers that change no result. The last often gets a new folder in each run.
_ONLOOKERS: Final = frozenset({"PassiveEnvChecker", "OrderEnforcing", "RecordVideo"})
_SECRET: Final = re.compile(r"api_?key|secret|password|token\b|authorization", re.IGNORECASE)
_first_facts = weakref.WeakKeyDictionary[object, Facts]()  # by env
_shorten = reprlib.Repr()
_shorten.maxother = _shorten.maxstring = _LONGEST_TEXT
_shorten.maxlist = _shorten.maxdict = 20


class Described(NamedTuple):
    facts: Facts
    modules: frozenset[str]  # that the envs' processes have imported, and so the caller may


def describe(envs: Envs, pool: Pool) -> Described:
    """The number of envs and their order do not count, as any env may get any sample."""
    ids = range(pool.num_envs)
    found = pool.run(Job(_describe_seats, ids, [None] * len(ids), _LABEL)).get()
    own = {
        "observation space": envs.single_observation_space,
        "action space": envs.single_action_space,
        "vector wrappers": [_name_of(type(each)) for each in layers(envs)][:-1],
    }
    wrappers = (x for x in list(layers(envs))[:-1] if type(x).__name__ not in _ONLOOKERS)
    own |= {f"vector {name}": x for name, x in _arguments_by_name(wrappers, has_spec=False)}
    facts: Facts = {}
    for name in dict.fromkeys(name for each, _ in found for name in each):
        texts = {digest: text for text, digest in (x.get(name, _ABSENT) for x, _ in found)}
        if len(texts) == 1:
            facts[name] = found[0][0][name]
        else:
            text = " and ".join(sorted(texts.values()))[:_LONGEST_TEXT]
            facts[name] = text, Digests().of(set(texts))
    modules = frozenset().union(*(modules for _, modules in found))
    return Described(facts | _as_facts(own.items(), Digests()), modules)


def plain_tag(tag: object) -> object:
    writer = Writer()
    plain, _ = writer.write(tag)
    if writer.inexact:
        kinds = ", ".join(sorted(writer.inexact))
        raise TypeError(f"tag must be text, numbers or containers of them, but it holds a {kinds}")
    return plain


def are_facts(found: object) -> bool:
    """Return whether this, from JSON, is `Facts`. A user waives one by making it None."""
    return isinstance(found, dict) and all(
        each is None or (isinstance(each, list) and len(each) == 2) for each in found.values()
    )


def differences(logged: Mapping[str, object], own: Mapping[str, object]) -> Iterator[Sequence[str]]:
    """Yield the name and both values of each. A log of an earlier version has no `envs`."""
    for name, value in own.items():
        texts = [json.dumps(x, sort_keys=True) for x in (logged.get(name), value)]
        if name != "envs" and texts[0] != texts[1]:
            yield name, *(f"{name}={_shorten.repr(x)}" for x in (logged.get(name), value))
    if isinstance(old := logged.get("envs"), dict) and isinstance(new := own.get("envs"), dict):
        for name in dict.fromkeys([*old, *new]):
            pair = old.get(name, _ABSENT), new.get(name, _ABSENT)
            if None not in pair and pair[0][1] != pair[1][1]:
                is_hidden = pair[0][0] == pair[1][0]
                yield name, f"{name} {pair[0][0]}", "another" if is_hidden else pair[1][0]


def require_same(path: str, logged: Mapping[str, object], own: Mapping[str, object]) -> None:
    if found := list(differences(logged, own)):
        listed = "; ".join(f"it has {old}, but this one has {new}" for _, old, new in found[:4])
        more = f"; and more differ: {', '.join(x[0] for x in found[4:])}" * (len(found) > 4)
        raise BadValueError(
            f"{path} is the log of another evaluation: {listed}{more}. Give another log, or "
            "remove that one."
        )


def _describe_seats(seats: list[Seat], _arguments: object, _shared: object) -> list[Result]:
    digests = Digests()

    def one(seat: Seat) -> bytes:
        modules = list(sys.modules) if seat.env_id == 0 else []
        options = [("reset options", found)] if (found := seat.reset_options) else []
        facts = _as_first_seen(seat.env, digests) | _as_facts(options, digests)
        return pickling.dumps((facts, modules), _LABEL)

    return [seat.attempt(_LABEL, functools.partial(one, seat)) for seat in seats]


def _as_first_seen(env: object, digests: Digests) -> Facts:
    """An env may change its own arguments as it runs, and a new process will not have."""
    with contextlib.suppress(KeyError, TypeError):  # the latter if it cannot be a key
        return _first_facts[env]
    facts = _as_facts(_facts_of(env), digests)
    with contextlib.suppress(TypeError):
        _first_facts[env] = facts
    return facts


def _facts_of(env: object) -> Iterator[tuple[str, object]]:
    found = [
        each
        for each in layers_of(env, beneath_hooks=True)
        if package_of_class(type(each)) != "gymnasium" or type(each).__name__ not in _ONLOOKERS
    ]
    # A wrapper's `spec` is a deep copy, which has only what we read from the layers.
    specs = (getattr(each, "spec", None) for each in found if not isinstance(each, Wrapper))
    if spec := next((each for each in specs if isinstance(each, EnvSpec)), None):
        yield "env", spec.id
        yield from ((f"env's {name}", value) for name, value in spec.kwargs.items())
    yield "layers", [_name_of(type(each)) for each in found]
    yield from _arguments_by_name(found, has_spec=spec is not None)


def _arguments_by_name(found: Iterable[object], has_spec: bool) -> Iterator[tuple[str, object]]:
    by_name: dict[str, list[object]] = {}  # as a class may come twice
    for layer in found:
        for name, value in _arguments_of(layer, has_spec).items():
            by_name.setdefault(f"{type(layer).__name__}'s {name}", []).append(value)
    yield from ((name, x[0] if len(x) == 1 else x) for name, x in by_name.items())


def _arguments_of(layer: object, has_spec: bool) -> dict[str, object]:
    """Return those that it has recorded, by Gymnasium's `RecordConstructorArgs` or `EzPickle`."""
    found: dict[str, object] = {}
    with contextlib.suppress(AttributeError):  # not by `getattr`, which a wrapper may pass on
        found |= object.__getattribute__(layer, "_saved_kwargs")
    if isinstance(layer, EzPickle) and not has_spec:
        found |= getattr(layer, "_ezpickle_kwargs", {})
        found["arguments"] = getattr(layer, "_ezpickle_args", ())
    return found


def _name_of(kind: type) -> str:
    """Our own modules are private, and may move."""
    module = "shmvec" if package_of_class(kind) == "shmvec" else kind.__module__
    return f"{module}.{kind.__name__}".replace("__mp_main__.", "").replace("__main__.", "")


def _as_facts(values: Iterable[tuple[str, object]], digests: Digests) -> Facts:
    return {name: (_shown(name, value), digests.of(value)) for name, value in values}


def _shown(name: str, value: object) -> str:
    """Logs get shared, and an agent's env may have been given a key."""
    text = _shorten.repr(value)[: 2 * _LONGEST_TEXT]
    return "(hidden)" if _SECRET.search(f"{name} {text}") else text
