"""Give a worker the caller's Gymnasium registrations, without importing what they refer to."""

from __future__ import annotations

import copy
import traceback
import warnings
from typing import TypeAlias

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from shmvec._base.errors import FactoryNotPortableError
from shmvec._base.objects import pickling, script

# By env id: the fields that Gymnasium reads when it searches, and the pickled spec or why not.
Registrations: TypeAlias = "dict[str, tuple[dict[str, object], bytes | str]]"

_SEARCH_FIELDS = ("id", "namespace", "name", "version")


def export_registrations(known: pickling.Known | None = None) -> Registrations:
    exported: Registrations = {}
    for env_id, spec in list(registration.registry.items()):
        try:
            content: bytes | str = pickling.dumps(
                _self_contained(spec), f"the registration of {env_id}", known=known
            )
        except Exception as error:
            content = str(error)
        exported[env_id] = ({name: getattr(spec, name) for name in _SEARCH_FIELDS}, content)
    return exported


def _self_contained(spec: EnvSpec) -> EnvSpec:
    """A worker cannot import the script, so an entry point in it travels as an object."""
    if not (isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:")):
        return spec
    spec, name = copy.copy(spec), str(spec.entry_point).partition(":")[2]
    spec.entry_point = script.own_globals()[name]
    return spec


def install_registrations(registrations: Registrations) -> None:
    guarded = _Registry(registration.registry)
    for env_id, (fields, content) in registrations.items():
        spec = object.__new__(_LazySpec)
        object.__getattribute__(spec, "__dict__").update(fields, _content=content)
        guarded[env_id] = spec
    guarded.callers = frozenset(registrations)
    for module in (gymnasium, gymnasium.envs, registration):
        vars(module)["registry"] = guarded
    quieten()


def quieten() -> None:
    warnings.filterwarnings("ignore", message=".*Overriding environment .* already in registry")


class _Registry(dict[str, EnvSpec]):
    """Importing an env's package registers its ids again. The caller's registration came later."""

    callers: frozenset[str] = frozenset()

    def __setitem__(self, env_id: str, spec: EnvSpec) -> None:
        frames = traceback.walk_stack(None) if env_id in self.callers else ()
        if not any(frame.f_code.co_name == "_find_and_load" for frame, _ in frames):
            super().__setitem__(env_id, spec)


class _LazySpec(EnvSpec):
    """Turns into the real spec on first use: unpickling one may import a large package."""

    def __getattribute__(self, name: str) -> object:
        fields = object.__getattribute__(self, "__dict__")
        if name in _SEARCH_FIELDS:
            return fields[name]
        content = fields["_content"]
        if isinstance(content, str):
            raise FactoryNotPortableError(content)
        try:
            spec = pickling.loads(content)
        except Exception as error:
            raise FactoryNotPortableError(
                f"the registration of {fields['id']}: {error!r}"
            ) from error
        fields.clear()
        fields.update(vars(spec))
        self.__class__ = type(spec)
        return getattr(self, name)
