"""A factory for workers that have started already, with what it needs of the caller's news."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gymnasium.envs import registration

from shmvec._base.envs.registry import Registrations, export_registrations, install_registrations
from shmvec._base.errors import FactoryNotPortableError
from shmvec._base.objects import pickling, script
from shmvec._base.objects.faithful import is_users_class, state_of
from shmvec._base.objects.survey import Survey, globals_in
from shmvec._engine.inherit import paths
from shmvec._engine.inherit.paths import MISSING, Path
from shmvec._engine.worker.building import Factory, load_factory


class _OfClass(NamedTuple):
    """As a `Path`, for an attribute of a class that came with the pool's first factories."""

    number: int
    names: tuple[str, str]

    def owner(self) -> object:
        return pickling.known_objects[self.number]

    def value(self) -> object:
        return vars(self.owner()).get(self.names[-1], MISSING)


class Parcel(NamedTuple):
    """Its `build` stands for the factory in a worker."""

    pickled: bytes
    path: list[str]
    environ: dict[str, str]
    registrations: Registrations
    settings: dict[Path | _OfClass, object]
    is_alone: bool = True  # in its process

    def build(self) -> object:
        sys.path += [entry for entry in self.path if entry not in sys.path]
        if self.is_alone:
            os.environ.update(self.environ)
        if self.registrations:
            install_registrations(self.registrations)
        factory: Factory = load_factory(pickling.loads, self.pickled)
        for path, value in self.settings.items():
            owner, own = path.owner(), path.value()
            if owner is MISSING or _is_same(own, value):
                continue
            if own is not MISSING and not self.is_alone:
                raise FactoryNotPortableError(
                    f"{'.'.join(path.names)} has changed since the pool began, but the other envs "
                    "of this worker share it. Give the value to the factory as an argument, or "
                    "pass num_workers=num_envs."
                )
            setattr(owner, path.names[-1], value)
        return factory()


class Packer:
    """It is made when the workers start."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ, self._registry = environ, dict(registration.registry)

    def pack(self, factory: Factory, pickled: bytes, known: pickling.Known) -> Parcel:
        new = {x for x, spec in registration.registry.items() if spec is not self._registry.get(x)}
        exported = export_registrations(known) if new else {}
        return Parcel(
            pickled,
            list(sys.path),
            {name: x for name, x in os.environ.items() if x != self._environ.get(name)},
            {name: x for name, x in exported.items() if name in new},
            {path: x for path, x in _named(Survey([factory]), known) if script.is_plain(x)},
        )


def _named(survey: Survey, known: pickling.Known) -> Iterator[tuple[Path | _OfClass, object]]:
    """Yield what the code names of the data of which a worker uses its own copy."""
    classes = [cls for cls in survey.classes if id(cls) in known.numbers]
    for cls in classes:
        for name, value in paths.held_by(cls).items():
            yield _OfClass(known.numbers[id(cls)], (cls.__name__, name)), value
    # Any other function of the script brings its globals along, once they are other objects.
    of_classes, of_all = _read_by(Survey(classes)), _read_by(survey)
    for module in ("__main__", *survey.own_modules):
        for path, value in paths.attributes(module):
            is_scripts, name = module == "__main__", path.names[-1]
            if not (
                path.names == (name,) and name in of_all if is_scripts else name in survey.words
            ):
                continue
            if name in of_classes or not is_scripts:
                yield path, value
            if is_users_class(type(value)) or type(value).__name__.endswith("Namespace"):
                for field, each in (state_of(value)[0] or {}).items():
                    yield Path(module, (*path.names, field)), each


def _read_by(survey: Survey) -> set[str]:
    return {name for each in survey.script_functions for name in globals_in(each.__code__)}


def _is_same(own: object, value: object) -> bool:
    return script.is_plain(own) and (own == value or repr(own) == repr(value))  # as for a NaN
